"""Whatever happens to a line, in whatever order: no hold ends by itself, and every view agrees.

HCM_SEEDS=20 runs the first twenty seeds.
"""

import html
import os
import random
import re
import shutil
from contextlib import suppress

import polars as pl
import pytest
from lines import quick_profile
from lot_line import Line, healthy, later, settings
from page_text import site_file

import hcm_monitor
from hcm_monitor.history import commit
from hcm_monitor.sample.line import SITE_NAMES

SEEDS = range(int(os.environ.get("HCM_SEEDS", 1)))
RUNS = 12
PEOPLE = ("ana", "omar")


class Killed(BaseException):
    pass


class Story:
    """It does things to a line, and keeps its own account of what must be held."""

    def __init__(self, line, models, seed):
        self.line = line
        self.models = models
        self.random = random.Random(seed)
        self.unused = healthy().with_columns(wafer_id=pl.col("lot_id") + "-" + pl.col("wafer_id"))
        self.wafers = {}  # by id, its last pass as the fab knows it
        self.unread = {}  # likewise, the warp that no run has read yet
        self.touched = set()  # since the last run
        self.moved = set()  # likewise, into another lot
        self.failed = set()  # lot and wafer, where nothing has happened since that could end the hold
        self.held_by_people = set()
        self.scrapped = set()
        self.limit = 30
        self.is_shifted = False
        self.results_came = False
        self.calibrate()

    # What happens between runs.

    def calibrate(self):
        self.line.calibrate(settings(self.limit, columns={"join": "wafer"}), by="ines")

    def change_spec(self):
        self.limit = self.random.choice([26, 30, 60])
        self.calibrate()

    def change_model(self):
        self.models.reverse()
        self.line.model = self.models[0]
        self.calibrate()

    def process_lots(self):
        lots, self.unused = self.unused.head(20), self.unused.slice(20)
        self.is_shifted ^= self.random.random() < 0.3
        lots = lots.with_columns(pl.col(SITE_NAMES) + 1.5 * self.is_shifted * (pl.col("tool") == "DSP-1"))
        self.line.log(lots)
        self.line.measure(lots.gather_every(2))
        self.touched.update(lots.gather_every(2)["wafer_id"])
        self.results_came = True
        self.wafers |= {row["wafer_id"].item(): row for row in lots.iter_slices(1)}

    def pick(self):
        """Most often a wafer that has failed, and each only once between two runs."""
        failed = sorted({wafer for _, wafer in self.failed} - self.touched)
        others = sorted(self.wafers.keys() - self.touched)
        wafer = self.random.choice(failed if failed and self.random.random() < 0.6 else others)
        self.touched.add(wafer)
        return wafer

    def measure(self):
        wafer = self.pick()
        self.unread[wafer] = self.random.choice([15, 45, 45, 70]) + self.random.random()
        self.line.measure(self.wafers[wafer], ["warp"], warp=self.unread[wafer])
        self.results_came = True

    def rework(self, suffix=""):
        wafer = self.pick()
        self.wafers[wafer] = later(self.wafers[wafer], minutes=30).with_columns(pl.col("lot_id") + suffix)
        self.line.log(self.wafers[wafer])
        return wafer

    def split(self):
        self.moved.add(self.rework(".1"))

    def answer(self):
        for incident in hcm_monitor.incidents(history=self.line.history):
            judgement = self.random.choice(["fine", "real"])
            hcm_monitor.ack(incident.id, history=self.line.history, as_=judgement, by="omar")

    def decide(self):
        lots = self.line.open_lots()
        verb = self.random.choice(["hold", "release", "scrap"]) if lots else "hold"
        lot = self.random.choice(sorted(lots) or ["L00061"])
        if verb == "hold":
            self.line.decide(verb, lot)
            self.held_by_people.add(lot)
        elif verb == "release":
            self.line.decide(verb, lot)
            self.held_by_people.discard(lot)
            self.failed = {each for each in self.failed if each[0] != lot}
        elif wafers := lots[lot].wafers_to_measure:
            for entry in self.line.decide(verb, f"{lot}/{wafers[0]}").entries:  # also where it is by now
                self.scrapped.add((entry.subject, wafers[0]))
                self.held_by_people -= {entry.subject} if entry.is_whole_scrap else set()

    def lose_what_was_carried(self):
        for carried in self.line.history.glob("runs/*/carried"):
            shutil.rmtree(carried)

    # Runs.

    def score(self, **options):
        result = self.line.score(report=True, capacity=6, **options)
        self.take_in_results()
        is_own = result.record.history_run == len(list(self.line.history.glob("runs/0*")))
        return result if is_own else None  # with nothing new, it hands over a killed run's folder

    def take_in_results(self):
        for _, wafer in self.failed - self.scrapped:
            if wafer in self.moved:  # a hold goes with its wafer
                self.failed.add((self.wafers[wafer]["lot_id"].item(), wafer))
        self.moved.clear()
        for wafer, warp in self.unread.items():
            if warp > self.limit:
                self.failed.add((self.wafers[wafer]["lot_id"].item(), wafer))
            else:
                self.failed = {each for each in self.failed if each[1] != wafer}
        self.unread.clear()
        self.touched.clear()

    def score_and_be_killed(self, monkeypatch):
        """Just before the commit, or just after it."""
        is_committed = self.random.random() < 0.5
        publish = commit.publish

        def dying(draft, place):
            if is_committed:
                publish(draft, place)
            raise Killed

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(commit, "publish", dying)
            self.line.score(report=True)
        if is_committed:
            self.take_in_results()


def rows_in(page):
    """The actions in a page's table of open lots."""
    found = re.findall(
        r'<tr data-action="(\w+)"><td class="id"><a [^>]*>(.*?)</a>', page.read_text(encoding="utf-8")
    )
    return {html.unescape(lot): action for action, lot in found}


def actions_in_search(site):
    """The action at the top of each lot's view."""
    lots = site_file(site.parent, "catalogue")["lots"]
    parts = {part: site_file(site.parent, part)["lots"] for _, part, *_ in lots}
    found = {lot: re.search(r'class="action (\w+)', parts[part][lot][0]["html"])[1] for lot, part, *_ in lots}
    return {lot: action.replace("scrapped", "none") for lot, action in found.items()}


class Auditor:
    def __init__(self, story):
        self.story = story
        self.log = []
        self.held = set()

    def check_holds(self, has_run):
        story = self.story
        actions = story.line.actions()
        held = {lot for lot, action in actions.items() if action == "hold"}
        assert held >= story.held_by_people | {lot for lot, _ in story.failed - story.scrapped}

        log = hcm_monitor.log(history=story.line.history)
        assert log[: len(self.log)] == self.log
        for lot in self.held - held:
            ending = [entry for entry in log[len(self.log) :] if (entry.subject, entry.old) == (lot, "hold")][
                -1
            ]
            assert ending.by in PEOPLE or (ending.by == "measurement" and has_run and story.results_came)
        last_word = {entry.subject: entry.new for entry in log if entry.subject.startswith("L0")}
        assert {lot: action for lot, action in last_word.items() if action != "none"} == actions
        self.log = log
        self.held = held

    def check_views(self, result):
        line = self.story.line
        actions = line.actions()
        if result:
            assert rows_in(result.report) == actions
            for lot, action in result.lots().select("lot", "action").rows():
                assert action == actions.get(lot, "none")
        site = hcm_monitor.trends(history=line.history, out=line.root / "site").index
        assert rows_in(site) == actions
        assert {lot: action for lot, action in actions_in_search(site).items() if action != "none"} == actions
        lots = sorted(
            {row["lot_id"].item() for row in self.story.wafers.values()} & actions_in_search(site).keys()
        )
        for lot in self.story.random.sample(lots, 2):
            assert hcm_monitor.lot(lot, history=line.history).lots[-1].action == actions.get(lot, "none")


@pytest.fixture(scope="module")
def second_model(past, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second") / "model"
    hcm_monitor.train(past, profile=quick_profile(), model=folder, seed=1)
    return folder


@pytest.mark.parametrize("seed", SEEDS)
def test_no_hold_ends_without_a_measurement_or_a_person_and_all_views_agree(
    own_model, second_model, tmp_path, monkeypatch, seed
):
    models = [own_model, shutil.copytree(second_model, tmp_path / "second")]
    story = Story(Line(tmp_path, own_model), models, seed)
    auditor = Auditor(story)
    story.process_lots()
    story.score()
    rare = [story.split, story.change_spec, story.change_model, story.answer, story.lose_what_was_carried]
    happenings = [*rare, *2 * [story.process_lots, story.rework, story.decide], *4 * [story.measure]]
    for _ in range(RUNS):
        for happening in story.random.sample(happenings, 5):
            if happening != story.process_lots or story.unused.height:
                happening()
            auditor.check_holds(has_run=False)
        result = None
        if story.random.random() < 0.25:
            story.score_and_be_killed(monkeypatch)
        else:
            result = story.score()
        auditor.check_holds(has_run=True)
        auditor.check_views(result)
        story.results_came &= bool(story.unread) or result is None
    assert {"verdict", "model", "spec"} <= {entry.kind for entry in auditor.log}

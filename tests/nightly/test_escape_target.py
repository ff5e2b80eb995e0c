"""Measuring for an escape target, on a simulated line whose every wafer's truth is known."""

import itertools
import re
import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from lines import run
from nights import blind_spots

import hcm_monitor

IDS = ["lot", "wafer"]
SLOTS = 25
LOTS_A_DAY = 20


def days(first, count=1, seed=0):
    """Two tools by turns. Much of what the input does not explain is common to a lot."""
    rng = np.random.default_rng([seed, first])
    number = np.arange(first * LOTS_A_DAY * SLOTS, (first + count) * LOTS_A_DAY * SLOTS)
    lot = number // SLOTS
    x = rng.normal(size=len(number))
    luck = 0.4 * rng.normal(size=count * LOTS_A_DAY).repeat(SLOTS)
    return pl.DataFrame(
        {
            "lot": [f"L{each:04}" for each in lot],
            "wafer": [f"w{each:02}" for each in number % SLOTS],
            "time": np.datetime64("2026-01-01", "us") + number * np.timedelta64(172, "s"),
            "tool": np.array(["A", "B"])[lot % 2],
            "x": x,
            "y": x + luck + 0.3 * rng.normal(size=len(number)),
        }
    )


def profile(upper=2.2, **sampling):
    return {
        "columns": {"lot": "lot", "wafer": "wafer", "time": "time", "context": ["tool"]},
        "inputs": ["x"],
        "measurements": {"y": {"columns": ["y"], "spec": {"upper": upper}}},
        "sampling": sampling,
        "training": {"steps": 200},
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target") / "model"
    hcm_monitor.train(days(0, 4), profile=profile(), model=folder)
    return folder


class Line:
    def __init__(self, root, trained, **settings):
        self.root, self.history, self.runs = root, root / "history", itertools.count()
        self.model = shutil.copytree(trained, root / "model")
        self.calibrated = hcm_monitor.calibrate(model=self.model, profile=profile(**settings))
        self.truth = days(0).clear()
        self.measured = self.truth.select(IDS)
        self.listed = self.measured

    def score(self, logs=None, *, measures=True, **options):
        """With the results of the last list."""
        wanted = self.listed if measures else self.listed.clear()
        results = self.truth.join(wanted, IDS, how="semi").select(*IDS, "y")
        self.measured = pl.concat([self.measured, results.select(IDS)]).unique()
        if logs is not None:
            self.truth = pl.concat([self.truth, logs])
        result = hcm_monitor.score(
            [] if logs is None else logs.drop("y"),
            metrology=results if results.height else None,
            model=self.model,
            **{"history": self.history, "out": self.root / f"run{next(self.runs)}", "report": False}
            | options,
        )
        path = result.out / "measure_next.csv"
        self.listed = pl.read_csv(path) if path.exists() else self.listed.clear()
        self.listed = self.listed.cast(dict.fromkeys(IDS, pl.String))
        return result

    def settle(self):
        """The last run, and how many it took."""
        for rounds in range(1, 8):
            result = self.score()
            if self.listed.is_empty():
                return result, rounds
        raise AssertionError("The list never ends.")

    def lots_to(self, action):
        return {each.lot for each in hcm_monitor.lots(history=self.history) if each.action == action}

    def escaped(self, upper=2.2):
        unmeasured = self.truth.join(self.measured, IDS, how="anti")
        return unmeasured.filter(pl.col("y") > upper, ~pl.col("lot").is_in(self.lots_to("hold"))).height


def test_the_target_is_kept_with_a_fraction_measured_and_the_pages_say_so(trained, tmp_path):
    line = Line(tmp_path, trained, escapes="0.2%", minutes_per_wafer=6)
    for day in range(4, 14):
        line.score(days(day))
        assert set(line.listed["lot"]) <= line.lots_to("measure") | line.lots_to("hold")
    result, rounds = line.settle()
    assert rounds <= 4
    assert not line.lots_to("measure")

    bad = line.truth.filter(pl.col("y") > 2.2)
    assert bad.height > 80
    missed = bad.join(line.measured, IDS, how="anti").height
    assert missed <= 16  # ten are allowed, give or take chance
    figures = result.summary["sampling"]
    assert figures["share_measured"] == line.measured.height / 5000 < 0.2
    assert figures["gauge_hours_saved"] == pytest.approx((5000 - line.measured.height) / 10)
    assert figures["expected_ppm"] <= 1.1 * figures["target_ppm"] == 2200
    assert max(figures["low_ppm"], figures["estimated_ppm"], 200 * missed) < figures["high_ppm"]

    trial = line.calibrated.calibration.sampling
    assert trial.share_measured == pytest.approx(figures["share_measured"], rel=0.4)
    assert f"under 2,000 ppm, measure about {trial.share_measured:.0%}" in line.calibrated.card.read_text(
        "utf-8"
    )
    hcm_monitor.trends(history=line.history, out=tmp_path / "site")
    for page in (hcm_monitor.report(result.out), tmp_path / "site/index.html"):
        assert re.search(
            r"target of 2,000 ppm.*2026-01</td><td[^>]*>5,000<", page.read_text("utf-8"), re.DOTALL
        )


def test_a_capable_line_measures_little_and_every_tool_is_sampled_in_time(trained, tmp_path):
    line = Line(tmp_path, trained, upper=9, escapes="1000 ppm")
    first = line.score(days(4, seed=1).filter(pl.col("x").abs() < 2))
    assert (first.outcome, first.record.counts.flagged_lots) == ("unflagged", 0)
    assert set(first.lots().filter(action="measure")["lot"]) == set(line.listed["lot"])
    assert f"{20 - line.listed.height} of 20 lots may move on" in first.record.verdict

    second = line.score()
    assert (second.outcome, blind_spots(second), line.listed.height) == ("unflagged", {}, 0)
    assert set(second.lots()["action"]) <= {"none", "review"}
    for day in (5, 6):
        line.score(days(day))
    line.settle()
    assert line.measured.height < 0.05 * line.truth.height
    places = line.truth.with_columns(place=pl.int_range(pl.len()).over("tool")).join(line.measured, IDS)
    assert places.select(pl.col("place").sort().diff().max().over("tool")).max().item() <= 31
    assert places["wafer"].n_unique() > 15


def test_a_fault_that_no_input_shows_calls_back_lots_that_were_let_go(trained, tmp_path):
    line = Line(tmp_path, trained, upper=5, escapes="1000 ppm")
    line.score(days(4))
    faulty = days(5).with_columns(pl.col("y") + 4.5 * (pl.col("tool") == "B"))
    line.score(faulty)
    let_go = set(faulty.filter(tool="B")["lot"]) - line.lots_to("measure")
    line.settle()
    assert let_go
    assert let_go <= line.lots_to("hold")
    assert line.escaped(upper=5) == 0


def test_results_that_contradict_the_promise_raise_an_alert_and_the_share(trained, tmp_path):
    line = Line(tmp_path, trained, upper=9, escapes="2000 ppm")
    lengths = []
    for day in range(4, 12):
        is_broken = np.random.default_rng(day).random(LOTS_A_DAY * SLOTS) < 0.06
        result = line.score(days(day).with_columns(pl.col("y") + pl.Series(15 * is_broken)))
        lengths.append(line.listed.height)
    assert result.record.sampling.is_contradicted
    assert "More wafers are now listed" in blind_spots(result)["escapes_found"]
    assert lengths[-1] > 5 * lengths[0]


def test_too_small_a_capacity_is_kept_to_and_says_what_rate_it_gives(trained, tmp_path):
    line = Line(tmp_path, trained, escapes="100 ppm")
    result = line.score(days(4), capacity=6)
    sampling = result.record.sampling
    assert line.listed.height == 6
    assert 1 <= line.listed["random"].sum() <= 4
    assert sampling.new_wafers_ppm > sampling.target_ppm
    assert f"no room for {sampling.did_not_fit} more wafers" in " ".join(sampling.lines)
    assert "raise --capacity" in blind_spots(result)["escapes_expected"]


@pytest.fixture(scope="module")
def strict_line(trained, tmp_path_factory):
    """For tests that each give it a history of their own, or none."""
    return Line(tmp_path_factory.mktemp("strict"), trained, escapes="100 ppm")


def test_a_capacity_thins_the_regular_sample_to_half_of_the_list(strict_line):
    for capacity, one_in in {None: 31, 10: 100}.items():
        result = strict_line.score(days(4), measures=False, history=None, capacity=capacity)
        sampling = result.record.sampling
        assert (sampling.regular_one_in, sampling.is_thinned) == (one_in, capacity is not None)
        chances = strict_line.listed.filter("random")["chance"]
        assert chances.unique().to_list() == pytest.approx([1 / one_in], rel=1e-3)
    assert strict_line.listed.height == 10
    assert len(chances) <= 5


def test_max_lots_limits_the_list_and_says_what_did_not_fit(strict_line):
    whole = strict_line.score(days(4), measures=False, history=None).record.sampling
    limited = strict_line.score(days(4), measures=False, history=None, max_lots=4).record.sampling
    assert strict_line.listed["lot"].n_unique() == 4
    assert strict_line.listed["chance"].null_count() == limited.listed
    assert (whole.did_not_fit, limited.did_not_fit) == (0, whole.listed - limited.listed)
    assert limited.expected_ppm > whole.expected_ppm


def test_lots_whose_ids_come_round_again_are_sampled_and_counted_anew(strict_line, tmp_path):
    logs = days(4).head(4 * SLOTS)
    strict_line.score(logs, measures=False, history=tmp_path / "history")
    again = logs.with_columns(pl.col("time") + timedelta(days=100), x=0.0)
    sampling = strict_line.score(again, measures=False, history=tmp_path / "history").record.sampling
    assert sampling.wafers == 2 * logs.height
    assert sampling.new_wafers_ppm is not None
    assert strict_line.listed["random"].any()


def test_without_a_history_all_that_is_needed_is_listed_at_once(trained, tmp_path):
    line = Line(tmp_path, trained, escapes=0.002)
    logs = days(4)
    result = line.score(logs.with_columns(logs["x"].scatter(7, -9.0)), history=None)
    leaving = result.wafers().join(line.listed, IDS, how="anti")
    assert leaving["risk"].sum() <= 0.002 * 500
    assert set(leaving["status"]) == {"unflagged"}
    assert line.listed.filter(wafer="w07", lot="L0080")["reason"].item() == "novelty"
    assert set(result.lots().filter(pl.col("action") != "none")["lot"]) == set(line.listed["lot"])


def test_a_release_a_lapse_and_the_end_of_the_target_each_end_the_wait(trained, tmp_path):
    line = Line(tmp_path, trained, upper=3, escapes="1000 ppm")
    before = line.score(days(4)).record.sampling
    released, ignored, *_ = sorted(line.lots_to("measure"))
    hcm_monitor.release([released], history=line.history, note="urgent")
    line.score(days(5), measures=False)
    assert released not in {*line.listed["lot"], *line.lots_to("measure")}
    assert ignored in line.listed["lot"]

    assert not line.score(days(13), measures=False).record.closed_lots.lapsed  # it may be a wrong date
    late = line.score(days(14), measures=False).record
    assert ignored in late.closed_lots.lapsed
    assert ignored not in line.listed["lot"]
    assert late.sampling.expected_ppm > late.sampling.target_ppm > before.expected_ppm

    hcm_monitor.calibrate(model=line.model, profile=profile(upper=3))
    last = line.score(days(15), measures=False)
    assert last.record.sampling is None
    assert not any("regular sample" in lot.why for lot in hcm_monitor.lots(history=line.history))


def test_logs_that_come_again_undo_nothing_and_rework_ends_a_release(trained, tmp_path):
    line = Line(tmp_path, trained, upper=2.6, escapes="200 ppm")
    logs = days(4)
    line.score(logs)
    line.score()
    waiting = {lot.lot: lot.wafers_to_measure for lot in hcm_monitor.lots(history=line.history)}
    line.score(pl.concat([logs, days(5).head(SLOTS)]), measures=False)
    now = {lot.lot: lot.wafers_to_measure for lot in hcm_monitor.lots(history=line.history)}
    assert waiting.items() <= now.items()

    lot = min(line.lots_to("measure"))
    hcm_monitor.release([lot], history=line.history, note="urgent")
    line.score(days(5).slice(SLOTS, SLOTS), measures=False)
    assert lot not in line.lots_to("measure")
    reworked = logs.filter(lot=lot).with_columns(pl.col("time") + timedelta(days=1), x=1.7)
    line.score(reworked, measures=False)
    assert lot in line.lots_to("measure") | line.lots_to("hold")


def test_only_the_results_that_a_spec_needs_count(tmp_path):
    settings = profile(upper=9, escapes="1,000 ppm")
    settings["measurements"]["z"] = {"columns": ["z"]}
    options = {"model": tmp_path / "model", "history": tmp_path / "history", "report": False}
    hcm_monitor.train(days(0, 2).with_columns(z=-pl.col("y")), profile=settings, model=options["model"])
    logs = days(2).with_columns(z=-pl.col("y"))
    first = hcm_monitor.score(logs.drop("y", "z"), out=tmp_path / "0", **options)
    sample = logs.join(pl.read_csv(first.out / "measure_next.csv").filter("random"), IDS, how="semi")
    for name, still_listed in {"z": sample.height, "y": 0}.items():
        result = hcm_monitor.score([], metrology=sample.select(*IDS, name), out=tmp_path / name, **options)
        assert pl.read_csv(result.out / "measure_next.csv")["reason"].eq("random").sum() == still_listed
    assert result.record.sampling.estimated_ppm == 0


def test_no_risky_lot_is_let_go_when_the_account_is_lost(trained, tmp_path):
    line = Line(tmp_path, trained, escapes="500 ppm")
    first = line.score(days(4))
    is_needed = pl.col("risk").is_between(3 * first.record.sampling.risk_limit, 0.09)
    unflagged = first.lots().filter(status="unflagged")["lot"]
    risky = set(first.wafers().filter(is_needed)["lot"]) & set(unflagged)
    shutil.rmtree(line.history / "runs/000001/carried")
    line.score(days(5).head(SLOTS), measures=False)
    assert risky
    assert risky <= line.lots_to("measure")


def test_a_target_that_cannot_be_shown_or_saves_nothing_is_called_so(trained, tmp_path):
    model = shutil.copytree(trained, tmp_path / "model")
    thin = " ".join(run("calibrate", "--model", model, "--escapes", "500ppm").stdout.split())
    assert "too thin to confirm 500 ppm: that takes about 6,000 measured wafers, and there are 2,000" in thin
    assert hcm_monitor.calibrate(model=model).calibration.sampling.target_ppm == 500
    tight = hcm_monitor.calibrate(model=model, profile=profile(upper=-0.5, escapes="1 ppm")).card.read_text(
        "utf-8"
    )
    assert "nearly every wafer must be measured" in tight


@pytest.mark.parametrize("rate", ["500", "0", "-1 ppm", "a few", "50%"])
def test_what_is_not_a_rate_is_refused_with_an_example(trained, rate):
    result = run("calibrate", "--model", trained, f"--escapes={rate}")
    assert result.exit_code == 2
    assert "write it like 500 ppm" in " ".join(result.output.split())

"""A simulated line with a saw table by run, a batch polisher and full scans, from `init` on, in a bucket."""

import io
import re
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from lines import run
from nights import Fab, blind_spots
from simulated_fab import batch_line, scans

import hcm_monitor

PAST = 32  # lots
LATE_SAW, CUT_SCAN, LATE_POLISHER, FIRST_DENT = 1, 3, 5, 10  # nights


def lots_of(night):
    return range(PAST + 2 * night, PAST + 2 * night + 2)


def as_bytes(table, suffix):
    getattr(table, f"write_{suffix}")(buffer := io.BytesIO())
    return buffer.getvalue()


@dataclass
class TwoWeeks:
    root: Path
    drafted: hcm_monitor.InitResult
    nights: list
    fetched: list
    stored: list
    points: list


@pytest.fixture(scope="module")
def line(s3, tmp_path_factory):
    root = tmp_path_factory.mktemp("batch_line")
    bucket = s3.bucket()

    def put(period, day, tables):
        suffixes = {name: "parquet" if name == "scans" else "csv" for name in tables}
        return sorted(
            s3.put(f"{bucket}/{period}/{name}/{day}.{suffixes[name]}", as_bytes(table, suffixes[name]))
            for name, table in tables.items()
        )

    def tables_of(made):
        return {
            "logs/wafers": made.wafers,
            "logs/saw": made.saw,
            "logs/dsp": made.polisher,
            "scans": made.points,
        }

    put("past", 0, tables_of(batch_line.simulate(range(PAST), measured=0.3, pitch=5)))
    past = [f"{bucket}/past/logs", "--metrology", f"{bucket}/past/scans"]
    drafted = hcm_monitor.init(past[0], "thickness_um", metrology=past[2])
    profile = yaml.safe_load(drafted.text) | {"training": {"steps": 60}}
    profile["measurements"]["sfqr"]["spec"] = {"upper": 0.1}
    del profile["measurements"]["gbir"], profile["measurements"]["esfqr"]  # which only cost time
    (root / "profile.yaml").write_text(yaml.safe_dump(profile))
    assert run("train", *past, "--profile", root / "profile.yaml", "--model", root / "model").exit_code == 0

    found = TwoWeeks(root, drafted, [], [], [], [])
    late = {}
    for night in range(14):
        dented = [lot for lot in lots_of(night) if night >= FIRST_DENT and lot % 2]
        made = batch_line.simulate(lots_of(night), measured=0.3, pitch=5, dented=dented)
        tables = tables_of(made) | late
        late = {}
        if night == LATE_SAW:
            late = {"logs/saw/late": tables.pop("logs/saw")}
        if night == LATE_POLISHER:
            late = {"logs/dsp/late": made.polisher.tail(3)}
            tables["logs/dsp"] = made.polisher.head(3)
        if night == CUT_SCAN:
            tables["scans"] = made.points.head(-1500)
        found.stored.append(put("now", night, tables))
        found.points.append(made.points)
        s3.fetched()
        folders = {"model": root / "model", "history": root / "history", "out": root / str(night)}
        sources = {"logs": f"{bucket}/now/logs", "metrology": f"{bucket}/now/scans"}
        found.nights.append(hcm_monitor.score(**sources, **folders, report=night == 13))
        found.fetched.append(sorted(set(s3.fetched())))
    return found


def test_init_finds_the_runs_and_the_scans(line):
    profile = line.drafted.profile
    assert (set(profile.columns.batch), profile.columns.context) == ({"saw_run", "dsp_run"}, ("tool",))
    assert {"wire_km", "dsp_pressure", "incoming"} <= set(line.drafted.inputs)
    assert (profile.maps["thickness_um"].diameter, line.drafted.notes) == (300, [])
    assert list(profile.measurements) == ["thickness_um", "gbir", "sfqr", "esfqr"]


def test_each_night_fetches_only_what_is_new_and_each_wafer_is_scored_once(line):
    assert line.fetched == line.stored
    assert sum(night.record.counts.wafers for night in line.nights) == 28 * batch_line.WAFERS


def test_only_the_troubled_nights_have_a_blind_spot(line):
    spots = {night: blind_spots(result) for night, result in enumerate(line.nights) if blind_spots(result)}
    assert list(spots) == [LATE_SAW, CUT_SCAN, LATE_POLISHER]
    assert "has no row, or no single one, for saw_run S0017" in spots[LATE_SAW]["absent_batch"]
    assert "gives no sfqr, thickness_um" in spots[CUT_SCAN]["incomplete_scan"]
    assert "the row of their last step has not come" in spots[LATE_POLISHER]["unmatched_metrology"]


def test_wafers_are_not_cleared_without_their_saw_run_and_are_scored_again_when_it_comes(line):
    before, after = line.nights[LATE_SAW : LATE_SAW + 2]
    assert set(before.lots()["action"]) == {"measure"}
    again = after.wafers().filter("updated")
    assert again.height == 30
    assert not again["reasons"].list.contains("unfamiliar").any()


def test_wafers_wait_for_their_polisher_run_and_take_its_time(line):
    before, after = line.nights[LATE_POLISHER : LATE_POLISHER + 2]
    assert (before.record.counts.waiting, after.record.counts.waiting) == (15, 0)
    waited = after.wafers().filter(lot="L0043")
    assert waited["time"].unique().sort().to_list() == batch_line.simulate([43]).polisher["time"].to_list()
    assert (
        waited["measured_sfqr"].count() == line.points[LATE_POLISHER].filter(lot="L0043")["wafer"].n_unique()
    )
    (story,) = hcm_monitor.lot("L0043", history=line.root / "history").lots
    assert {"tool": "P2", "dsp_run": "D0043-1"} in [step.context for step in story.route]


def test_a_dent_holds_its_lots_and_the_pages_show_where_it_is(line):
    last = line.nights[-1]
    held = pl.read_csv(last.out / "open_lots.csv").filter(action="hold")["lot"]
    assert sorted(held) == ["L0053", "L0055", "L0057", "L0059"]
    wafer = last.wafers().filter(pl.col("measured_sfqr") > 0.1).row(0, named=True)
    expected = scans.figures(line.points[-1].filter(lot=wafer["lot"], wafer=wafer["wafer"]))
    assert wafer["measured_sfqr"] == pytest.approx(expected["sfqr"])
    assert (wafer["worst_x_sfqr"], wafer["worst_y_sfqr"]) == batch_line.DENT

    hcm_monitor.trends(history=line.root / "history", out=line.root / "site")
    report = (last.out / "report.html").read_text(encoding="utf-8")
    assert {"P2", "L0059"} <= set(
        re.findall(r'aria-label="(\w+): (?:\d+) of \d+ scans at x 65, y -44 mm', report)
    )
    site = (line.root / "site/measurement-1.html").read_text(encoding="utf-8")
    assert re.search(r'aria-label="tool P2: \d+ of \d+ scans at x 65, y -44 mm', site)


def test_the_history_keeps_no_points(line):
    rows = sum(pl.read_parquet(path).height for path in line.root.glob("history/runs/*/facts_*.parquet"))
    scanned = sum(points.n_unique(["lot", "wafer"]) for points in line.points)
    assert rows == 28 * (batch_line.WAFERS + 3) + 14 + scanned


def test_a_result_moves_its_own_runs_predictions_more_than_those_of_the_lots_other_runs(line):
    made = batch_line.simulate([PAST + 1], measured=1, pitch=5)
    thick = made.points.filter(pl.col("wafer").is_in(["01", "02"])).with_columns(pl.col("thickness_um") + 0.2)
    predictor = hcm_monitor.load(line.root / "model")
    before, after = (
        predictor.predict(made.logs, metrology=results)["pred_thickness_um_x0_y0"] for results in ((), thick)
    )
    moved = np.abs((after - before).to_numpy())
    assert moved[2:5].min() > 2 * moved[5:].max()


class Nights:
    """A history of one later lot, whose files are written night by night."""

    def __init__(self, line, root):
        self.made = batch_line.simulate([70], measured=1, pitch=4)
        self.fab = Fab(root, line.root / "model")
        for name in ("wafers", "saw", "polisher"):
            self.fab.put(f"logs/{name}", getattr(self.made, name))

    def after(self, **files):
        """Score, once these files are there. `logs_saw` is logs/saw."""
        for name, table in files.items():
            self.fab.put(name.replace("_", "/", 1), table)
        return self.fab.score()

    def scan(self, hours=0, **shape):
        points = scans.scan("L0070", "01", np.random.default_rng(hours), level=775.0, ripple=0.008, **shape)
        return points.with_columns(measured_at=self.made.points["measured_at"][0] + timedelta(hours=hours))


@pytest.fixture
def nights(line, tmp_path):
    return Nights(line, tmp_path)


def test_only_a_whole_and_live_rescan_ends_a_hold(nights):
    def holds_after(**files):
        return nights.after(**files).record.open_lots["hold"]

    assert holds_after(metrology_a=nights.scan(dent=(*batch_line.DENT, 0.15))) == 1
    is_off_the_dent = (pl.col("X") - 65) ** 2 + (pl.col("Y") + 44) ** 2 > 22**2
    assert holds_after(metrology_b=nights.scan(1).filter(is_off_the_dent)) == 1
    assert holds_after(metrology_c=nights.scan(2).with_columns(thickness_um=775.0)) == 1
    assert holds_after(metrology_d=nights.scan(3)) == 0


def test_the_rest_of_a_scan_may_come_on_a_later_night_even_if_it_was_taken_first(nights):
    whole = nights.scan(dent=(*batch_line.DENT, 0.15))
    whole = whole.with_columns(pl.col("measured_at") + pl.duration(milliseconds=50 * pl.int_range(pl.len())))
    assert "incomplete_scan" in blind_spots(nights.after(metrology_a=whole.filter(pl.col("Y") > 0)))
    result = nights.after(metrology_b=whole.filter(pl.col("Y") <= 0))
    assert (result.record.open_lots["hold"], blind_spots(result)) == (1, {})


def test_a_renamed_column_of_the_scans_is_named_once_with_its_alias(nights):
    spots = nights.after(metrology_a=nights.scan().rename({"thickness_um": "Thk"})).record.blind_spots
    (text,) = [spot.text for spot in spots if spot.kind == "absent_measurement"]
    assert "`aliases: {thickness_um: [Thk]}`" in text


def test_a_runs_corrected_row_stands_when_an_old_or_an_earlier_one_comes_again(nights):
    def is_unfamiliar(**files):
        nights.after(**files)
        return "unfamiliar" in nights.fab.issued()["reasons"][-1]

    saw = nights.made.saw
    assert not is_unfamiliar()
    assert is_unfamiliar(logs_fix=saw.with_columns(wire_tension=60.0))
    assert is_unfamiliar(logs_saw=pl.concat([saw, saw.with_columns(saw_run=pl.lit("S9999"))]))
    assert is_unfamiliar(logs_copy=saw, logs_earlier=saw.with_columns(pl.col("time") - timedelta(hours=1)))
    assert not is_unfamiliar(logs_fix=saw)


def test_a_row_is_applied_when_the_wafers_reach_its_run_through_another_run(nights):
    made = nights.made
    polisher = made.polisher.with_columns(saw_run=pl.lit(made.saw["saw_run"][0]))
    nights.after(logs_wafers=made.wafers.drop("saw_run"), logs_polisher=polisher)
    result = nights.after(logs_saw=made.saw.with_columns(wire_tension=60.0))
    assert result.wafers()["reasons"].list.contains("unfamiliar").sum() == batch_line.WAFERS

"""What `init` makes of full scans, and of tables with a row for each lot or run. All are simulated."""

import numpy as np
import polars as pl
import pytest
from simulated_fab import batch_line, scans

import hcm_monitor

MADE = batch_line.simulate(range(6), pitch=5)
RESULTS = MADE.points.group_by("lot", "wafer", maintain_order=True).agg(thk=pl.mean("thickness_um"))


def test_a_table_of_lots_joins_by_the_lot():
    lots = pl.DataFrame(
        {"lot": MADE.wafers["lot"].unique().sort(), "resistivity": [9.1, 9.7, 8.2, 9.9, 8.8, 9.4]}
    )
    drafted = hcm_monitor.init([MADE.wafers.drop("saw_run", "dsp_run"), lots], "thk", metrology=RESULTS)
    assert drafted.columns == {"lot": "lot", "wafer": "wafer"}
    assert "resistivity" in drafted.inputs


def test_the_time_is_that_of_the_latest_runs_whatever_they_are_called():
    saw = MADE.saw.rename({"time": "cut_at", "saw_run": "Schnitt"})
    polisher = MADE.polisher.rename({"time": "polished_at"})
    drafted = hcm_monitor.init(
        [saw, MADE.wafers.rename({"saw_run": "Schnitt"}), polisher], "thk", metrology=RESULTS
    )
    assert (drafted.columns["time"], sorted(drafted.columns["batch"])) == (
        "polished_at",
        ["Schnitt", "dsp_run"],
    )
    assert {"wire_km", "dsp_pressure"} <= set(drafted.inputs)


def test_a_scan_of_70_000_points_with_dropouts_gives_every_wafer_its_figures(tmp_path):
    rng = np.random.default_rng(0)
    for wafer in ("01", "02", "03"):
        scans.scan("L0000", wafer, rng, pitch=1).write_csv(tmp_path / f"{wafer}.csv")
    drafted = hcm_monitor.init(MADE.wafers, "thickness_um", metrology=tmp_path)
    found = hcm_monitor.validate(MADE.wafers, drafted.profile, metrology=tmp_path)
    assert {name: each.wafers for name, each in found.measured.items()} == dict.fromkeys(drafted.targets, 3)
    assert (list(drafted.targets), drafted.notes) == (["thickness_um", "gbir", "sfqr", "esfqr"], [])


@pytest.mark.parametrize(
    ("position", "expected", "note"),
    [
        (pl.col("X", "Y") * 1000, {"unit": "µm", "diameter": 300}, None),
        (pl.col("X", "Y") / 1.5, {"unit": "mm", "diameter": 200}, None),
        (pl.col("X", "Y") * 0.96, {"diameter": 300, "edge_exclusion": 5}, None),
        (pl.col("X", "Y") + 150, {"diameter": 300}, "the origin is not the wafer's centre"),
    ],
)
def test_a_scans_unit_size_and_centre_are_found(position, expected, note):
    points = MADE.points.with_columns(position)
    drafted = hcm_monitor.init(MADE.wafers, "thickness_um", metrology=points)
    assert dict(drafted.profile.maps["thickness_um"]).items() >= expected.items()
    assert [note in each for each in drafted.notes] == ([True] if note else [])

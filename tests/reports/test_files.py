"""What a run gives beside its page: charts as files, and its wafers for Excel."""

import os
import subprocess
import sys

import polars as pl
import pytest
from report_fixtures import BAD_LOT, night

import hcm_monitor


def test_figures_need_no_display_and_no_home(past, tmp_path):
    profile = {
        "columns": {"lot": "lot_id", "wafer": "wafer_id"},
        "inputs": ["dsp_*"],
        "training": {"steps": 30},
    }
    profile["measurements"] = {"../$bow^{$": {"columns": ["bow"], "unit": "µm"}}
    hcm_monitor.train(past[:250], profile=profile, model=tmp_path / "model")
    hcm_monitor.score(past[250:300], model=tmp_path / "model", out=tmp_path / "run", report=False)
    command = [
        sys.executable,
        "-m",
        "hcm_monitor",
        "report",
        tmp_path / "run",
        "--figures",
        tmp_path / "slides",
    ]
    done = subprocess.run(command, capture_output=True, env={"HOME": os.devnull, "LANG": "C.UTF-8"})
    assert (done.returncode, done.stderr) == (0, b"")
    pictures = sorted((tmp_path / "slides").glob("*.png"))
    assert any("error" in path.name and "bow" in path.name for path in pictures)
    for path in pictures:
        assert path.read_bytes().startswith(b"\x89PNG")
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["model", "run", "slides"]


def test_wafers_csv_has_every_wafer_with_its_figures_and_no_formula(tmp_path_factory):
    run = night(tmp_path_factory.getbasetemp())
    wafers = pl.read_parquet(run / "wafers.parquet")
    table = pl.read_csv(run / "wafers.csv", schema_overrides={"wafer": pl.String}, infer_schema_length=None)
    assert table["lot"].to_list() == wafers["lot"].replace(BAD_LOT, f"'{BAD_LOT}").to_list()
    assert table.select("wafer", "status", "pred_grade").equals(
        wafers.select("wafer", "status", "pred_grade")
    )
    for column in ("pred_thk_01", "lower_bow", "upper_bow", "measured_bow", "u_bow"):
        assert table[column].to_numpy() == pytest.approx(wafers[column].to_numpy(), rel=1e-6, nan_ok=True)

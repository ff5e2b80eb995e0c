"""What a release stored must open in every later one. Never change tests/formats/1; add a folder."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.storage.folders import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def frozen(request, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "formats" / str(request.param), tmp_path / "frozen")


def test_a_stored_model_scores_as_it_did_and_can_be_calibrated_again(frozen):
    result = hcm_monitor.score(frozen / "night.parquet", model=frozen / "model", out=frozen / "again")
    expected = pl.read_parquet(frozen / "run/wafers.parquet")
    assert_frame_equal(result.wafers().select(expected.columns), expected, rel_tol=1e-3, abs_tol=1e-4)
    assert hcm_monitor.calibrate(model=frozen / "model").calibration.lots == 6


def test_a_stored_run_gives_its_report(frozen):
    assert "L00007" in hcm_monitor.report(frozen / "run").read_text(encoding="utf-8")


def test_a_stored_history_knows_its_wafers_and_takes_a_late_measurement(frozen):
    late = pl.DataFrame({"lot_id": ["L00007"], "wafer_id": ["02"], "bow": [99.0]})
    folders = {name: frozen / name for name in ("model", "history")}
    result = hcm_monitor.score(frozen / "night.parquet", metrology=late, out=frozen / "again", **folders)
    assert result.wafers().select("wafer", "updated", "measured_bow").rows() == [("02", True, 99)]


def test_a_later_format_is_refused(frozen):
    path = frozen / "model/model.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(hcm_monitor.HcmError, match="Upgrade hcm-monitor"):
        hcm_monitor.calibrate(model=frozen / "model")

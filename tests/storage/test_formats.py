"""What a release stored must open in every later one. Never change a released example; add a folder."""

import json
import re
import shutil
from pathlib import Path

import polars as pl
import pytest
from page_text import text_of
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.model.saved import load_model, save_model
from hcm_monitor.run_folder.summary import read_summary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.storage.documents import FORMAT_VERSION

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def frozen(request, tmp_path):
    return shutil.copytree(FORMATS / str(request.param), tmp_path / "frozen")


@pytest.fixture(params=range(2, FORMAT_VERSION + 1))
def eventful(request, tmp_path):
    """Format 1 had no incidents, answers or promotions."""
    return shutil.copytree(FORMATS / str(request.param) / "eventful", tmp_path / "eventful")


def test_a_stored_model_scores_as_it_did_and_can_be_calibrated_again(frozen):
    # Each example's run had a new history, which in format 1 changed no number.
    is_format_1 = json.loads((frozen / "model/model.json").read_bytes())["format_version"] == 1
    folders = {"model": frozen / "model", "history": None if is_format_1 else frozen / "new history"}
    result = hcm_monitor.score(frozen / "night.parquet", out=frozen / "again", report=False, **folders)
    expected = pl.read_parquet(frozen / "run/wafers.parquet")
    assert_frame_equal(result.wafers().select(expected.columns), expected, rel_tol=1e-3, abs_tol=1e-4)
    assert hcm_monitor.calibrate(model=frozen / "model").calibration.lots == 6


def test_a_stored_run_gives_its_report(frozen):
    page = hcm_monitor.report(frozen / "run").read_text(encoding="utf-8")
    assert "L00007" in page
    assert re.search(r"thickness: 0 of [56] measured wafers", page)


def test_only_the_verdicts_of_format_2_that_its_evidence_bears_out_are_repeated(tmp_path):
    """It has two that say to skip, one of ranking by a u that does not rank, and one by a u that does."""
    frozen = shutil.copytree(FORMATS / "2", tmp_path / "frozen")
    again = hcm_monitor.score(frozen / "night.parquet", model=frozen / "model", out=frozen / "again")
    stored = read_summary(RunFolder(frozen / "run"))
    for summary in (again.record, stored):
        verdicts = [limits.quality.verdict for limits in summary.calibration.measurements.values()]
        assert [verdict.use for verdict in verdicts if verdict] == ["ranking"]
    assert "12% wrong" in hcm_monitor.report(frozen / "run").read_text(encoding="utf-8")


def test_a_stored_history_knows_its_wafers_and_takes_a_late_measurement(frozen):
    late = pl.DataFrame({"lot_id": ["L00007"], "wafer_id": ["02"], "bow": [99.0]})
    folders = {name: frozen / name for name in ("model", "history")}
    night = frozen / "night.parquet"
    result = hcm_monitor.score(night, metrology=late, out=frozen / "again", report=False, **folders)
    assert result.wafers().select("wafer", "updated", "measured_bow").rows() == [("02", True, 99)]


def test_a_stored_history_takes_a_result_for_a_wafer_whose_log_is_gone(frozen):
    folders = {name: frozen / name for name in ("model", "history")}
    before = pl.read_parquet(frozen / "run/wafers.parquet").row(1, named=True)

    def score(**value):
        late = pl.DataFrame({"lot_id": "L00007", "wafer_id": "02", **value})
        return hcm_monitor.score([], metrology=late, out=frozen / "".join(value), report=False, **folders)

    assert score(bow=99.0).record.blind_spots == []
    result = score(thk_01=700.0)
    (spot,) = result.record.blind_spots
    assert spot.kind == "absent_measurement"
    assert "its other sites are in the files, but not thk_02" in spot.text
    wafer = result.wafers().row(0, named=True)
    assert (wafer["measured_bow"], wafer["measured_thk_01"]) == (99, 700)
    assert (wafer["measured_warp"], wafer["pred_bow"]) == (
        before["measured_warp"],
        pytest.approx(before["pred_bow"]),
    )
    assert result.lots()["wafers"].item() == 6


def test_a_stored_incident_keeps_its_answer_and_goes_on_holding(eventful):
    folders = {name: eventful / name for name in ("model", "history")}
    result = hcm_monitor.score(eventful / "next_night.parquet", out=eventful / "again", **folders)
    assert [(each.id, each.state) for each in result.record.incidents] == [("I3-1", "real")]
    assert result.lots().filter(action="hold")["lot"].to_list() == ["L00073"]
    assert "Worn carrier" in text_of(result.report)


def test_stored_nights_give_a_lots_story_a_report_and_a_site(eventful):
    (story,) = hcm_monitor.lot("L00061/03", history=eventful / "history").lots
    first, revised = story.wafers[0].predictions
    rise = revised.values["thickness"].value - first.values["thickness"].value
    assert rise == pytest.approx(6, abs=0.5)
    assert [verdict.action for verdict in story.verdicts] == ["none", "hold"]
    assert "I3-1" in hcm_monitor.report(eventful / "run").read_text(encoding="utf-8")
    hcm_monitor.trends(history=eventful / "history", out=eventful / "site")
    pages = "".join(path.read_text(encoding="utf-8") for path in (eventful / "site").glob("*.html"))
    assert "New pad" in pages


def test_a_stored_promotion_can_be_undone(eventful):
    earlier = hcm_monitor.load(eventful / "model/earlier/000001").model_id
    assert hcm_monitor.load(eventful / "model").model_id != earlier
    hcm_monitor.rollback(model=eventful / "model")
    assert hcm_monitor.load(eventful / "model").model_id == earlier


def test_a_damaged_folder_can_be_overwritten(frozen):
    summary = frozen / "run/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_bytes()) | {"counts": None}))
    result = hcm_monitor.score(
        frozen / "night.parquet", model=frozen / "model", out=frozen / "run", overwrite=True, report=False
    )
    assert result.record.counts.wafers == 6


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    if isinstance(value, dict):
        return {path} | {key for name, item in value.items() for key in keys_of(item, f"{path}/{name}")}
    return {path}


def test_what_is_written_has_the_keys_of_the_current_formats_example(tmp_path):
    """If this fails, a stored key has changed: see "Changing a stored format" in CONTRIBUTING.md."""
    frozen = FORMATS / str(FORMAT_VERSION)
    saved = load_model(frozen / "model")
    (tmp_path / "model").mkdir()
    save_model(tmp_path / "model", saved.model, saved.unseen(), saved.training)
    hcm_monitor.calibrate(model=tmp_path / "model")
    night = pl.read_parquet(frozen / "night.parquet")
    hcm_monitor.score(night, **{name: tmp_path / name for name in ("model", "history")}, out=tmp_path / "run")
    for path in set(frozen.rglob("*.json")) - set(frozen.glob("eventful/**/*.json")):
        written = tmp_path / path.relative_to(frozen)
        assert keys_of(json.loads(written.read_bytes())) == keys_of(json.loads(path.read_bytes())), path


def test_saving_a_stored_model_again_keeps_its_id(frozen):
    saved = load_model(frozen / "model")
    (frozen / "copy").mkdir()
    assert save_model(frozen / "copy", saved.model, saved.unseen(), saved.training).id == saved.id


@pytest.mark.parametrize(
    ("name", "key"),
    [("model/model.json", "training"), ("run/summary.json", "counts"), ("run/summary.json", "health")],
)
def test_a_file_that_lacks_a_part_is_named_as_damaged(frozen, name, key):
    content = json.loads((frozen / name).read_bytes())
    del content[key]
    (frozen / name).write_text(json.dumps(content))
    with pytest.raises(hcm_monitor.HcmError, match=f"{name}: .*damaged"):
        hcm_monitor.calibrate(model=frozen / "model")
        hcm_monitor.report(frozen / "run")


def test_a_later_format_is_refused(frozen):
    path = frozen / "model/model.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(hcm_monitor.HcmError, match="Upgrade hcm-monitor"):
        hcm_monitor.calibrate(model=frozen / "model")

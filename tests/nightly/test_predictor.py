"""A model held in memory."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from lines import IDS, TARGETS, changed
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, simulate


@pytest.fixture(scope="module")
def predictor(model):
    return hcm_monitor.load(model)


def assert_same(ours, expected):
    assert_frame_equal(ours, expected, rel_tol=1e-4, abs_tol=1e-5)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_frozen_sensor(lot):
    sensor = next(name for name in lot.columns if name.startswith("dsp_") and lot[name].dtype.is_float())
    return lot.with_columns(pl.col(sensor).first())


CASES = {
    "one lot": lambda night: night.drop(TARGETS).head(25),
    "one wafer": lambda night: night.drop(TARGETS).head(1),
    "a frozen sensor": lambda night: with_frozen_sensor(night.drop(TARGETS).head(25)),
    "a new tool": lambda night: night.drop(TARGETS).head(25).with_columns(tool=pl.lit("DSP-9")),
    "no id": lambda night: changed(night.drop(TARGETS).head(25), 3, wafer_id=None),
    "a night with results": lambda night: night.reverse(),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_score_gives(predictor, model, night, tmp_path, case):
    frame = CASES[case](night)
    scored = hcm_monitor.score(frame, model=model, out=tmp_path / "run", report=False)
    assert_same(predictor.predict(frame), scored.wafers())


def test_no_wafers_give_the_columns(predictor, logs):
    assert_same(predictor.predict(logs.clear()), predictor.predict(logs).clear())


def test_recent_results_move_a_lot_as_they_do_in_one_run(predictor, model, tmp_path):
    line = simulate(9, seed=1, first_lot=60).logs.with_columns(pl.col(SITE_NAMES) + 0.5)
    recent = line.head(-25)
    lot = line.tail(25).drop(TARGETS)
    informed = predictor.predict(lot, recent=recent)
    scored = hcm_monitor.score([lot, recent], model=model, out=tmp_path / "run", report=False)
    assert_same(informed, scored.wafers().head(25))
    assert informed["shift_thickness"].mean() > 0.25
    assert predictor.predict(lot)["shift_thickness"].abs().max() < 0.1


def test_recent_may_hold_the_lot_itself_and_its_results_may_come_apart(predictor):
    line = simulate(9, seed=1, first_lot=60).logs.with_columns(pl.col(SITE_NAMES) + 0.5)
    lot = line.tail(25).drop(TARGETS)
    together = predictor.predict(lot, recent=line)
    assert together.select("lot", "wafer").rows() == lot.select(IDS).rows()

    results = line.head(-25).select(*IDS, *TARGETS)
    apart = predictor.predict([lot], recent=line.drop(TARGETS), metrology=results)
    assert_same(apart, predictor.predict(lot, recent=line.head(-25)))
    for lacking_logs in ({"recent": results}, {"metrology": results}):
        with pytest.raises(hcm_monitor.UsageError, match="whose logs were given"):
            predictor.predict(lot, **lacking_logs)


def test_a_history_is_drawn_on_and_left_as_it_is(predictor, model, night, tmp_path):
    history = tmp_path / "history"
    thick = night.with_columns(pl.col(SITE_NAMES) + 0.5)
    hcm_monitor.score(thick, model=model, history=history, out=tmp_path / "first", report=False)
    lot = simulate(1, seed=1, first_lot=68).logs.drop(TARGETS)
    before = contents(tmp_path) | contents(model)
    informed = predictor.predict(lot, history=history)
    assert contents(tmp_path) | contents(model) == before

    scored = hcm_monitor.score(lot, model=model, history=history, out=tmp_path / "second", report=False)
    assert_same(informed, scored.wafers().filter(~pl.col("updated")))
    assert informed["shift_thickness"].mean() > 0.25


def test_threads_share_one_that_outlives_its_folder(own_model, night, logs):
    predictor = hcm_monitor.load(own_model)
    frames = [*logs.partition_by("lot_id"), night, simulate(90, seed=1, first_lot=70, measured=0).logs] * 2
    expected = [predictor.predict(frame) for frame in frames]
    shutil.rmtree(own_model)
    with ThreadPoolExecutor(4) as pool:
        for ours, alone in zip(pool.map(predictor.predict, frames), expected, strict=True):
            assert_frame_equal(ours, alone, check_exact=True)


def test_bad_input_is_explained(predictor, logs, tmp_path):
    with pytest.raises(hcm_monitor.UsageError, match="from_pandas"):
        predictor.predict(logs.to_pandas())
    with pytest.raises(hcm_monitor.HcmError, match="wafer_id"):
        predictor.predict(logs.drop("wafer_id"))
    with pytest.raises(hcm_monitor.HcmError, match="typo"):
        predictor.predict(logs, history=tmp_path / "typo")
    assert not (tmp_path / "typo").exists()

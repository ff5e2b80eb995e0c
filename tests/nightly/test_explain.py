"""`explain` and the lots' causes, on the simulated line, whose law is known."""

import numpy as np
import polars as pl
import pytest
from lines import run

import hcm_monitor
from hcm_monitor.sample.line import SET_POINTS, SITE_NAMES, SLOTS, simulate

LOTS = 20


def excursion(name, measured=0):
    """Every lot has the setting four standard deviations off, up and down by turns."""
    moved = 4 * SET_POINTS[name].deviation * np.repeat(np.resize([1, -1], LOTS), SLOTS)
    return simulate(LOTS, seed=5, first_lot=60, measured=measured, settings={name: moved}).logs


def test_the_effects_add_up_to_the_prediction_with_the_drift_correction_as_one_cause(model):
    predictor = hcm_monitor.load(model)
    logs = simulate(4, seed=2, first_lot=60, measured=1).logs.with_columns(pl.col("bow") + 1)
    lot, recent = logs.tail(SLOTS).drop(*SITE_NAMES, "bow", "warp"), logs.head(-SLOTS)
    predicted = predictor.predict(lot, recent=recent)
    causes = predictor.explain(lot, recent=recent)
    assert {"lot", "wafer", "measurement", "cause", "value", "usual", "effect"} <= set(causes.columns)
    for name in predictor.profile.measurements:
        by_wafer = causes.filter(measurement=name).group_by("wafer", maintain_order=True)
        totals = by_wafer.agg(total=pl.sum("effect") + pl.first("usual_prediction"))["total"]
        means = predicted.select(f"pred_{site}" for site in predictor.profile.targets(name)).mean_horizontal()
        assert totals.to_list() == pytest.approx(means.to_list(), abs=1e-9)
    drift = causes.filter(measurement="bow", cause="recent measurements")["effect"]
    assert drift.to_list() == pytest.approx(predicted["shift_bow"].to_list(), abs=1e-3)
    assert drift.min() > 0.3


def test_an_effect_is_in_the_measurements_unit_and_near_the_laws(model):
    logs = simulate(8, seed=3, first_lot=60, measured=0).logs
    rows = hcm_monitor.load(model).explain(logs).filter(measurement="bow", cause="incoming_bow")
    assert rows["value"].to_list() == logs["incoming_bow"].to_list()
    assert np.polyfit(rows["value"] - rows["usual"], rows["effect"], 1)[0] == pytest.approx(0.7, rel=0.15)


@pytest.mark.parametrize(
    ("cause", "measurement"),
    [("incoming_bow", "bow"), ("incoming_thickness", "thickness"), ("dsp_pressure", "thickness")],
)
def test_the_true_cause_of_an_excursion_comes_first_in_nine_lots_of_ten(model, tmp_path, cause, measurement):
    result = hcm_monitor.score(excursion(cause), model=model, out=tmp_path / "run", report=False)
    rows = pl.read_parquet(result.out / "causes.parquet").filter(measurement=measurement)
    first = rows.unique("lot", keep="first")
    is_first = (first["cause"] == cause) | first["together_with"].list.contains(cause).fill_null(False)
    assert first.height == LOTS and is_first.mean() >= 0.9
    of_model = rows.filter(pl.col("cause") != "not explained by the model").group_by("lot")
    gaps = of_model.agg(gap=pl.sum("effect") + pl.first("usual_prediction") - pl.first("prediction"))
    assert gaps["gap"].abs().max() < 1e-9


def test_lot_gives_the_cause_with_its_units_and_calls_it_no_proof(model, tmp_path):
    history = tmp_path / "history"
    logs = excursion("incoming_bow").head(2 * SLOTS)
    hcm_monitor.score(logs, model=model, history=history, out=tmp_path / "run", report=False)
    said = run("lot", "L00061", "--history", history).stdout
    _, _, why = said.partition("  bow of ")
    cause, effect, unit, *_ = why.splitlines()[3].split()
    assert (cause, unit) == ("incoming_bow", "µm") and float(effect) > 4
    assert "no proof of the cause" in said

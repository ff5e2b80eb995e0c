"""Statistical promises of the default settings, on simulated lots that the model has never seen."""

import numpy as np
import polars as pl
import pytest
from lines import TARGETS, quick_profile

import hcm_monitor
from hcm_monitor.sample.line import EXCURSIONS, SITE_NAMES, simulate
from hcm_monitor.stats import metrics

SITES = {"thickness": SITE_NAMES, "bow": ["bow"]}
HAD_WARNING = pl.col("reasons").list.join(" ").str.contains("uncertain|unfamiliar")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, profile = tmp_path_factory.mktemp("promises") / "model", quick_profile(SITES) | {"training": {}}
    del profile["measurements"]["thickness"]["tolerance"]
    hcm_monitor.train(simulate(200, seed=7).logs, profile=profile, model=folder)
    return folder


@pytest.fixture(scope="module", params=["stored scores", "new logs"])
def score(request, trained):
    hcm_monitor.calibrate(
        simulate(200, 7, first_lot=300).logs if request.param == "new logs" else None, model=trained
    )
    return lambda line: hcm_monitor.score(
        line.logs.drop(TARGETS), model=trained, out=trained.parent / "run", report=False, overwrite=True
    )


@pytest.mark.parametrize("name", SITES)
def test_predictions_u_and_intervals_match_the_true_noise(score, name):
    line = simulate(300, 7, first_lot=1000)
    wafers, y, noise = (
        score(line).wafers(),
        line.truth.select(SITES[name]).to_numpy(),
        line.truth[f"noise_{name}"].to_numpy(),
    )
    pred, upper = (wafers.select(f"{kind}_{c}" for c in SITES[name]).to_numpy() for kind in ("pred", "upper"))
    error, u = metrics.site_rms(pred - y), wafers[f"u_{name}"].to_numpy()
    assert np.mean(error**2) < 1.1**2 * np.mean(noise**2)
    assert metrics.spearman(u, error) > 0.9 * metrics.spearman(noise, error)
    assert u.mean() == pytest.approx(error.mean(), rel=0.2)
    assert 0.87 < np.mean(np.abs(pred - y) <= upper - pred) < 0.93


def test_few_healthy_lots_are_flagged(score):
    """One calibration on 200 lots is itself good to about ±3 points."""
    assert 0.01 < score(simulate(600, 7, first_lot=2000)).lots().select(HAD_WARNING.mean()).item() < 0.10


def test_every_excursion_is_flagged_and_its_cause_named_first(score):
    line = simulate(20, 7, first_lot=3000, excursions=dict(enumerate(EXCURSIONS * 5)))
    result = score(line)
    assert result.lots().select(HAD_WARNING.all()).item()
    first = result.wafers()["unusual_inputs"].list.first().struct.field("input")
    assert first.eq_missing(line.truth["excursion"]).mean() >= 0.9


def test_the_hidden_excursion_stays_in_range():
    healthy = simulate(200, 7).logs["dsp_motor_current"]
    faulty = simulate(8, 7, first_lot=3000, excursions=dict.fromkeys(range(8), "dsp_motor_current")).logs
    assert faulty["dsp_motor_current"].is_between(healthy.min(), healthy.max()).all()

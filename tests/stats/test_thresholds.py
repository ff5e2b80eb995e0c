"""The promise about lots, on bare arrays."""

import numpy as np
import pytest

from hcm_monitor.stats.conformal import joint_limits, lot_maxima, outliers


@pytest.mark.parametrize(("lots", "low"), [(19, 0.03), (100, 0.035)])
def test_the_percentile_is_a_promise_about_lots_over_all_scores_together(lots, low):
    rng = np.random.default_rng(0)

    def worst(count):
        lot = np.repeat(np.arange(count), 25)
        lot_effect = rng.normal(size=(count, 4))[lot]
        wafer_effect = rng.normal(size=(len(lot), 4))
        scores = np.exp((lot_effect + wafer_effect) * [0.1, 0.3, 0.3, 1])
        return lot_maxima(scores, lot)

    new = worst(4000)
    rates = []
    for _ in range(400):
        limits, _ = joint_limits(worst(lots), 0.95)
        rates.append((new > limits).any(1).mean())
    assert low < np.mean(rates) < 0.06


SPREADS = np.array([0.1, 0.3, 0.3, 1])
LOGS_OF_SCORES = {
    "normal": lambda rng, lots: rng.normal(size=(lots, 4)),
    "exponential": lambda rng, lots: rng.exponential(size=(lots, 4)),
    "t with 3 degrees": lambda rng, lots: rng.standard_t(3, size=(lots, 4)),
}


@pytest.mark.parametrize("tails", LOGS_OF_SCORES)
@pytest.mark.parametrize(
    ("lots", "level", "most"),
    [(6, 0.85, 0.3), (19, 0.95, 0.07), (40, 0.95, 0.06), (200, 0.95, 0.06)],  # under ten lots it is rough
)
def test_heavy_tails_do_not_break_the_promise(lots, level, most, tails):
    rng = np.random.default_rng(0)

    def worst(count):
        return np.exp(SPREADS * LOGS_OF_SCORES[tails](rng, count))

    new = worst(4000)
    calibrations = 400 if lots < 40 else 100
    rates = [(new > joint_limits(worst(lots), level)[0]).any(1).mean() for _ in range(calibrations)]
    assert np.mean(rates) < most


@pytest.mark.parametrize("excursions", [[3], [484], [484, 3]])
@pytest.mark.parametrize(("lots", "level"), [(19, 0.95), (25, 1.0), (40, 0.95)])
def test_outliers_in_one_score_leave_the_other_limits_alone(lots, level, excursions):
    rng = np.random.default_rng(0)
    growth = []
    for _ in range(30):
        worst = np.exp(rng.normal(size=(lots, 3)) * [0.1, 0.2, 0.2])
        before, _ = joint_limits(worst, level)
        worst[: len(excursions), 0] = excursions
        after, _ = joint_limits(worst, level)
        assert outliers(worst)[: len(excursions), 0].all()
        growth.append(after[1:] / before[1:])
    assert np.median(growth) < 1.2

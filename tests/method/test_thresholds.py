"""The promise about lots, on bare arrays."""

import numpy as np
import pytest

from hcm_monitor.method.thresholds import joint_limits, lot_maxima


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

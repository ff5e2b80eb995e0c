import numpy as np
import pytest

from hcm_monitor.method.capability import Subgroups, capability, control_limits


def lots_of(*lots, unseen=0):
    return Subgroups(
        count=np.array([len(lot) for lot in lots], dtype=float),
        mean=np.array([np.mean(lot) for lot in lots]),
        squares=np.array([np.var(lot) * len(lot) for lot in lots]),
        unseen=np.array([unseen * len(lot) for lot in lots], dtype=float),
    )


def test_control_limits_by_hand():
    # The steps are 2, 1, 2, 4, 1, 2 and 2, so their mean is 2; and 3 × 2 ÷ 1.128 is 5.319.
    limits = control_limits(np.array([10, 12, 11, 13, 9, 10, 12, 10.0]))
    assert (limits.lower, limits.centre, limits.upper) == pytest.approx((5.556, 10.875, 16.194), abs=1e-3)
    assert control_limits(np.arange(7.0)) is None


def test_cpk_and_ppk_by_hand():
    # The means 10, 12 and 11 step by 1.5, so (1.5 ÷ 1.128)² = 1.768 lies between lots, and 1 within them.
    # The six values have squares of 10 about their mean of 11, which is 6 below the nearer limit.
    found = capability(lots_of([9, 11], [11, 13], [10, 12]), lower=0, upper=17)
    assert found.cpk == pytest.approx(6 / (3 * 2.768**0.5), rel=1e-3)
    assert found.ppk == pytest.approx(6 / (3 * (10 / 5) ** 0.5))


def test_the_error_of_predictions_adds_to_their_spread():
    found = capability(lots_of([9, 11], [11, 13], [10, 12], unseen=2), lower=5, upper=None)
    assert (found.cpk, found.ppk) == pytest.approx((6 / (3 * 4.768**0.5), 1), rel=1e-3)


def test_there_is_no_index_without_a_spec_a_spread_or_a_second_lot():
    assert capability(lots_of([1], [2]), None, None).cpk is None
    assert capability(lots_of([0.1] * 3, [0.1] * 3), 0, 1).ppk is None
    assert capability(lots_of([1, 2]), 0, 3) is None

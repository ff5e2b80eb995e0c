"""The worked examples are from the NIST/SEMATECH e-Handbook of Statistical Methods."""

import numpy as np
import pytest

from hcm_monitor.stats.capability import Spec, Subgroups, Values, capability, control_limits, share_limits


def lots_of(*lots):
    lot = np.repeat(np.arange(len(lots)), [len(each) for each in lots])
    return Subgroups.of(np.concatenate(lots).reshape(len(lot), -1).astype(float)).pooled(lot)


def measured(sums):
    return Values(sums, np.zeros(sums.count.shape), sums)


def limits_of(sums, floor=None):
    lots = len(sums.count)
    return control_limits(sums, np.ones(lots, dtype=bool), np.zeros(lots), floor)


def test_the_handbooks_individuals_chart():
    flow_rates = [49.6, 47.6, 49.9, 51.3, 47.8, 51.2, 52.6, 52.4, 53.6, 52.1]  # section 6.3.2.2
    centre, lower, upper = limits_of(lots_of(*([rate] for rate in flow_rates)))
    assert (lower[0], centre[0], upper[0]) == pytest.approx((45.8159, 50.81, 55.8041), abs=1e-4)


def test_the_handbooks_capability_example():
    # Section 6.1.6 has a mean of 16 and a sample standard deviation of 2, between limits of 8 and 20.
    values = measured(lots_of(*([value] for value in [14, 18] * 4 + [16])))
    assert capability(values, Spec(lower=8, upper=20), "overall").value == pytest.approx(0.6667, abs=1e-4)
    assert capability(values, Spec(lower=8, upper=None), "overall").value == pytest.approx(1.3333, abs=1e-4)


def test_between_within_cpk_by_hand():
    # The means step by 2, so they vary by (2 ÷ 1.128)² = 3.144. The variance within a lot is 2, of which half
    # is in a mean of two wafers. So 2.144 lies between lots, and 4.144 in all.
    values = measured(lots_of(*[[9, 11], [11, 13]] * 4))
    found = capability(values, Spec(lower=0, upper=17), "short_term")
    assert found.value == pytest.approx(6 / (3 * 4.144**0.5), rel=1e-3)


def test_the_error_of_predictions_adds_to_their_spread_as_results_have_found_it():
    sums = lots_of(*[[9, 11], [11, 13]] * 4)  # their variance is 32 ÷ 15
    spec = Spec(lower=5, upper=None)
    unchecked = capability(Values(sums, 2 * sums.count, lots_of(*[[np.nan]] * 8)), spec, "overall")
    assert (unchecked.sd**2, unchecked.lower) == (pytest.approx(32 / 15 + 2), None)
    checked = capability(Values(sums, 2 * sums.count, lots_of(*[[-3], [3]] * 4)), spec, "overall")
    assert checked.sd**2 == pytest.approx(32 / 15 + 2 * 72 / 7)
    lucky = capability(Values(sums, 2 * sums.count, lots_of(*[[-0.5], [0.5]] * 4)), spec, "overall")
    assert lucky.sd == pytest.approx(unchecked.sd)


def test_there_is_no_index_without_a_spec_a_spread_or_eight_lots():
    def index(lots, lower):
        return capability(measured(lots_of(*lots)), Spec(lower=lower, upper=None), "short_term")

    assert index([[1], [2]] * 4, lower=0).value > 0
    assert index([[1], [2]] * 4, lower=None).value is None
    assert index([[0.1] * 3] * 8, lower=0).value is None
    assert index([[1, 2]] * 7, lower=0).value is None
    assert index([[1, 2]], lower=0) is None


def test_a_skewed_figure_has_an_index_of_one_where_its_true_tail_is_that_of_three_sigma():
    random = np.random.default_rng(0)
    ttv = random.gamma(4, size=20_000)  # 0.135% of it lies above 12.68, which is 4.3 sigma from its mean
    values = measured(lots_of(*ttv.reshape(-1, 20)))
    assert capability(values, Spec(lower=0, upper=12.68, floor=0), "overall").value == pytest.approx(
        1, abs=0.03
    )


@pytest.mark.parametrize("term", ["short_term", "overall"])
def test_the_range_holds_the_true_index_though_wafers_of_a_lot_go_together(term):
    random = np.random.default_rng(0)
    holds = []
    for _ in range(300):
        wafers = 0.96 * random.normal(size=(25, 1)) + 0.28 * random.normal(size=(25, 10))  # sigma is 1
        found = capability(measured(lots_of(*wafers)), Spec(lower=-4.5, upper=9), term)
        holds.append(found.lower <= 1.5 <= found.upper)
    assert 0.85 <= np.mean(holds) <= 0.97


@pytest.mark.parametrize("sites", [2, 1_000])
def test_the_index_is_that_of_the_worst_site_as_it_reads(sites):
    wafers = np.random.default_rng(0).normal(size=(25, 3, sites))
    wafers[7, :, 1] -= 9  # one thin lot
    by_hand = (wafers[..., 1].mean() + 5) / (3 * wafers[..., 1].std(ddof=1))
    found = capability(measured(lots_of(*wafers)), Spec(lower=-5, upper=None), "overall")
    assert (found.site, found.value) == (1, pytest.approx(by_hand))


def test_a_bad_site_that_is_seldom_measured_is_named_and_the_others_give_no_index():
    wafers = np.random.default_rng(0).normal(size=(40, 3, 3))
    wafers[7:, :, 2] = np.nan
    spec = Spec(lower=-10, upper=None)
    assert capability(measured(lots_of(*wafers)), spec, "overall").value > 1.33
    wafers[:, :, 2] -= 11
    found = capability(measured(lots_of(*wafers)), spec, "overall")
    assert (found.site, found.value) == (2, None)


@pytest.mark.parametrize("days", [3, 5, 7, 13])
def test_a_day_of_scrap_does_not_widen_its_own_limit(days):
    shares = np.where(np.arange(days) == days // 2, 0.5, 0.0)
    _, upper = share_limits(shares, np.full(days, 50.0))
    assert list(np.flatnonzero(shares > upper)) == [days // 2]


def test_one_reject_among_a_few_wafers_is_inside_a_p_charts_limit_and_a_bad_day_is_not():
    shares = np.random.default_rng(0).binomial(5, 0.01, 2_000) / 5
    shares[-1] = 0.6
    _, upper = share_limits(shares, np.full(len(shares), 5.0))
    assert np.mean(shares == 0.2) > 0.03
    assert np.mean(shares > upper) < 0.005 and shares[-1] > upper[-1]

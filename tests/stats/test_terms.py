import numpy as np

from hcm_monitor.stats.metrics import find_terms, values_of, weights_of

LOT = np.arange(60).repeat(4)


def test_an_input_and_its_product_with_another_are_found_with_their_weights_at_each_site():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(LOT), 20))
    errors = (
        np.outer(x[:, 3], [1, 2]) + np.outer(x[:, 3] * x[:, 7], [0.5, 0]) + 0.1 * rng.normal(size=(240, 2))
    )
    errors[::3, 1] = np.nan
    terms = find_terms(x, errors, LOT)
    assert terms == [(), (3,), (3, 7)]
    np.testing.assert_allclose(weights_of(values_of(terms, x), errors), [[0, 0], [1, 2], [0.5, 0]], atol=0.03)


def test_noise_that_whole_lots_share_is_seldom_blamed_on_an_input_that_they_share():
    found = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        found += len(find_terms(rng.normal(size=(60, 20))[LOT], rng.normal(size=(60, 3))[LOT], LOT)) > 1
    assert found <= 5

"""The torch pieces of HCM: what the method promises, and what a user's own network relies on."""

import doctest
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import hcm_monitor.nn
from hcm_monitor.nn import HCMHead, HCMLoss, HCMOutput, decompose, duplicate, mixup
from hcm_monitor.stats import hcm

NAN = math.nan
QUICK = settings(max_examples=150, derandomize=True, database=None, deadline=None)
LOSSES = {
    "squares": {},
    "power 0.5": {"power": 0.5},
    "power 1": {"power": 1.0},
    "power 3": {"power": 3.0},
    "huber": {"penalty": "huber"},
    "smooth_l1": {"penalty": "smooth_l1", "delta": 0.5},
    "gamma": {"weighted": False, "gamma": True},
}
every_loss = pytest.mark.parametrize(
    "criterion", [HCMLoss(**options, lambda_norm=0.5) for options in LOSSES.values()], ids=LOSSES
)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def output(magnitude, direction):
    return HCMOutput(double(magnitude), double(direction))


def vectors(dims, limit, width=64):
    return st.lists(st.floats(-limit, limit, width=width), min_size=dims, max_size=dims)


def any_length(limit, width=64):
    return st.integers(2, 12).flatmap(lambda dims: vectors(dims, limit, width))


@st.composite
def raw_and_target(draw):
    """Half of the targets are close to the output, where the bound says something."""
    dims = draw(st.integers(2, 8))
    raw = [draw(st.floats(-40, 40)), *draw(vectors(dims, draw(st.sampled_from([1, 1e6]))))]
    if draw(st.booleans()):
        return raw, draw(vectors(dims, 1e300))
    length = math.exp(np.clip(raw[0], -30, 30)) * draw(st.floats(0.8, 1.2))
    return raw, (length * decompose(double(raw[1:]) + double(draw(vectors(dims, 0.1))))[1]).tolist()


def check_decomposition(values, dtype):
    y, limits = torch.tensor(values, dtype=dtype), torch.finfo(dtype)
    length, direction = decompose(y)
    close = {"rtol": 8 * limits.eps, "atol": limits.tiny * limits.eps + limits.tiny * float(length)}
    assert_close(length * direction, y, **close)
    assert_close(float(length), math.hypot(*y.tolist()), **close)
    assert math.hypot(*direction.tolist()) == pytest.approx(float(any(values)), rel=8 * limits.eps)


@QUICK
@given(any_length(1e307))
@example([0.0, -0.0])
@example([5e-324, -5e-324])
@example([1e-200, 3e-200, 0.0])
@example([1e307, -1e307, 1e-300])
def test_any_double_target_is_its_length_times_a_unit_direction(values):
    check_decomposition(values, torch.float64)


@QUICK
@given(any_length(2.0**125, width=32))
@example([0.0, 0.0, 0.0])
@example([2.0**-149, 2.0**-149])
@example([2.0**125, -(2.0**125)])
def test_any_single_target_is_its_length_times_a_unit_direction(values):
    check_decomposition(values, torch.float32)


@QUICK
@given(raw_and_target())
@example(([0.0, 0.0, 0.0], [0.0, 0.0]))
@example(([0.0, 0.3, 0.4], [0.0, 0.0]))
@example(([2.0, 3.0, 4.0], [0.0, 0.0]))
@example(([-30.0, 0.3, 0.4], [5e-324, 0.0]))
@example(([30.0, 0.3, 0.4], [1e300, -1e300]))
def test_the_error_is_at_least_u_times_one_less_epsilon(case):
    out, y = HCMOutput.from_raw(double(case[0])), double(case[1])
    length, direction = decompose(y)
    error = math.hypot(*(out.prediction - y).tolist())
    miss = float(out.magnitude) * math.hypot(*(out.direction - direction).tolist())
    gap, u = abs(float(out.magnitude - length)), float(out.u)
    bound = u * (1 - gap / miss) if gap < miss else 0.0  # from ε = 1 on, it says nothing
    assert 0 <= u < math.inf
    assert error >= bound - 1e-12 * (u + float(out.magnitude))


def test_u_is_the_error_when_only_the_norm_of_the_direction_is_wrong():
    out = output(5.0, [0.3, 0.4])
    assert float(out.u) == pytest.approx(2.5) == math.dist(out.prediction.tolist(), [3, 4])


def test_the_scores_follow_their_formulas():
    out = output([2.0, 2.0, 2.0], [[0.3, 0.4, 0.0], [0.0, 0.0, -2.0], [0.0, 1.0, 0.0]])
    assert_close(out.prediction, double([[0.6, 0.8, 0], [0, 0, -4], [0, 2, 0]]))
    assert_close(out.u, double([1, 2, 0]))
    assert_close(out.sigma**2, double([1 * 2 * 1.5 / 2, 2 * 2 * 3 / 2, 0]))
    assert_close(out.class_u, double([0, 3, 1]))


def best_output(targets):
    """The optimum of the default loss for one input with these equally likely targets."""
    length, direction = decompose(targets)
    weight = length.square() / length.square().sum()
    raw = torch.cat([length.mean().log()[None], weight @ direction]).requires_grad_()
    HCMLoss()(HCMOutput.from_raw(raw.expand(len(targets), -1)), targets).backward()
    assert_close(raw.grad, torch.zeros_like(raw))
    return HCMOutput.from_raw(raw.detach())


@pytest.mark.parametrize(
    ("labels", "u", "class_u"),
    [
        ([[1, 0], [1, 0]], 0, 0),
        ([[1, 0], [0, 1]], 1 - math.sqrt(0.5), 1 - math.sqrt(0.5)),
        ([[0.5, 0.5], [0.5, 0.5]], 0, 1 - math.sqrt(0.5)),
    ],
    ids=["one class", "either class", "a blend"],
)
def test_class_u_sees_a_blend_of_classes_that_u_misses(labels, u, class_u):
    out = best_output(double(labels))
    assert float(out.u) == pytest.approx(u)
    assert float(out.class_u) == pytest.approx(class_u)


@pytest.mark.parametrize(
    ("noise", "ratio"),
    [
        (torch.distributions.Normal(0.0, 1.0), 1.13),
        (torch.distributions.Laplace(0.0, math.sqrt(0.5)), 1.00),
    ],
    ids=["Gaussian", "Laplace"],
)
def test_a_duplicated_residual_has_a_sigma_of_root_two_mean_absolute_errors(noise, ratio):
    residual = noise.icdf(torch.linspace(0.0001, 0.9999, 5000, dtype=torch.float64))
    sigma = float(best_output(duplicate(residual)).sigma)
    assert sigma == pytest.approx(math.sqrt(2) * float(residual.abs().mean()))
    assert sigma == pytest.approx(ratio, abs=0.005)


def test_a_duplicated_scalar_of_one_sign_has_no_sigma_however_noisy():
    assert float(best_output(duplicate(double([1, 5, 90]))).sigma) == pytest.approx(0, abs=1e-5)


@QUICK
@given(st.floats(-1e3, 1e3), any_length(1e6) | any_length(1))
@example(0.0, [0.0, 0.0])
@example(1e3, [1.0, 0.0])
def test_numpy_and_torch_give_the_same_scores(log_magnitude, direction):
    raw = double([[log_magnitude, *direction]])
    out, scores = HCMOutput.from_raw(raw), hcm.scores(raw.numpy())
    magnitude = float(out.magnitude)
    np.testing.assert_allclose(out.prediction.numpy(), scores.prediction, rtol=1e-12, atol=1e-300)
    np.testing.assert_allclose(out.u.numpy(), scores.u, rtol=1e-12, atol=1e-14 * magnitude)
    np.testing.assert_allclose(out.sigma.numpy(), scores.sigma, rtol=1e-12, atol=1e-7 * magnitude)


def by_adam(network, sample, steps=700):
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.03, total_steps=steps)
    for _ in range(steps):
        x, y = sample(512)
        optimiser.zero_grad()
        HCMLoss()(network(x), y).backward()
        optimiser.step()
        schedule.step()


def by_lbfgs(network, sample):
    x, y = sample(4000)
    search = {"line_search_fn": "strong_wolfe", "history_size": 30}
    optimiser = torch.optim.LBFGS(network.parameters(), max_iter=200, **search)

    def closure():
        optimiser.zero_grad()
        loss = HCMLoss()(network(x), y)
        loss.backward()
        return loss

    optimiser.step(closure)


def sigma_over_truth(dims, train):
    """The target turns and triples in length along x. Each dimension's noise is a tenth of that length."""
    base, turn = torch.linalg.qr(torch.randn(dims, 2).double())[0].T

    def sample(rows):
        x = torch.rand(rows, 1).double() * 2 - 1
        return x, (2 + x) * ((x / 2).cos() * base + (x / 2).sin() * turn + 0.1 * torch.randn(rows, dims))

    network = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), HCMHead(8, dims, scale=2.0)).double()
    train(network, sample)
    x = torch.linspace(-1, 1, 201).double()
    ratio = network(x[:, None]).sigma.detach() / (0.1 * (2 + x))
    print(f"D = {dims}, {train.__name__}: mean {ratio.mean():.2f}, {ratio.min():.2f} to {ratio.max():.2f}")
    return ratio


@pytest.mark.parametrize("dims", [2, 3, 9, 25])
@pytest.mark.parametrize("per", ["dimension", "vector"])
def test_at_the_optimum_of_the_loss_sigma_is_within_15_percent(dims, per):
    """A tenth of ‖y‖ may be the noise of each dimension, or of the whole vector."""
    y = torch.randn(dims).double()
    noise = 0.1 * float(y.norm()) / (1 if per == "dimension" else math.sqrt(dims))
    head = HCMHead(1, dims).double()
    by_lbfgs(head, lambda rows: (y.new_zeros(rows, 1), y + noise * torch.randn(rows, dims)))
    ratio = head(y.new_zeros(1)).sigma.item() / noise
    print(f"D = {dims}, optimum, noise per {per}: {ratio:.3f}")
    assert ratio == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("dims", [2, 3, 9, 25])
def test_a_trained_sigma_is_within_15_percent_on_average(dims):
    assert float(sigma_over_truth(dims, by_adam).mean()) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("dims", [9, 25])
def test_in_many_dimensions_a_closely_fitted_sigma_is_within_15_percent_at_every_input(dims):
    """It does not hold at D = 2 or 3, where ‖d̂‖ would have to be right to 0.0014 or 0.003 everywhere."""
    assert (sigma_over_truth(dims, by_lbfgs) - 1).abs().max() < 0.15


# R = 5 and d = (0.6, 0.8), against R̂ = 4.5 and d̂ = (0.3, 0.4).
# So R·‖d̂ − d‖ = 2.5, and |R̂ − R| = |‖d̂‖ − 1| = 0.5.
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 6.25 + 0.25),
        ({"power": 1}, 2.5 + 0.5),
        ({"power": 3}, 15.625 + 0.125),
        ({"power": 0.5}, math.sqrt(2.5) + math.sqrt(0.5)),
        ({"penalty": "huber"}, 2 + 0.125),
        ({"penalty": "huber", "delta": 2}, 3 + 0.125),
        ({"penalty": "smooth_l1"}, 2 + 0.125),
        ({"penalty": "smooth_l1", "delta": 2}, 1.5 + 0.0625),
        ({"lambda_norm": 4}, 6.25 + 0.25 + 4 * 0.25),
        ({"penalty": "huber", "lambda_norm": 4}, 2 + 0.125 + 4 * 0.125),
        ({"weighted": False}, 0.25 + 0.25),
        ({"gamma": True}, 6.25 + 5 / 4.5 + math.log(4.5)),
    ],
    ids=str,
)
def test_each_loss_has_the_value_of_its_formula(options, expected):
    assert float(HCMLoss(**options)(output(4.5, [0.3, 0.4]), double([3, 4]))) == pytest.approx(expected)


@pytest.mark.parametrize("lambda_norm", [0, 1, 9])
def test_lambda_norm_shrinks_u(lambda_norm):
    """For an even split of two classes, the best ‖d̂‖ is (√½ + λ)/(1 + λ)."""
    norm = (math.sqrt(0.5) + lambda_norm) / (1 + lambda_norm)
    raw = double([0, norm * math.sqrt(0.5), norm * math.sqrt(0.5)]).requires_grad_()
    HCMLoss(lambda_norm=lambda_norm)(HCMOutput.from_raw(raw.expand(2, 3)), torch.eye(2).double()).backward()
    assert_close(raw.grad, torch.zeros_like(raw))


@every_loss
@pytest.mark.parametrize("direction", [[0.0, 0.0], [1.0, 0.0]], ids=str)
def test_gradients_are_finite_at_zero_targets_and_perfect_fits(criterion, direction):
    target = torch.tensor([[0, 0], [1, 0], [1e-42, 0], [1, NAN], [NAN, NAN]])
    raw = torch.tensor([[0.0, *direction]] * len(target), requires_grad=True)
    loss = criterion(HCMOutput.from_raw(raw), target)
    loss.backward()
    assert loss.isfinite()
    assert raw.grad.isfinite().all()


@pytest.mark.parametrize("score", ["prediction", "u", "class_u", "sigma"])
def test_scores_have_finite_gradients_at_the_origin_and_on_the_sphere(score):
    raw = torch.tensor([[0.0, 0, 0], [0, 1, 0], [1e3, 0.3, 0.4], [-1e3, 0.3, 0.4]], requires_grad=True)
    getattr(HCMOutput.from_raw(raw), score).sum().backward()
    assert raw.grad.isfinite().all()


def test_a_diverged_network_has_no_sigma():
    assert HCMOutput.from_raw(torch.tensor([0, NAN, 0])).sigma.isnan()


def test_present_components_stand_in_for_missing_ones():
    """(3, ?, 3, ?) reads as length 6 and direction (½, ?, ½, ?)."""
    target = double([3, NAN, 3, NAN])
    assert float(HCMLoss()(output(6.0, [0.5, 9, 0.5, -9]), target)) == pytest.approx(0)
    assert float(HCMLoss()(output(4.0, [0.5, 9, 0.0, -9]), target)) == pytest.approx(3**2 + 2**2)


@every_loss
def test_a_target_with_nothing_present_counts_for_nothing(criterion):
    raw, target = torch.randn(3, 4, requires_grad=True), torch.randn(3, 3)
    target[2] = NAN
    loss = criterion(HCMOutput.from_raw(raw), target)
    loss.backward()
    assert_close(loss, criterion(HCMOutput.from_raw(raw[:2]), target[:2]))
    assert not raw.grad[2].any()
    assert criterion(HCMOutput.from_raw(raw[2:]), target[2:]) == 0


def test_integer_one_hot_labels_are_targets():
    out, label = HCMHead(4, 3)(torch.randn(5, 4)), nn.functional.one_hot(torch.arange(5) % 3)
    assert_close(HCMLoss()(out, label), HCMLoss()(out, label.float()))


@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 6, 7), (2, 3, 4, 5)], ids=str)
def test_leading_dimensions_act_as_one_flat_batch(leading):
    head, features, depth = HCMHead(8, 2), torch.randn(*leading, 8), torch.rand(leading)
    out, flat = head(features), head(features.reshape(-1, 8))
    assert_close(out.prediction, flat.prediction.reshape(*leading, 2))
    assert_close(out.u, flat.u.reshape(leading))
    assert_close(out.class_u, flat.class_u.reshape(leading))
    assert_close(out.sigma, flat.sigma.reshape(leading))
    assert HCMLoss().each(out, duplicate(depth)).shape == leading
    assert_close(HCMLoss()(out, duplicate(depth)), HCMLoss()(flat, duplicate(depth.reshape(-1))))


def test_the_head_starts_at_its_scale():
    assert_close(HCMHead(4, 2, scale=775.0)(torch.zeros(4)).magnitude, torch.tensor(775.0))


def test_members_learn_independently():
    head = HCMHead(4, 2, members=3)
    HCMLoss().each(head(torch.randn(3, 5, 4)), torch.randn(3, 5, 2))[1].sum().backward()
    assert head.linear.weight.grad.flatten(1).any(1).tolist() == [False, True, False]


def test_mixup_blends_images_and_labels_alike():
    images, label = torch.randn(50, 3, 4, 4), torch.eye(50)
    x, y = mixup(images, label)
    assert_close(x, torch.einsum("ij,jchw->ichw", y, images))
    assert_close(y.sum(1), torch.ones(50))
    assert (y >= 0).all()
    assert (y > 0).sum(1).max() == 2


def test_mixup_along_a_later_dimension_keeps_members_apart():
    rows = torch.randn(3, 20, 5)
    x, y = mixup(rows, torch.eye(20).expand(3, 20, 20), dim=1)
    assert_close(x, y @ rows)
    assert not torch.allclose(x, rows)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 4.0])
def test_mixup_weights_have_the_spread_of_a_beta(alpha):
    own = mixup(torch.zeros(1500, 1), torch.eye(1500), alpha)[1].diagonal()
    assert float(own.mean()) == pytest.approx(0.5, abs=0.04)
    assert float(own.var()) == pytest.approx(1 / (8 * alpha + 4), rel=0.12)


def test_mixup_with_alpha_zero_changes_nothing():
    x, y = torch.randn(5, 2), torch.randn(5, 3)
    assert_close(mixup(x, y, alpha=0), (x, y), rtol=0, atol=0)


def test_a_component_missing_from_either_example_is_missing_from_the_mix():
    y = torch.stack([torch.ones(40), torch.ones(40).index_fill(0, torch.tensor([0]), NAN)], 1)
    _, mixed = mixup(torch.zeros(40, 1), y)
    assert mixed.isnan().sum(0).tolist() == [0, 2]


@every_loss
def test_the_head_and_loss_never_read_a_value_back_from_the_device(criterion):
    """Meta tensors hold no values, so anything that would stall a GPU for one raises here."""
    x, y = torch.empty(5, 4, device="meta"), torch.empty(5, 3, device="meta")
    out = HCMHead(4, 3).to("meta")(x)
    (criterion(out, y) + out.sigma.sum() + out.class_u.sum()).backward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: HCMHead(4, 1), "duplicate"),
        (lambda: HCMHead(4, 2, scale=0), "scale must"),
        (lambda: HCMHead(4, 2, scale=1e15), "rescale the targets"),
        (lambda: HCMLoss("l2"), "power, huber or smooth_l1"),
        (lambda: HCMLoss(power=0), "above 0"),
        (lambda: HCMLoss("smooth_l1", delta=0), "above 0"),
        (lambda: HCMLoss(lambda_norm=-1), "0 or more"),
        (lambda: HCMLoss()(HCMHead(4, 2)(torch.zeros(2, 4)), torch.zeros(2)), r"shape \(2, 2\)"),
        (lambda: mixup(torch.zeros(5, 2), torch.arange(5)), "one-hot floats"),
        (lambda: mixup(torch.zeros(5, 2), torch.zeros(6, 2)), "share dimensions"),
        (lambda: mixup(torch.zeros(5, 2), torch.zeros(5, 2), dim=-2), "share dimensions"),
    ],
)
def test_a_mistake_gets_a_message_with_the_rule(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_the_examples_in_the_docstrings_run():
    results = doctest.testmod(hcm_monitor.nn)
    assert results.attempted >= 6
    assert not results.failed


def test_the_examples_in_the_manual_run():
    manual = (Path(__file__).parents[1] / "docs" / "nn.md").read_text(encoding="utf-8")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(block, names)
    assert names["class_u"][1] > 3 * names["class_u"][0]
    assert names["doubt"].shape == (4, 24, 32)

"""A head finds what drives the error, and invents nothing. All data is simulated."""

import numpy as np
import pytest
import torch

from hcm_monitor.model.network import soft_clip
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.stats.metrics import spearman
from hcm_monitor.training.folds import FoldData, Problem, Task
from hcm_monitor.training.heads import fit_head

LATER = 20_000


def later_u(law, wafers, tails=30, lot_share=0.0):
    """u, the error and the true noise on new wafers. The last input marks one tool."""
    rng = np.random.default_rng(0)
    lot = np.arange(wafers + LATER) // 25
    x = 0.6 * rng.normal(size=(lot[-1] + 1, 20))[lot] + 0.8 * rng.normal(size=(len(lot), 20))
    x[:, -1] = lot % 4 == 0
    noise = law(x)
    luck = np.sqrt(1 - lot_share) * rng.standard_t(tails, len(lot))
    luck += np.sqrt(lot_share) * rng.normal(size=lot[-1] + 1)[lot]
    y = (noise * luck)[:, None]
    x = soft_clip(x).astype(np.float32)
    past = np.arange(wafers)
    problem = Problem(x[past], lot[past], lot[past] % 5, TrainingSettings(), torch.device("cpu"))
    task = Task(y[past], centre=0 * y[past], data=[FoldData(5, past, y[past], is_final=True)])
    torch.manual_seed(0)
    head, _ = fit_head(problem, task, 0 * y[past])
    origin = 0 * y[wafers:]
    scores = head.finish(origin, head(head.features(x[wafers:], origin)))
    return scores.u, np.abs(y[wafers:, 0]), noise[wafers:]


@pytest.mark.parametrize(
    ("law", "tails"),
    [
        (lambda x: 1 + 0.5 * x[:, 3] ** 2, 30),
        (lambda x: 1 + 0.8 * np.abs(x[:, 3]), 3),
        (lambda x: 1 + (1 + 2 * x[:, -1]) * np.logaddexp(0, 4 * x[:, 3] - 3) / 2, 30),
        (lambda x: np.exp(0.8 * np.tanh(x[:, 3] * x[:, 4])), 30),
    ],
    ids=["two-sided", "heavy tails", "a threshold, worse on one tool", "interaction"],
)
def test_u_ranks_errors_nearly_as_the_true_law_does(law, tails):
    u, error, noise = later_u(law, 5000, tails)
    assert spearman(u, error) > 0.9 * spearman(noise, error)


@pytest.mark.parametrize(("wafers", "tails", "lot_share"), [(150, 30, 0), (1000, 30, 0.7), (3000, 3, 0)])
def test_constant_noise_gives_a_nearly_constant_u(wafers, tails, lot_share):
    u, error, _ = later_u(lambda x: np.ones(len(x)), wafers, tails, lot_share)
    assert u.std() < 0.1 * u.mean()
    assert u.mean() == pytest.approx(error.mean(), rel=0.2)


def test_u_does_not_vanish_where_the_head_corrects_the_origin():
    """Held-out lots can err one way with an input. Later lots need not, and u must leave room for that."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 5)).astype(np.float32)
    y = np.sign(x[:, :1]) + 0.1 * rng.normal(size=(4000, 4))
    lot = np.arange(4000) // 5
    problem = Problem(x, lot, lot % 5, TrainingSettings(), torch.device("cpu"))
    task = Task(y, centre=0 * y, data=[FoldData(5, np.arange(4000), y, is_final=True)])
    torch.manual_seed(0)
    _, scores = fit_head(problem, task, 0 * y)
    assert np.abs(y - scores.prediction).mean() < 0.95 * np.abs(y).mean()
    assert scores.u.min() > 0.4

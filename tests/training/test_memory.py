"""What a head remembers of the training wafers, and how large a network gets. All data is simulated."""

import numpy as np
import polars as pl
import pytest

import hcm_monitor
from hcm_monitor.model.network import NEIGHBOURS, Memory
from hcm_monitor.model.saved import load_model
from hcm_monitor.stats.metrics import spearman


@pytest.mark.parametrize("points", [20, 300, 2499])
def test_only_the_nearest_points_speak(points):
    rng = np.random.default_rng(points)
    stored = rng.normal(size=(points, 6))
    targets = rng.normal(size=(points, 3))
    wafer = rng.normal(size=(1, 6))
    nearest = np.linalg.norm(stored - wafer, axis=1).argsort()[:NEIGHBOURS]
    whole = Memory(np.ones(6), stored, targets, np.ones(points))
    few = Memory(np.ones(6), stored[nearest], targets[nearest], np.ones(len(nearest)))
    origin = np.zeros((1, 3))
    np.testing.assert_allclose(whole.side_inputs(wafer, origin), few.side_inputs(wafer, origin), atol=1e-9)


def line(x, y):
    table = pl.DataFrame(x, [f"x{i}" for i in range(x.shape[1])], orient="row")
    return table.with_columns(lot=pl.int_range(pl.len()) // 10, wafer=pl.int_range(pl.len()), y=y)


def trained(logs, folder, steps=300):
    profile = {
        "columns": {"lot": "lot", "wafer": "wafer"},
        "inputs": ["x*"],
        "measurements": {"y": {"columns": ["y"]}},
        "training": {"steps": steps},
    }
    hcm_monitor.train(logs, profile=profile, model=folder)
    return load_model(folder).model.network


def recipes(count, wafers):
    """Each recipe has settings of its own, and a noise that no smooth law gives."""
    rng = np.random.default_rng(0)
    recipe = rng.integers(count, size=wafers)
    x = rng.normal(size=(count, 5))[recipe] + 0.01 * rng.normal(size=(wafers, 5))
    noise = np.exp(rng.normal(size=count))[recipe]
    return line(x, x[:, 0] + 0.1 * noise * rng.normal(size=wafers)), noise


@pytest.mark.parametrize(("count", "wafers", "points"), [(30, 1200, 128), (300, 4000, 4000)])
def test_u_knows_the_noisy_recipes_from_clusters_or_if_those_are_too_few_from_each_wafer(
    count, wafers, points, tmp_path
):
    logs, noise = recipes(count, wafers + 1000)
    assert len(trained(logs.head(wafers), tmp_path).heads["y"].memory.points) == points
    u = hcm_monitor.load(tmp_path).predict(logs.tail(1000).drop("y"))["u_y"].to_numpy()
    assert spearman(u, noise[wafers:]) > 0.8


def test_a_smooth_law_with_even_noise_gets_a_narrow_network_and_no_memory(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 5))
    network = trained(line(x, x[:, 0] + np.tanh(x[:, 1]) + 0.3 * rng.normal(size=3000)), tmp_path, 1000)
    assert network.heads["y"].memory is None
    assert len(network.trunk.biases[0]) == 64


def test_ripples_get_the_full_width(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, size=(1500, 3))
    logs = line(x, np.sin(9 * x[:, 0]) + x[:, 1] + 0.05 * rng.normal(size=1500))
    assert len(trained(logs.head(1000), tmp_path, 1000).trunk.biases[0]) == 128
    later = hcm_monitor.load(tmp_path).predict(logs.tail(500).drop("y"))["pred_y"]
    assert (later - logs["y"].tail(500)).std() < 0.1

"""What training claims is what later lots get. All data is simulated."""

import re
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch

import hcm_monitor
from hcm_monitor.model.saved import load_model
from hcm_monitor.training.preparation import context_means
from hcm_monitor.training.teachers import GaussianProcess


def table(x, y, lot, **others):
    """`y` is (wafers,) or (wafers, sites)."""
    y = y.reshape(len(x), -1)
    names = [f"x{i}" for i in range(x.shape[1])] + [f"y{i}" for i in range(y.shape[1])]
    number = pl.int_range(pl.len())
    return pl.DataFrame(np.hstack([x, y]), names, orient="row").with_columns(
        *(pl.Series(name, values) for name, values in others.items()),
        lot=pl.Series(lot),
        wafer=number,
        time=pl.lit(datetime(2026, 1, 1)) + number * timedelta(hours=1),
    )


def train(logs, folder, steps=150, **columns):
    profile = {
        "columns": {"lot": "lot", "wafer": "wafer"} | columns,
        "inputs": ["x*"],
        "measurements": {"y": {"columns": ["y*"]}},
        "training": {"steps": steps},
    }
    return hcm_monitor.train(logs, profile=profile, model=folder / "model", overwrite=True)


def on_later(logs, folder):
    """The RMSE, and the share within the intervals."""
    run = hcm_monitor.score(
        logs.drop("^y.*$"), model=folder / "model", out=folder / "run", report=False, overwrite=True
    )
    wafers = run.wafers().sort(pl.col("wafer").cast(int))
    sites = logs.select("^y.*$")
    pred, upper = (
        wafers.select(kind + site for site in sites.columns).to_numpy() for kind in ("pred_", "upper_")
    )
    miss = np.abs(sites.to_numpy() - pred)
    return np.sqrt(np.mean(miss**2)), np.mean(miss <= upper - pred)


@pytest.mark.parametrize("columns", [{}, {"time": "time"}])
@pytest.mark.slow
def test_twenty_recipes_of_three_lots_claim_what_they_get(tmp_path, columns):
    claimed, got, covered = [], [], []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        lot = np.repeat(np.arange(460), 4)
        x = rng.normal(size=(len(lot), 3))
        logs = table(
            x, x[:, 0] + rng.normal(size=460)[lot] + 0.2 * rng.normal(size=len(lot)), lot, recipe=lot % 20
        )
        claimed.append(train(logs.head(240), tmp_path, context=["recipe"], **columns).quality["y"].error)
        error, cover = on_later(logs.tail(1600), tmp_path)
        got.append(error)
        covered.append(cover)
    assert 0.9 < np.mean(claimed) / np.mean(got) < 1.15
    assert 0.85 < np.mean(covered) < 0.95


@pytest.mark.parametrize(("spread", "kept"), [(0, 0), (10, 1)])
def test_offsets_shrink_by_as_much_as_the_noise_of_lots_explains(spread, kept):
    rng = np.random.default_rng(0)
    lot = np.repeat(np.arange(120), 25)
    y = spread * rng.normal(size=40)[lot % 40] + rng.normal(size=120)[lot]
    mean, offsets = context_means(y[:, None], [np.eye(40)[lot % 40]], lot)
    plain = np.bincount(lot % 40, y - mean) / 75
    assert offsets.std() / plain.std() == pytest.approx(kept, abs=0.3)


@pytest.fixture(scope="module")
def walk():
    """Each row is its own lot. The inputs wander too, and explain nothing."""
    steps = np.random.default_rng(0).normal(size=(600, 7)).cumsum(0)
    return table(steps[:, :6], steps[:, 6], np.arange(600))


def test_a_random_walk_is_not_predicted_from_other_random_walks(walk, tmp_path):
    result = train(walk, tmp_path, time="time")
    assert result.quality["y"].error > 0.6 * walk["y0"].std()
    assert not result.quality["y"].beats_baseline
    assert not result.notes


def test_without_a_time_alike_neighbours_are_named_and_shuffled_ones_are_not(walk, tmp_path):
    result = train(walk, tmp_path)
    assert "Neighbouring rows or lots are alike in y" in result.notes[0]
    assert "Neighbouring rows" in result.card.read_text()
    assert not train(walk.with_columns(pl.col("lot").shuffle(0)), tmp_path).notes


def test_a_class_in_streaks_is_named_too(walk, tmp_path):
    logs = walk.with_columns(
        y0=pl.when(pl.col("y0") > pl.col("y0").median()).then(pl.lit("a")).otherwise(pl.lit("b"))
    )
    profile = {
        "columns": {"wafer": "wafer"},
        "inputs": ["x*"],
        "measurements": {"y": {"columns": ["y0"], "kind": "class"}},
        "training": {"steps": 50},
    }
    assert "are alike in y" in hcm_monitor.train(logs, profile=profile, model=tmp_path).notes[0]


def steady(lots, seed=0):
    """Ten wafers a lot, which the first input explains but for noise of 0.3."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(10 * lots, 3))
    return x, x[:, 0] + 0.3 * rng.normal(size=len(x)), np.arange(len(x)) // 10


@pytest.mark.parametrize("lots_per_pad", [1, 4])
def test_a_context_that_never_returns_is_tested_as_new(tmp_path, lots_per_pad):
    x, y, lot = steady(260)
    pad = lot // lots_per_pad
    logs = table(x, y + np.random.default_rng(1).normal(size=260)[pad], lot, pad=pad)
    quality = train(logs.head(600), tmp_path, time="time", context=["pad"]).quality["y"]
    error, cover = on_later(logs.tail(2000), tmp_path)
    assert quality.error > 0.6 * error  # fifteen pads give only a rough figure
    assert cover > 0.7
    assert quality.spearman < 0.2


def test_a_product_that_was_never_measured_stays_unfamiliar_but_an_unmeasured_slot_does_not(tmp_path):
    x, y, lot = steady(32)
    slot = np.arange(320) % 10
    y[(lot >= 29) | (slot > 4)] = np.nan
    logs = table(x, y, lot, slot=slot, product=np.where((lot == 29) | (lot == 31), "new", "old"))
    result = train(logs.head(300), tmp_path, steps=50, context=["product", "slot"])
    assert result.notes == [
        "No lot of product new was measured, so such wafers are left out and stay unfamiliar."
    ]
    wafers = hcm_monitor.score(logs.tail(20), model=result.model, out=tmp_path / "run", report=False).wafers()
    assert wafers["note"].is_not_null().to_list() == [False] * 10 + [True] * 10


def test_a_constant_u_flags_nothing_and_its_pages_are_drawn(tmp_path):
    logs = table(*steady(300))
    result = train(logs.head(2600), tmp_path, steps=50)
    run = hcm_monitor.score(logs.tail(400).drop("y0"), model=result.model, out=tmp_path / "run", capacity=5)
    assert run.wafers()["u_y"].n_unique() == 1
    assert "uncertain:y" not in run.wafers()["reasons"].explode()
    assert not re.search(r"\bnan\b", run.report.read_text() + result.card.read_text(), re.IGNORECASE)


def test_a_site_of_one_lot_does_not_spoil_the_figures(tmp_path):
    x, y, lot = steady(30)
    sites = np.column_stack([y + 100, y + 120, np.where(lot == 7, y + 160, np.nan)])
    result = train(table(x, sites, lot), tmp_path, time="time")
    assert result.quality["y"].error < 0.4
    assert result.calibration.measurements["y"].quality.error < 0.4


def test_the_baseline_knows_a_chamber_that_is_only_an_input(tmp_path):
    rng = np.random.default_rng(0)
    chamber = rng.integers(3, size=900)
    x = np.column_stack([rng.normal(size=900), chamber])
    logs = table(x, np.array([74, 150, 82])[chamber] + rng.normal(size=900), np.arange(900) // 10)
    quality = train(logs.head(400), tmp_path).quality["y"]
    assert quality.baseline_error == pytest.approx(1, abs=0.1)
    assert not quality.beats_baseline
    later = hcm_monitor.calibrate(logs.tail(500), model=tmp_path / "model").calibration
    assert later.measurements["y"].quality.baseline_error == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("new_lots", [1, 4])
def test_a_product_that_came_last_spoils_neither_the_figures_nor_its_own_predictions(tmp_path, new_lots):
    rng = np.random.default_rng(0)
    lot = np.arange(600) // 10
    is_new = lot >= 40 - new_lots
    x = rng.normal(size=(600, 3))
    logs = table(x, x[:, 0] + 50 * is_new + 0.3 * rng.normal(size=600), lot, product=is_new.astype(int))
    quality = train(logs.head(400), tmp_path, steps=400, time="time", context=["product"]).quality["y"]
    error, cover = on_later(logs.tail(200), tmp_path)
    assert max(quality.error, error) < 0.5
    assert 0.7 < cover < 0.99


@pytest.mark.parametrize(
    "law",
    [lambda x: np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2], lambda x: 2.0 * (x[:, 0] > 0.3) - (x[:, 1] < -1)],
)
@pytest.mark.slow
def test_the_shipped_network_is_as_good_as_the_teachers_whose_error_is_quoted(tmp_path, law):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3600, 4))
    logs = table(x, law(x) + 0.5 * rng.normal(size=3600), np.arange(3600) // 5)
    quoted = train(logs.head(600), tmp_path, steps=800).quality["y"].error
    assert on_later(logs.tail(3000), tmp_path)[0] < 1.06 * quoted


def test_a_failed_last_factorisation_gives_way_to_those_of_the_folds(tmp_path, monkeypatch):
    solve = GaussianProcess._solve

    def failing(process, y, lot):
        return solve(process, y, lot) * (1e6 if len(y) == 300 else 1)

    monkeypatch.setattr(GaussianProcess, "_solve", failing)
    x, y, lot = steady(60)
    logs = table(x, y + np.sin(2 * x[:, 1]), lot)
    model = train(logs.head(300), tmp_path, steps=500).model
    assert any("kernel" in blend for blend in load_model(model).training.teachers.values())
    assert on_later(logs.tail(300), tmp_path)[0] < 0.6


def test_a_failed_factorisation_is_no_teacher(tmp_path, monkeypatch):
    factorise = torch.linalg.cholesky_ex

    def failing(matrix):
        factor, info = factorise(matrix)
        return factor.mul_(1e-3), info + 1

    monkeypatch.setattr(torch.linalg, "cholesky_ex", failing)
    x = np.random.default_rng(0).normal(size=(300, 2))
    result = train(table(x, np.sin(x[:, 0]) + x[:, 1], np.arange(300) // 5), tmp_path)
    assert "kernel" not in result.card.read_text()
    assert result.quality["y"].error < 0.3


@pytest.mark.slow
def test_a_target_without_noise_is_learned_from_repeated_rows(tmp_path):
    x = np.tile(np.random.default_rng(0).normal(size=(150, 2)), (4, 1))
    result = train(table(x, np.sin(x[:, 0]) + x[:, 1] ** 2, np.arange(600) // 5), tmp_path, steps=600)
    assert result.quality["y"].error < 0.05


@pytest.mark.parametrize(("inputs", "sites"), [(500, 1), (3, 200)])
def test_many_inputs_or_sites_on_few_wafers_are_learned_and_not_flattered(tmp_path, inputs, sites):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, inputs))
    modes = np.cos(np.outer(np.arange(2), np.linspace(0, np.pi, sites)))
    logs = table(x, x[:, 1:3] @ modes + 0.3 * rng.normal(size=(600, sites)), np.arange(600) // 5)
    quality = train(logs.head(200), tmp_path, steps=500).quality["y"]
    error, cover = on_later(logs.tail(400), tmp_path)
    assert error < min(0.4, 1.15 * quality.error)
    assert 0.84 < cover < 0.96
    assert quality.mean_u == pytest.approx(quality.mean_error, rel=0.2)


def test_many_useless_inputs_are_not_screened_into_a_claim(tmp_path):
    rng = np.random.default_rng(0)
    logs = table(rng.normal(size=(100, 1000)), rng.normal(size=100), np.arange(100) // 5)
    quality = train(logs, tmp_path).quality["y"]
    assert quality.error > 0.95 * quality.baseline_error

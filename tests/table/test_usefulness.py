"""The verdict on what a model is good for."""

import copy

import numpy as np
import polars as pl
import pytest
import yaml
from lines import run

import hcm_monitor

WIDE = {"lower": -6, "upper": 6}
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "context": ["product"]},
    "inputs": ["x", "z"],
    "measurements": {
        "y": {"columns": ["y_centre", "y_edge"], "spec": WIDE},
        "noisy": {"columns": ["noisy"]},
        "grade": {"columns": ["grade"], "kind": "class", "spec": {"reject": ["cracked"]}},
    },
    "training": {"steps": 100},
}


def line(lots, seed):
    """`y` has a deviation of 1, and is predicted within 0.1. `noisy` errs more as z grows. C is rare."""
    rng = np.random.default_rng(seed)
    wafers = 10 * lots
    x, z, *noise = rng.normal(size=(5, wafers))
    return pl.DataFrame(
        {
            "lot": [f"L{seed}-{number // 10}" for number in range(wafers)],
            "wafer": np.arange(wafers) % 10,
            "product": np.repeat(np.resize([*"ABABABABAC"], lots), 10),
            "x": x,
            "z": z,
            "y_centre": x + 0.1 * noise[0],
            "y_edge": x + 0.1 * noise[1],
            "noisy": 3 * x + np.exp(z / 2) * noise[2],
            "grade": np.where(x > 0.55, "low", "high"),
        }
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts") / "model"
    hcm_monitor.train(line(100, 0), profile=PROFILE, model=folder)
    return folder


def with_keys(name, keys):
    profile = copy.deepcopy(PROFILE)
    profile["measurements"][name] |= keys
    return profile


def verdict(model, name, keys, logs=None):
    result = hcm_monitor.calibrate(logs, model=model, profile=with_keys(name, keys))
    return result.calibration.measurements[name].quality.verdict


def by_product(**values):
    return {"by": "product", "values": values}


@pytest.mark.parametrize(
    ("name", "keys", "why"),
    [
        ("y", {}, "the process is capable"),
        ("y", {"spec": by_product(A=WIDE, B=WIDE, C={})}, "the process is capable"),
        ("grade", {}, "the process is capable"),
        ("y", {"spec": {"lower": -1.1, "upper": 1.1}}, "The process is not capable, with"),
        ("y", {"spec": {"lower": -3.6, "upper": 3.6}}, "not capable, with a Ppk of 1."),
        ("y", {"zones": {"edge": {"sites": "y_edge", "spec": {"upper": 2}}}}, "not capable"),
        ("y", {"spec": by_product(B={"upper": 2}) | {"default": WIDE}}, "On product B, the process is not"),
        ("y", {"spec": by_product(A=WIDE, B=WIDE, C=WIDE)}, "On product C, 100 measured wafers in 10 lots"),
        ("y", {"spec": by_product(A=WIDE, B=WIDE)}, "does not cover every product"),
        ("y", {"spec": None, "tolerance": 1}, "It has no spec"),
        ("y", {"tolerance": 0.05}, "is over the allowed error of 0.05"),
        ("grade", {"spec": {"reject": ["low"]}}, "The process is not capable"),
        ("grade", {"spec": None}, "It has no spec"),
    ],
)
def test_only_a_capable_process_is_good_enough_to_skip(model, name, keys, why):
    found = verdict(model, name, keys)
    assert why in found.why
    assert (found.use == "skip") == (why == "the process is capable")


def test_capability_is_judged_as_the_pages_do_and_for_each_context_value(model):
    assert verdict(model, "y", {"spec": {"upper": 5}}).use == "skip"
    assert "with a Ppk of 1." in verdict(model, "y", {"spec": {"upper": 5}, "minimum": -3.5}).why
    logs = line(100, 1).with_columns(pl.col("x", "y_centre", "y_edge") + 2.3 * (pl.col("product") == "C"))
    assert verdict(model, "y", {}, logs).why.startswith("On product C, the process is not capable")


def test_a_site_that_is_seldom_measured_is_too_little_evidence(model):
    logs = line(40, 1).with_columns(y_edge=pl.when(pl.col("wafer") == 0).then("y_edge"))
    assert verdict(model, "y", {}, logs).why.startswith("40 measured wafers in 40 lots cannot show")


def test_wafers_too_far_out_to_learn_from_still_count_as_out_of_spec(model):
    logs = line(40, 1).with_columns(pl.col("y_edge") + 100 * (pl.int_range(400) % 40 == 0))
    assert "with 10 of 400 measured wafers" in verdict(model, "y", {}, logs).why


def test_ranking_is_claimed_only_where_u_ranks_errors_and_in_the_same_words_everywhere(model, tmp_path):
    assert verdict(model, "y", {}).use == "skip"
    changed = tmp_path / "profile.yaml"  # `calibrate` prints the verdicts when a setting changes
    changed.write_text(yaml.safe_dump(with_keys("y", {"spec": None}), sort_keys=False))
    printed = " ".join(run("calibrate", "--model", model, "--profile", changed).stdout.split())
    card = (model / "card.html").read_text("utf-8")
    assert "<h1>Good for estimates only: y" in card
    for name, words in {"y": "good for estimates only", "noisy": "good for ranking only"}.items():
        assert f"{name}: {words}. " in printed
        assert f"{name}</td><td><b>{words.capitalize()}.</b>" in card
    for text in (printed, card):
        assert text.count("does not tell large errors of y") == 1
        assert "errors of y, noisy" not in text
        assert "keep a random sample" in text

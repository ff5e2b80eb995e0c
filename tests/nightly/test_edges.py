"""Values on a limit or near a physical floor, wafers with no limit, and a very large night."""

import copy
import shutil

import numpy as np
import polars as pl
import pytest
from lines import quick_profile
from nights import Fab, blind_spots

import hcm_monitor
from hcm_monitor.sample.line import simulate

SITES = ["t_c", "t_l", "t_r"]
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "context": ["product"]},
    "inputs": ["load"],
    "measurements": {
        "t": {
            "columns": SITES,
            "spec": {"lower": 720.3, "upper": 730.7},
            "zones": {
                "rim": {"sites": SITES[1:], "spec": {"lower": 720.1, "upper": 730.9}},
                "mid": {"sites": "t_c"},
            },
        },
        "ttv": {"range_of": "t", "spec": {"upper": 2.3}},
        "level": {"mean_of": "t", "spec": {"upper": 730.6}},
        "dish": {"difference_of": ["t.rim", "t.mid"], "spec": {"lower": 0}},
        "warp": {"columns": ["warp"], "spec": {"upper": 20.1}},
    },
    "training": {"steps": 100},
}


def line(lots, seed):
    """Its warp is often near zero, and never below."""
    rng = np.random.default_rng(seed)
    wafers = 5 * lots
    load = rng.normal(size=wafers)
    sites = 725 + load[:, None] + rng.normal(size=(wafers, 3)) * rng.lognormal(-2, 1, (wafers, 1))
    return pl.DataFrame(
        {
            "lot": [f"L{seed}-{number // 5}" for number in range(wafers)],
            "wafer": np.arange(wafers) % 5,
            "product": np.repeat(rng.choice(["A", "B"], lots), 5),
            "load": load,
            **dict(zip(SITES, sites.T, strict=True)),
            "warp": np.maximum(1 + 2 * load + rng.normal(size=wafers), 0),
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edges") / "model"
    hcm_monitor.train(line(80, 0), profile=PROFILE, model=folder)
    return folder


# The centre, left and right sites, the warp, and what is out of spec.
READINGS = [
    (724.3, 726.6, 725.0, 20.1, []),
    (724.3, 726.6001, 725.0, 20.1001, ["ttv", "warp"]),
    (724.1, 726.4, None, 1.0, []),
    (724.1, 726.4001, None, 1.0, ["ttv"]),
    (720.3, 720.1, 720.5, 1.0, []),
    (720.299, 720.1, 720.5, 1.0, ["t"]),
    (720.3, 720.099, 720.6, 1.0, ["t"]),
    (730.2, 730.9, 730.7, 1.0, []),
    (730.203, 730.9, 730.7, 1.0, ["level"]),
    (725.201, 725.1, 725.3, 1.0, ["dish"]),
    *((round(722 + step / 10, 1), round(724.3 + step / 10, 1), 724.3, 1.0, []) for step in range(23)),
    *((round(725 + step / 10, 1), 725.0, round(725 + step / 5, 1), 1.0, []) for step in range(10)),
]


@pytest.mark.parametrize("stored_as", [pl.Float64, pl.Float32])
def test_a_value_on_its_limit_is_in_spec_and_one_digit_beyond_is_not(trained, tmp_path, stored_as):
    readings = pl.DataFrame(
        [row[:4] for row in READINGS], dict.fromkeys([*SITES, "warp"], stored_as), orient="row"
    )
    night = readings.with_columns(
        warp=pl.when(warp=1).then(1 + pl.int_range(pl.len()) / 8).otherwise("warp").cast(stored_as),
        lot=pl.format("N{}", pl.int_range(pl.len())),
        wafer=1,
        product=pl.lit("A"),
        load=0.0,
    )
    night.write_parquet(tmp_path / "night.parquet")
    result = hcm_monitor.score(tmp_path / "night.parquet", model=trained, out=tmp_path / "run", report=False)
    wafers = result.wafers()
    assert wafers["out_as_measured"].to_list() == [row[4] for row in READINGS]
    whole = wafers.drop_nulls("measured_t_r")
    assert whole["risk"].to_list() == [float(bool(out)) for out in whole["out_as_measured"].to_list()]


def with_warp(**keys):
    profile = copy.deepcopy(PROFILE)
    profile["measurements"]["warp"] |= keys
    return profile


@pytest.fixture(scope="module")
def floored(trained, tmp_path_factory):
    folder = shutil.copytree(trained, tmp_path_factory.mktemp("floored") / "model")
    hcm_monitor.calibrate(model=folder, profile=with_warp(minimum=0, spec={"lower": 0, "upper": 20.1}))
    return folder


def test_no_prediction_or_interval_is_below_the_minimum_and_coverage_holds(trained, floored):
    truth = line(200, 1)
    logs = truth.drop(*SITES, "warp")
    assert hcm_monitor.load(trained).predict(logs)["lower_warp"].min() < -1
    wafers = hcm_monitor.load(floored).predict(logs)
    assert wafers.select("lower_ttv", "lower_warp", "pred_warp").min().row(0) == (0, 0, 0)
    assert 0.87 < truth["warp"].is_between(wafers["lower_warp"], wafers["upper_warp"]).mean() < 0.94
    assert wafers.filter(pred_warp=0)["risk_warp"].max() < 0.001


def test_late_results_do_not_pull_a_revised_prediction_below_the_minimum(trained, tmp_path):
    model = shutil.copytree(trained, tmp_path / "model")
    hcm_monitor.calibrate(model=model, profile=with_warp(minimum=0, spec={"upper": 3}))
    folders = {"model": model, "history": tmp_path / "history", "report": False}
    # The first wafer is near its limit. The others are predicted far higher, and then read nothing.
    logs = pl.DataFrame({"lot": "N", "wafer": range(25), "product": "A", "load": [0.6] + [2.0] * 24})
    hcm_monitor.score(logs, out=tmp_path / "first", **folders)
    results = logs[1:].select("lot", "wafer", warp=0.0)
    hcm_monitor.score([], metrology=results, out=tmp_path / "second", **folders)
    (story,) = hcm_monitor.lot("N/0", history=folders["history"]).lots
    first, revised = (each.values["warp"] for each in story.wafers[0].predictions)
    assert first.value > 1
    assert (revised.value, revised.lower) == (0, 0)
    assert pl.read_csv(tmp_path / "second/wafers.csv")["lower_warp"].min() == 0


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"minimum": 25}, "limit of 20.1, below the minimum of 25"),
        ({"minimum": 0, "spec": {"by": "product", "values": {"A": {"lower": -1}}}}, "limit of -1, below"),
        ({"minimum": 2}, "wafers have a warp below its minimum of 2, down to 0"),
    ],
)
def test_a_minimum_that_the_spec_or_the_wafers_contradict_is_refused(floored, keys, complaint):
    with pytest.raises(hcm_monitor.HcmError, match=complaint):
        hcm_monitor.calibrate(model=floored, profile=with_warp(**keys))


def for_a(limits, **more):
    return {"by": "product", "values": {"A": limits}} | more


T_SPEC = PROFILE["measurements"]["t"]["spec"]


@pytest.mark.parametrize(
    ("spec", "rim_spec", "is_blind"),
    [
        (for_a(T_SPEC), None, True),
        (None, for_a(T_SPEC), True),
        (for_a(T_SPEC), T_SPEC, True),  # at the centre
        (T_SPEC, for_a(T_SPEC), False),
        (for_a(T_SPEC, default={}), for_a(T_SPEC), False),
        (for_a(T_SPEC, values={"A": T_SPEC, "B": {}}), None, False),
    ],
)
def test_a_product_that_a_spec_leaves_out_is_a_blind_spot(trained, tmp_path, spec, rim_spec, is_blind):
    model = shutil.copytree(trained, tmp_path / "model")
    profile = copy.deepcopy(PROFILE)
    profile["measurements"]["t"]["spec"] = spec
    profile["measurements"]["t"]["zones"]["rim"]["spec"] = rim_spec
    hcm_monitor.calibrate(model=model, profile=profile)
    result = hcm_monitor.score(line(8, 3), model=model, out=tmp_path / "run", report=False)
    spots = [(spot.kind, spot.subjects, spot.column, spot.values) for spot in result.record.blind_spots]
    assert spots == [("missing_spec", ("t",), "product", ("B",))] * is_blind


def test_answering_a_new_product_does_not_stand_for_its_spec(own_model, tmp_path):
    profile = quick_profile()
    profile["measurements"]["bow"]["spec"] = {"by": "product", "values": {"P1": {"upper": 12}, "P2": {}}}
    hcm_monitor.calibrate(model=own_model, profile=profile)
    fab = Fab(tmp_path, own_model)
    for night, product in enumerate(["P7", "P7", "P1", "P7"]):
        logs = simulate(2, seed=1, first_lot=60 + 2 * night).logs
        fab.put(f"logs/{night}", logs.with_columns(product=pl.lit(product)))
        result = fab.score()
        for incident in result.record.incidents:
            if incident.state == "open":
                hcm_monitor.ack(incident.id, history=tmp_path / "history", as_="fine")
        text = blind_spots(result).get("missing_spec", "")
        assert text.startswith("No spec of bow covers product P7")
    assert {incident.state for incident in result.record.incidents} == {"fine"}
    assert result.record.needs_attention


@pytest.mark.slow
def test_the_summary_counts_every_measured_wafer_of_a_large_night(tmp_path):
    def wafers(count, first):
        rng = np.random.default_rng(first)
        x, noise = rng.normal(size=(2, count))
        number = first + np.arange(count)
        return pl.DataFrame({"lot": number // 25, "wafer": number, "x": x, "y": x + 0.1 * noise})

    profile = {"columns": {"lot": "lot", "wafer": "wafer"}, "inputs": "x", "training": {"steps": 50}}
    profile["measurements"] = {"y": {"columns": "y"}}
    hcm_monitor.train(wafers(500, 0), profile=profile, model=tmp_path / "model")
    night = wafers(101_000, 500)
    night = night.with_columns(pl.col("y") + 3 * (pl.col("wafer") % 2) * (pl.col("wafer") > 100_500))
    result = hcm_monitor.score(night, model=tmp_path / "model", out=tmp_path / "run", report=False)
    error = result.wafers()["error_y"]
    found = result.record.metrics["y"]
    assert found.wafers == 101_000
    assert (found.error, found.mean_error) == pytest.approx(((error**2).mean() ** 0.5, error.mean()))


def test_a_measurement_with_too_many_sites_for_excel_leaves_them_to_the_parquet_file(
    model, logs, tmp_path, monkeypatch
):
    monkeypatch.setattr("hcm_monitor.run_folder.tables._EXCEL_COLUMNS", 60)
    result = hcm_monitor.score(logs.head(25), model=model, out=tmp_path / "run", report=False)
    columns = pl.read_csv(result.out / "wafers.csv").columns
    assert len(columns) <= 60
    assert {"risk_thickness", "pred_bow"} <= set(columns) and "pred_thk_01" not in columns
    assert "pred_thk_01" in result.wafers().columns

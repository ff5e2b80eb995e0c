"""Zones, derived figures and rejected classes, from the profile to the verdict."""

import copy
import shutil

import numpy as np
import polars as pl
import pytest
from lines import changed
from page_text import text_of

import hcm_monitor

PLACES = {"c": [0, 0], "e": [100, 0], "n": [0, 100], "w": [-100, 0], "s": [0, -100]}
SITES = [f"t_{name}" for name in PLACES]
FIGURES = {
    "mean": {"mean_of": "t"},
    "edge_mean": {"mean_of": "t.edge"},
    "sigma": {"std_of": "t"},
    "ttv": {"range_of": "t", "spec": {"upper": 12}},
    "edge_range": {"range_of": "t.edge"},
    "tir": {"flatness_of": "t"},
    "roll_off": {"difference_of": ["t.edge", "t.centre"]},
}
EDGE_SPEC = {"by": "product", "values": {"A": {"lower": 85, "upper": 108}}}
ZONES = {"edge": {"radius": {"lower": 100}, "spec": EDGE_SPEC}, "centre": {"sites": ["t_c"]}}
PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer", "context": ["product"]},
    "inputs": ["x_*"],
    "measurements": {
        "t": {
            "columns": SITES,
            "unit": "µm",
            "sites": dict(zip(SITES, PLACES.values(), strict=True)),
            "spec": {"lower": 90, "upper": 112},
            "zones": ZONES,
        },
        **FIGURES,
        "grade": {"columns": ["grade"], "kind": "class", "spec": {"reject": ["Scrap"]}},
    },
    "training": {"steps": 300},
}


def line(lots, seed):
    rng = np.random.default_rng(seed)
    wafers = 10 * lots
    x = rng.normal(size=(wafers, 4))
    across = np.array([at[0] / 100 for at in PLACES.values()])
    sites = 100 + x[:, :1] + np.outer(x[:, 1], across) + np.outer(x[:, 2], [0, 1, 1, 1, 1]) / 2
    sites += 0.3 * rng.normal(size=sites.shape) + 0.2 * rng.normal(size=(wafers, 1))
    return pl.DataFrame(
        {
            "lot": [f"L{seed}-{number // 10}" for number in range(wafers)],
            "wafer": np.arange(wafers) % 10,
            "product": np.repeat(rng.choice(["A", "B"], lots), 10),
            **{f"x_{i}": values for i, values in enumerate(x.T)},
            **dict(zip(SITES, sites.T, strict=True)),
            "grade": np.where(x[:, 3] + 0.3 * rng.normal(size=wafers) > 1.2, "scrap", "good"),
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("geometry") / "model"
    hcm_monitor.train(line(200, 0), profile=PROFILE, model=folder)
    return folder


@pytest.fixture
def score(trained, tmp_path):
    options = {"model": trained, "out": tmp_path / "run", "overwrite": True}
    return lambda logs, report=False: hcm_monitor.score(logs, report=report, **options)


def one_wafer(*sites, product="A", grade="good", x_3=0.0):
    inputs = {"x_0": 0.0, "x_1": 0.0, "x_2": 0.0, "x_3": x_3}
    values = dict(zip(SITES, sites or [None] * 5, strict=True))
    wafer = changed(line(1, 9).head(1), 0, product=product, grade=grade, **inputs, **values)
    return wafer.cast(dict.fromkeys(SITES, pl.Float64))


def measured(result):
    return {name: result.wafers()[f"measured_{name}"].item() for name in FIGURES}


def test_each_figure_equals_a_hand_worked_example(score):
    # The plane is 101 + 0.02 x + 0 y, which leaves 4 at the centre, 0 east and west, and -2 north and south.
    assert measured(score(one_wafer(105, 103, 99, 99, 99))) == pytest.approx(
        {"mean": 101, "edge_mean": 100, "sigma": 8**0.5, "ttv": 6, "edge_range": 4, "tir": 6, "roll_off": -5}
    )


def test_a_tilt_is_flat(score):
    found = measured(score(one_wafer(100, 103, 101, 97, 99)))
    assert (found["tir"], found["ttv"]) == pytest.approx((0, 6))


def test_a_missing_site_leaves_only_the_figures_that_do_without_it(score):
    found = measured(score(one_wafer(None, 103, 99, 99, 99)))
    assert found == dict.fromkeys(FIGURES) | {"edge_mean": 100, "edge_range": 4}


def test_the_sites_that_were_measured_can_prove_a_range_out_of_spec(score):
    result = score(one_wafer(None, 107, 93, None, None), report=True)
    assert result.wafers().select("measured_ttv", "risk_ttv", "out_as_measured").row(0) == (None, 1, ["ttv"])
    assert "measured at least 14.00 µm, 2.00 µm above the upper limit" in text_of(result.report)


def partly_measured(logs):
    return logs.with_columns(pl.when(pl.col("wafer") < 2).then(pl.col(SITES)))


def test_figures_agree_with_the_tracked_sites(score):
    wafers = score(partly_measured(line(30, 1).with_columns(pl.col("t_e") + 1))).wafers()
    sites = wafers.select(f"pred_{site}" for site in SITES).to_numpy()
    assert wafers["shift_t"].mean() > 0.1
    assert wafers["pred_mean"].to_numpy() == pytest.approx(sites.mean(1), abs=1e-3)
    assert wafers["pred_roll_off"].to_numpy() == pytest.approx(sites[:, 1:].mean(1) - sites[:, 0], abs=1e-3)
    assert (wafers["pred_ttv"].to_numpy() >= np.ptp(sites, axis=1) - 1e-3).all()


def test_the_figures_intervals_cover_and_their_u_is_their_mean_error(score):
    nights = [line(60, seed) for seed in range(1, 7)]
    wafers = pl.concat(score(partly_measured(logs)).wafers() for logs in nights)
    truth = score(pl.concat(nights)).wafers()
    for name in FIGURES:
        value = truth[f"measured_{name}"]
        assert 0.87 < value.is_between(wafers[f"lower_{name}"], wafers[f"upper_{name}"]).mean() < 0.93, name
        error = (value - wafers[f"pred_{name}"]).abs().mean()
        assert wafers[f"u_{name}"].mean() == pytest.approx(error, rel=0.15), name


@pytest.mark.parametrize(
    ("product", "centre", "edge", "is_out"),
    [
        ("A", 104, 109, True),
        ("A", 109, 104, False),
        ("A", 94, 88, False),  # the zone's spec replaces the measurement's, also where it is wider
        ("A", 88, 94, True),
        ("B", 104, 109, False),  # the zone has none for this product
        ("B", 94, 88, True),
    ],
)
def test_a_zones_spec_holds_on_its_sites_and_for_its_products(score, product, centre, edge, is_out):
    wafer = score(one_wafer(centre, *[edge] * 4, product=product)).wafers().row(0, named=True)
    assert (wafer["risk_t"], "out_of_spec:t" in wafer["reasons"]) == (is_out, is_out)
    assert wafer["risk_mean"] is None


def test_the_report_names_the_zone_and_the_distance(score):
    page = text_of(score(one_wafer(104, 109, 104, 104, 104), report=True).report)
    assert "109.00 µm at t_e (edge), 1.00 µm above the upper limit. The spec is 85 to 108 µm." in page


def test_a_rejected_class_is_out_of_spec_whatever_its_case(score):
    found = score(one_wafer(grade="scrap"))
    assert found.lots().select("action", "out_as_measured").row(0) == ("hold", ["grade"])
    predicted = score(one_wafer(grade=None, x_3=2.2)).wafers().row(0, named=True)
    assert "out_of_spec:grade" in predicted["reasons"]
    assert predicted["out_as_measured"] == []
    assert 0.5 < predicted["risk_grade"] < 1
    assert score(one_wafer(x_3=2.2)).wafers()["risk_grade"].item() == 0


def test_the_risks_of_a_class_add_up_to_its_rejects(score):
    later = line(300, 2)
    expected = score(later.drop("grade")).wafers()["risk_grade"].sum()
    assert expected == pytest.approx((later["grade"] == "scrap").sum(), rel=0.15)


def with_setting(name, **settings):
    profile = copy.deepcopy(PROFILE)
    profile["measurements"][name] = profile["measurements"].get(name, {}) | settings
    return profile


def test_calibrate_takes_a_new_zone_but_not_one_that_changes_a_figure(trained, tmp_path):
    model = shutil.copytree(trained, tmp_path / "model")
    north = {"north": {"sites": ["t_n"], "spec": {"upper": 101}}}
    hcm_monitor.calibrate(model=model, profile=with_setting("t", zones=ZONES | north))
    result = hcm_monitor.score(one_wafer(100, 102, 102, 100, 100), model=model, out=tmp_path / "run")
    assert "at t_n (edge and north)" in text_of(result.report)
    with pytest.raises(hcm_monitor.HcmError, match=r"edge_mean would be made from other sites.*train again"):
        hcm_monitor.calibrate(
            model=model, profile=with_setting("t", zones=ZONES | {"edge": {"sites": "t_?"}})
        )


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("t", {"sites": {}}, "edge.radius needs each site's coordinates"),
        ("t", {"zones": {"edge": {"radius": {"lower": 120}}, "centre": {"sites": "t_c"}}}, "0 to 100 mm"),
        ("t", {"zones": {"edge": {"sites": "q*"}, "centre": {"sites": "t_c"}}}, "'q\\*' matches none"),
        ("t", {"zones": ZONES | {"north": {"sites": "t_n", "spec": {"upper": 80}}}}, "no value meets both"),
        ("t", {"zones": ZONES | {"all": {"radius": {}}}}, "radius needs lower"),
        ("other", {"mean_of": "t.rim"}, "no numeric measurement is 't.rim'"),
        ("other", {"std_of": "t.centre"}, "needs 2 sites"),
        ("other", {"difference_of": ["t"]}, "two different"),
        ("mean", {"spec": {"reject": ["a"]}}, "reject is for kind: class"),
        ("grade", {"spec": {"upper": 1}}, "list the bad classes"),
    ],
)
def test_a_fault_in_the_geometry_is_named(name, settings, message):
    with pytest.raises(hcm_monitor.HcmError, match=message):
        hcm_monitor.validate(line(3, 0), with_setting(name, **settings))


def test_one_outlying_site_among_four_hundred_is_noticed(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    sites = x[:, None] + 0.1 * rng.normal(size=(300, 1)) + 0.1 * rng.normal(size=(300, 400))
    logs = pl.DataFrame(sites).with_columns(x=x).with_row_index("wafer")
    profile = {"columns": {"wafer": "wafer"}, "inputs": ["x"], "measurements": {"y": {"columns": "column_*"}}}
    hcm_monitor.train(logs.head(280), profile=profile | {"training": {"steps": 200}}, model=tmp_path / "m")
    night = changed(logs.tail(20), 3, column_7=sites[283, 7] + 1.4)
    wafer = hcm_monitor.score(night, model=tmp_path / "m", out=tmp_path / "run").wafers().row(3, named=True)
    assert wafer["error_y"] < wafer["max_error_y"]
    assert "mispredicted:y" in wafer["reasons"]


def test_init_suggests_zones_that_work_once_uncommented(tmp_path):
    wide = line(6, 0).drop("grade")
    places = pl.DataFrame({"site": SITES, "X": [0, 100, 0, -100, 0], "Y": [0, 0, 100, 0, -100]})
    long = wide.unpivot(SITES, index=["lot", "wafer"], variable_name="site", value_name="thk").join(
        places, "site"
    )
    tables = {"logs": wide.drop(SITES), "metrology": long.drop("site")}
    text = hcm_monitor.init(target="thk", **tables).text
    assert "#   edge: {radius: {lower: 80}}" in text
    for start in ("zones", "  edge", "  centre", "thk_r"):
        text = text.replace(f"# {start}", start)
    (tmp_path / "p.yaml").write_text(text, encoding="utf-8")
    found = hcm_monitor.validate(profile=tmp_path / "p.yaml", **tables)
    assert found.measured["thk_roll_off"].wafers == found.measured["thk_range"].wafers == 60

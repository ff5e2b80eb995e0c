"""Full scans, as `predict` reads them. All are simulated, or worked out by hand."""

import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nights import Fab, blind_spots
from simulated_fab import batch_line, scans

import hcm_monitor
from hcm_monitor.profile.loading import load_profile
from hcm_monitor.table.views import is_out_as_measured
from hcm_monitor.wafers import account, read_logs

NOON = datetime(2026, 3, 2, 12)
LOGS = pl.DataFrame({"lot": "L1", "wafer": ["W1", "W2", "W3"], "pressure": [1.0, 2.0, 3.0]})


def profile(*names, columns=None, **of_map):
    return {
        "columns": {"lot": "lot", "wafer": "wafer", **(columns or {})},
        "inputs": ["pressure"],
        "maps": {"thk": scans.MAP | of_map},
        "measurements": scans.measurements(*names),
    }


def read(metrology, *names, **settings):
    """The first wafer's values, and the account."""
    wafers, _, found = read_logs(LOGS, load_profile(profile(*names, **settings)), metrology=metrology)
    assert found.rows_read == found.rows_used + sum(found.set_aside.values())
    return wafers.values.row(0, named=True), found


def scan(seed=0, wafer="W1", **options):
    return scans.scan("L1", wafer, np.random.default_rng(seed), **options)


def of(height, radius=20):
    """A scan on a grid of 1 mm that avoids the sites' boundaries, with the reading `height` of X and Y."""
    x, y = scans.grid(1, radius, offset=0.5)
    return pl.DataFrame({"lot": "L1", "wafer": "W1", "X": x, "Y": y}).with_columns(thickness_um=height)


X, Y = pl.col("X"), pl.col("Y")
SMALL = {
    "diameter": 40,
    "edge_exclusion": 0,
    "site": {"size": [10, 10]},
    "sector": {"angle": 90, "length": 5},
}


def test_a_wedge_has_a_range_and_is_flat_about_any_plane():
    # x runs from -19.5 to 19.5, and over 9 mm within a site.
    found, _ = read(of(700 + 0.01 * X), **SMALL)
    assert [found[name] for name in ("mean", "gbir", "sbir", "usable")] == pytest.approx(
        [700, 0.39, 0.09, 100]
    )
    assert [found[name] for name in ("gflr", "sfqr", "esfqr", "bow", "warp")] == pytest.approx(
        [0] * 5, abs=1e-8
    )
    assert found["thickness_x19.6_y0"] == pytest.approx(700.196)


def test_a_dome_has_the_figures_that_its_formula_gives():
    # The squared radius runs from 0.5 to 19.5² + 3.5² = 392.5 and on to 18.5² + 7.5² = 398.5. By symmetry the
    # plane is level at the mean. About a whole site's plane, each axis leaves 4.5² - 0.5² = 20.
    dome = of(700 - 0.001 * (X**2 + Y**2))
    found, _ = read(dome, **SMALL | {"site": {"size": [10, 10], "partial": False}})
    mean = dome.filter(X**2 + Y**2 <= 400)["thickness_um"].mean()
    assert [found[name] for name in ("gbir", "gflr", "warp")] == pytest.approx([0.398] * 3)
    assert found["bow"] == pytest.approx(699.9995 - mean)
    assert found["sfqr"] == pytest.approx(0.04)
    assert found["sbir"] == pytest.approx(0.001 * 2 * (9.5**2 - 0.5**2))
    assert found["usable"] == 0


def test_a_pit_is_the_worst_site_and_costs_one_site_of_twelve():
    is_pit = (X == 12.5) & (Y == 4.5)
    found, _ = read(of(700 - 0.2 * is_pit), **SMALL)
    assert (found["sbir"], found["gbir"], found["usable"]) == pytest.approx((0.2, 0.2, 100 * 11 / 12))
    assert (found["(worst x of sfqr)"], found["(worst y of sfqr)"]) == (15, 5)
    assert found["esfqr"] == pytest.approx(0, abs=1e-8)  # the ring starts at 15 mm


def test_two_opposite_pits_in_a_ring_tilt_no_plane_so_its_esfqr_is_their_depth():
    found, _ = read(
        of(700 - 0.2 * ((X.abs() == 17.5) & (0.5 * X.sign() == Y))),
        **SMALL | {"sector": {"angle": 360, "length": 5}},
    )
    assert found["esfqr"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("options", "site"),
    [
        ({"pitch": 2}, {}),
        ({"pitch": 3, "wander": 0.1}, {"size": (25, 25), "offset": (12.5, -4), "partial": False}),
        ({"pitch": 5, "offset": 1.3}, {}),
    ],
)
def test_each_figure_equals_an_independent_calculation(options, site):
    points = scan(dent=(40, -60, 0.1), **options)
    found, notes = read(points, site=site)
    expected = scans.figures(points, **site)
    assert (found["(worst x of sfqr)"], found["(worst y of sfqr)"]) == expected.pop("worst")
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-7)
    assert notes.notes == []


def test_the_shape_hardly_depends_on_the_gauges_grid():
    radius, angle = (
        each.ravel() for each in np.meshgrid(np.arange(1, 150, 2.0), np.radians(np.arange(0, 360, 2)))
    )
    grids = [scans.grid(1), scans.grid(4, offset=1.7), (radius * np.cos(angle), radius * np.sin(angle))]
    for x, y in grids:
        points = pl.DataFrame({"lot": "L1", "wafer": "W1", "X": x, "Y": y})
        found, _ = read(
            points.with_columns(thickness_um=775 - 0.3 * (X**2 + Y**2) / 150**2), "thickness", "sfqr"
        )
        assert found["sfqr"]
        shape = [found[f"thickness_x{x:g}_y0"] for x in (0, 48.8, 97.7, 145)]
        assert shape == pytest.approx([775, 774.968, 774.873, 774.720], abs=0.002)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(files=st.integers(1, 4), is_shuffled=st.booleans(), suffix=st.sampled_from(["csv", "parquet"]))
def test_the_order_of_the_points_and_their_files_change_nothing(tmp_path_factory, files, is_shuffled, suffix):
    points = pl.concat(scan(seed, f"W{seed}", pitch=5) for seed in (1, 2, 3))
    expected, _ = read(points)
    folder = tmp_path_factory.mktemp("scans")
    points = points.sample(fraction=1, shuffle=True, seed=0) if is_shuffled else points
    for number, some in enumerate(points.iter_slices(1 + points.height // (2 * files - 1))):
        getattr(some, f"write_{suffix}")(folder / f"{number}.{suffix}")
    found, notes = read(folder)
    assert (found, notes.notes) == (pytest.approx(expected), [])


def test_a_gauges_own_export_is_read_as_a_clean_table(tmp_path):
    """A file for each wafer, named after it, in µm, with a title, units, dropouts as text, and a footer."""
    points = scan(pitch=5)
    rows = [f"{1000 * x:g};{1000 * y:g};{z!r}".replace(".", ",") for x, y, z in points[:, 2:].rows()]
    lines = [
        "Flatness gauge 2",
        "",
        "X;Y;thickness_um",
        "µm;µm;µm",
        *rows,
        "1;1;NaN",
        "2;2;-999",
        "Mean;;775",
    ]
    (tmp_path / "lot=L1").mkdir()
    (tmp_path / "lot=L1/W1.csv").write_text("\r\n".join(lines) + "\r\n", "utf-8-sig")
    logs = tmp_path / "W1.csv"
    logs.write_text("lot,pressure\nL1,1\n")
    stated = profile(columns={"wafer": "(file)"}, unit="µm") | {"missing": {"*": [-999]}}
    wafers, *_ = read_logs(logs, load_profile(stated), metrology=tmp_path / "lot=L1")
    assert wafers.values.row(0, named=True) == pytest.approx(read(points)[0])


ALL = "mean, gbir, sfqr, esfqr, bow"


@pytest.mark.parametrize(
    ("kept", "missing", "why"),
    [
        (Y < 90, ALL, "covers under 90%"),
        (pl.int_range(pl.len()) < 5, ALL, "no readings"),
        ((X - 60) ** 2 + Y**2 > 35**2, ALL, "holes take over 2%"),
        (X**2 + Y**2 < 142**2, ALL, "stops short"),
        (X**2 + Y**2 > 16**2, "bow", "too few points"),
        ((X % 16 == 0) & (Y % 16 == 0), "sfqr, esfqr", "too few points"),
    ],
)
def test_a_figure_without_enough_of_its_area_is_missing_and_named(kept, missing, why):
    names = ALL.split(", ")
    found, notes = read(scan(pitch=2).filter(kept), *names)
    assert ", ".join(name for name in names if found[name] is None) == missing
    assert f"such as L1 W1, the last scan of thk gives no {missing}, since" in notes.notes[0]
    assert why in notes.notes[0]


def test_a_larger_wafer_is_not_cut_down_in_silence():
    found, notes = read(scan(), "gbir", diameter=200)
    assert (found["gbir"], "lie off a wafer of 200 mm" in notes.notes[0]) == (None, True)


def test_an_incomplete_scan_gives_a_range_that_is_out_of_spec_already():
    stated = profile("sfqr", "gbir")
    stated["measurements"]["sfqr"]["spec"] = {"upper": 0.2}
    stated["measurements"]["gbir"]["spec"] = {"upper": 5}
    wafers, *_ = read_logs(
        LOGS, load_profile(stated), metrology=scan(pitch=2, dent=(65, -44, 1)).filter(Y < 0)
    )
    assert (wafers.values["sfqr"][0] > 0.5, wafers.values["gbir"][0]) == (True, None)


def test_each_map_names_its_own_incomplete_scans():
    stated = profile("gbir")
    stated["maps"]["surface"] = scans.MAP | {"value": "median"}
    stated["measurements"]["warp"] = {"map": "surface", "figure": "warp"}
    both = scan(wafer="W2").with_columns(median="thickness_um")
    tables = [scan().filter(Y < 0), scan().rename({"thickness_um": "median"}), both]
    wafers, _, notes = read_logs(LOGS, load_profile(stated), metrology=tables)
    assert wafers.values.select(pl.col("gbir", "warp").is_null()).rows()[:2] == [
        (True, False),
        (False, False),
    ]
    assert ["L1 W1, the last scan of thk gives no gbir" in note for note in notes.notes] == [True]


def polar(radii, degrees):
    radius, angle = np.broadcast_arrays(radii, np.radians(degrees))
    return (radius * np.cos(angle)).ravel(), (radius * np.sin(angle)).ravel()


@pytest.mark.parametrize(
    "positions",
    [
        polar(np.arange(0, 150.0)[:, None], np.arange(0, 360)),  # ring by ring
        polar(np.arange(-149, 150.0), np.arange(0, 180)[:, None]),  # diameters
        polar(np.arange(0, 150.0), np.arange(0, 360, 5)[:, None]),  # spokes that are 13 mm apart at the rim
        polar(np.linspace(0, 149, 20_000), np.linspace(0, 360 * 75, 20_000)),  # a spiral
        polar(np.arange(0, 141.0, 10)[:, None], np.arange(0, 360)),  # the last ring is 8 mm from the edge
        np.hstack([polar(8.0 * n, np.arange(6 * n) * 60 / n) for n in range(1, 19)]),  # evenly spread
        np.hstack([scans.grid(4), scans.grid(4, offset=2)]),  # a second pass between the first one's points
    ],
)
def test_any_path_of_the_stage_is_one_scan(positions):
    x, y = positions
    points = pl.DataFrame({"X": x, "Y": y, "thickness_um": scans.surface(x, y, np.random.default_rng(0))})
    points = points.with_columns(lot=pl.lit("L1"), wafer=pl.lit("W1"))
    expected = [pytest.approx(scans.figures(points)[name]) for name in ("gbir", "mean")]
    for files in (points, [points.gather_every(2, start) for start in (0, 1)]):
        found, notes = read(files, "gbir", "mean")
        assert [found["gbir"], found["mean"], notes.notes] == [*expected, []]


def test_files_of_results_may_be_named_after_their_wafers(tmp_path):
    scan().drop("wafer").write_csv(tmp_path / "W1.csv")
    stated = load_profile(profile("gbir") | {"aliases": {"wafer": "(file)"}})
    wafers, *_ = read_logs(LOGS, stated, metrology=tmp_path)
    assert wafers.values["gbir"].to_list() == [pytest.approx(scans.figures(scan())["gbir"]), None, None]


def test_dropouts_count_against_the_stated_share():
    points = scan().with_columns(pl.when(pl.int_range(pl.len()) % 5 > 0).then("thickness_um"))
    assert read(points, "gbir")[0]["gbir"] is None
    assert read(points, "gbir", min_coverage=0.75)[0]["gbir"] == pytest.approx(scans.figures(points)["gbir"])


@pytest.mark.parametrize(
    ("is_blank", "passes"),
    [
        ((X - 65) ** 2 + (Y + 44) ** 2 < 10**2, False),
        (pl.int_range(pl.len()).shuffle(0) % 20 == 0, True),
        (pl.lit(True), False),
    ],
)
def test_only_a_scan_whose_dropouts_are_scattered_replaces_a_failing_one(is_blank, passes):
    stated = profile("sfqr", columns={"measured_at": "at"})
    stated["measurements"]["sfqr"]["spec"] = {"upper": 0.2}
    failing = scan(dent=(64, -44, 1)).with_columns(at=NOON)
    later = scan(1).with_columns(pl.when(~is_blank).then("thickness_um"), at=NOON + timedelta(hours=2))
    wafers, *_ = read_logs(LOGS, load_profile(stated), metrology=[failing, later], is_out=is_out_as_measured)
    assert (wafers.values["sfqr"][0] < 0.2) == passes


def at_random(seed):
    rng = np.random.default_rng(seed)
    return polar(150 * np.sqrt(rng.random(18_000)), 360 * rng.random(18_000))


def with_flat(_seed):
    x, y = scans.grid(1, 75)
    return x[y > -69], y[y > -69]


PATHS = {  # each gives the positions of a wafer's first, second or third scan
    "1 mm": lambda _: scans.grid(1),
    "2 mm": lambda _: scans.grid(2),
    "moved": lambda number: scans.grid(2, offset=float(number)),
    "random": at_random,
    "polar": lambda number: polar(np.arange(0, 150.0, 5)[:, None], np.arange(0, 360) + number / 2),
    "spokes": lambda _: polar(np.arange(0, 150.0), np.arange(0, 360, 5)[:, None]),
    "flat": with_flat,
}
LIMITS = {"sfqr": 0.2, "sbir": 0.2, "esfqr": 0.2, "gbir": 0.6, "warp": 0.6}


def scan_on(path, number, *dents, gap=None):
    """A wafer's scan of this number, with dents at (x, y, depth), and no rows in the disc (x, y, radius)."""
    x, y = PATHS[path](number)
    z = scans.surface(x, y, np.random.default_rng(number))
    for dent_x, dent_y, depth in dents:
        z -= depth * np.exp(-((x - dent_x) ** 2 + (y - dent_y) ** 2) / 2)
    at = NOON + timedelta(hours=2 * number)
    points = pl.DataFrame({"lot": "L1", "wafer": "W1", "X": x, "Y": y, "thickness_um": z, "at": at})
    return points.filter((X - gap[0]) ** 2 + (Y - gap[1]) ** 2 > gap[2] ** 2) if gap else points


def with_spec(figure, **of_map):
    stated = profile(figure, columns={"measured_at": "at"}, **of_map)
    stated["measurements"][figure]["spec"] = {"upper": LIMITS[figure]}
    return stated


def fails(metrology, figure="sfqr", **of_map):
    stated = load_profile(with_spec(figure, **of_map))
    wafers, *_ = read_logs(LOGS, stated, metrology=metrology, is_out=is_out_as_measured)
    return wafers.values[figure][0] > LIMITS[figure]


@pytest.mark.parametrize(
    ("figure", "path", "dent", "radius"),
    [
        ("sfqr", "1 mm", (64, -44, 0.25), 0.5),
        ("sfqr", "2 mm", (64, -44, 1), 1),  # one point
        ("sfqr", "2 mm", (64, -44, 1), 10),
        ("sbir", "2 mm", (-4, 142, -1), 1),
        ("esfqr", "2 mm", (104, -104, 1), 1),
        ("gbir", "2 mm", (148, 0, 1), 1),
        ("gbir", "2 mm", (10, 20, -1), 1),
        ("warp", "2 mm", (-100, 50, 1), 1),
        ("sfqr", "random", (64, -44, 5), 4),
        ("sfqr", "polar", (0, 140, 1), 4),
        ("sfqr", "spokes", (0, 140, 1), 2),
    ],
)
def test_a_rescan_without_the_rows_of_a_defect_does_not_replace_a_failing_scan(figure, path, dent, radius):
    rescan = scan_on(path, 1, dent, gap=(*dent[:2], radius))
    assert not fails(rescan, figure)
    assert fails([scan_on(path, 0, dent), rescan], figure)


@pytest.mark.parametrize("path", ["2 mm", "moved", "random", "polar", "spokes", "flat"])
def test_a_whole_rescan_replaces_a_failing_scan(path):
    of_map = {"diameter": 150} if path == "flat" else {}
    failing = scan_on(path, 0, (0, -60, 5))
    assert fails(failing, **of_map)
    assert not fails([failing, scan_on(path, 1)], **of_map)


def test_a_rescan_may_lack_a_point_elsewhere_but_not_a_second_defect_nor_most_points():
    second = (-50, 30, 0.5)
    failing = scan_on("1 mm", 0, (64, -44, 1), second)
    assert not fails([failing, scan_on("1 mm", 1, gap=(0, 90, 1))])
    assert fails([failing, scan_on("1 mm", 1, second, gap=(-50, 30, 3))])
    assert fails([failing, scan_on("1 mm", 1, second).filter(X % 4 == 0, Y % 4 == 0)])


def test_a_failing_scan_that_was_replaced_does_not_come_back():
    rescans = [scan_on("2 mm", 1), scan_on("2 mm", 2, gap=(64, -44, 10))]
    assert not fails([scan_on("2 mm", 0, (64, -44, 1)), *rescans])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans") / "model"
    past = batch_line.simulate(range(24), measured=0.2, pitch=5)
    stated = batch_line.profile("sfqr", steps=10)
    stated["measurements"]["sfqr"]["spec"] = {"upper": LIMITS["sfqr"]}
    hcm_monitor.train(past.logs, profile=stated, metrology=past.points, model=folder)
    return folder


def drop_footprints(run):
    """Make a run's stored scans as earlier releases wrote them."""
    record = json.loads((run / "run.json").read_text("utf-8"))
    for path in run.glob("facts_*.parquet"):
        pl.read_parquet(path.read_bytes()).drop("footprints", strict=False).write_parquet(path)
        record["sizes"][path.name] = path.stat().st_size
    (run / "run.json").write_text(json.dumps(record), "utf-8")


@pytest.mark.parametrize(("is_old", "radius", "hours"), [(False, 1, 2), (False, 1, 0), (True, 4, 2)])
def test_on_a_later_night_only_a_rescan_that_covers_the_defect_ends_the_hold(
    model, tmp_path, is_old, radius, hours
):
    fab = Fab(tmp_path, model)
    made = batch_line.simulate([70], measured=1, pitch=5)
    for name in ("wafers", "saw", "polisher"):
        fab.put(f"logs/{name}", getattr(made, name))

    def night(number, *dents, gap=None):
        at = made.points["measured_at"][0] + timedelta(hours=hours * number)
        points = scan_on("2 mm", number, *dents, gap=gap).drop("at")
        fab.put(
            "metrology/scan", points.with_columns(lot=pl.lit("L0070"), wafer=pl.lit("01"), measured_at=at)
        )
        result = fab.score()
        return result.record.open_lots["hold"], "conflicting_metrology" in blind_spots(result)

    dent = (100, -100, 1)  # 9 mm from the rim
    assert night(0, dent) == (1, False)
    if is_old:
        drop_footprints(*tmp_path.glob("history/runs/*"))
    assert night(1, dent, gap=(100, -100, radius)) == (1, True)
    assert night(2) == (0, False)


@pytest.mark.parametrize("apart_by", ["time", "file", "file and grid", "many files", "gauge"])
def test_a_second_scan_replaces_the_first_and_is_not_mixed_with_it(apart_by):
    first, second = scan(1, wander=0.05), scan(2, wander=0.05, level=770.0)
    both = {
        "time": pl.concat([second.with_columns(at=NOON + timedelta(minutes=2)), first.with_columns(at=NOON)]),
        "file": [first, second],
        "file and grid": [scan(1, pitch=3, offset=0.7), second],
        "many files": [*(scan(seed, level=770 + 0.004 * seed) for seed in range(3, 12)), second],
        "gauge": pl.concat([first.with_columns(by=pl.lit("G1")), second.with_columns(by=pl.lit("G2"))]),
    }
    found, _ = read(both[apart_by], "gbir", "mean", columns={"measured_at": "at", "gauge": "by"})
    assert (found["gbir"], found["mean"]) == pytest.approx(
        [scans.figures(second)[name] for name in ("gbir", "mean")]
    )


def test_points_that_each_have_a_time_are_one_scan():
    points = scan().with_columns(at=NOON + pl.duration(milliseconds=200 * pl.int_range(pl.len())))
    found, _ = read([points.head(2000), points.slice(2000)], "gbir", columns={"measured_at": "at"})
    assert found["gbir"] == pytest.approx(scans.figures(points)["gbir"])


def test_two_scans_that_nothing_tells_apart_give_no_figure_but_a_copy_does():
    first = scan(1)
    found, notes = read(pl.concat([first, scan(2, level=770.0)]), "gbir")
    assert found["gbir"] is None
    assert "goes over the wafer twice with other readings" in notes.notes[0]
    assert read(pl.concat([first, scan(2, level=770.0).head(600)]), "gbir")[0]["gbir"] is None
    assert read(pl.concat([first, scan(2, level=770.0)]).sort("Y", "X"), "gbir")[0]["gbir"] is None
    assert read(pl.concat([first, first]))[0] == pytest.approx(read(first)[0])


def test_too_many_points_are_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(account, "MAX_POINTS", 10_000)
    scan(pitch=2).write_parquet(tmp_path / "fine.parquet")
    with pytest.raises(hcm_monitor.HcmError, match=r"fine.parquet: Wafer L1 W1 has more than 10,000 points"):
        hcm_monitor.validate(LOGS, profile(), metrology=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"maps": {"thk": scans.MAP | {"value": "thickness"}}}, "No table has all.*thickness_um"),
        ({"maps": {"thk": scans.MAP | {"site": {"size": [0.026, 0.008]}}}}, "it is in mm"),
        ({"measurements": {"a": {"map": "other"}}}, "describe that under maps"),
        ({"measurements": {"a": {"map": "thk", "columns": ["b"]}}}, "remove those"),
        ({"measurements": {"a": {"map": "thk", "figure": "usable_area"}}}, "go together"),
        ({"measurements": {"a": {"map": "thk", "figure": "ttv"}}}, "gbir"),
    ],
)
def test_a_faulty_profile_says_what_to_mend(change, message):
    with pytest.raises(hcm_monitor.HcmError, match=message):
        hcm_monitor.validate(LOGS, profile() | change, metrology=scan())

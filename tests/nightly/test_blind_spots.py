"""Broken nights that raise no flag must not read as all clear, and healthy ones must stay quiet."""

import json
import re
from datetime import timedelta

import polars as pl
import polars.selectors as cs
import pytest
from lines import IDS, TARGETS, changed, quick_profile, run
from nights import blind_spots, result_of
from simulated_fab.fab import simulate_fab

import hcm_monitor
from hcm_monitor.sample.line import simulate

TIME = pl.col("processed_at")
ON_ONE_TOOL = pl.col("tool") == "DSP-2"


@pytest.fixture
def score(model, tmp_path):
    return lambda logs, **options: hcm_monitor.score(
        logs, **{"model": model, "out": tmp_path / "run", "report": False, "overwrite": True} | options
    )


def on_one_tool(logs, name, value):
    return logs.with_columns(pl.when(ON_ONE_TOOL).then(value).otherwise(name).alias(name))


BROKEN_LOGS = {
    "site renamed": (lambda t: t.rename({"thk_05": "thk_5"}), "absent_measurement", "thk_05: [thk_5]"),
    "site dropped": (lambda t: t.drop("thk_05"), "absent_measurement", "not thk_05"),
    "site blank": (
        lambda t: t.with_columns(thk_05=pl.lit(None, pl.Float64)),
        "absent_measurement",
        "thk_05 has none",
    ),
    "site added": (lambda t: t.with_columns(thk_14=775.0), "absent_measurement", "no thk_14"),
    "result renamed": (lambda t: t.rename({"warp": "sori"}), "absent_measurement", "warp: [sori]"),
    "no time column": (lambda t: t.drop("processed_at"), "absent_column", "processed_at"),
    "a time is blank": (lambda t: changed(t, 0, processed_at=None), "missing_time", "L00061 01"),
    "ten years on": (lambda t: t.with_columns(TIME.dt.offset_by("10y")), "implausible_time", "2036-03-04"),
    "ten years back": (lambda t: t.with_columns(TIME.dt.offset_by("-10y")), "implausible_time", "2016-03-04"),
    "constant wafer id": (lambda t: t.with_columns(wafer_id=pl.lit("01")), "repeated_ids", "192 rows"),
    "frozen": (lambda t: t.with_columns(dsp_exhaust=120.5), "frozen_sensor", "dsp_exhaust is frozen"),
    "all frozen": (lambda t: t.with_columns(cs.starts_with("dsp_", "inc").median()), "frozen_sensor", "more"),
    "frozen on a tool": (lambda t: on_one_tool(t, "dsp_exhaust", 120.5), "frozen_sensor", "on tool DSP-2"),
    "blank on a tool": (lambda t: on_one_tool(t, "dsp_exhaust", None), "blank_sensor", "on tool DSP-2"),
    "in mm": (lambda t: t.with_columns(pl.col("incoming_bow") / 1000), "frozen_sensor", "incoming_bow"),
    "in °F": (lambda t: t.with_columns(pl.col("dsp_slurry_temp") * 1.8 + 32), "implausible_sensor", "unit"),
    "text for a result": (
        lambda t: changed(t.with_columns(pl.col("bow").cast(pl.String)), 0, bow=">50"),
        "unreadable_metrology",
        "not a number: 1",
    ),
}


@pytest.mark.parametrize(("breaks", "kind", "words"), BROKEN_LOGS.values(), ids=BROKEN_LOGS)
def test_broken_logs_are_a_blind_spot(score, night, breaks, kind, words):
    found = blind_spots(score(breaks(night)))
    assert list(found) == [kind]
    assert words in found[kind]


def test_a_frozen_sensor_makes_only_its_own_wafers_unfamiliar(score, logs):
    in_one_lot = pl.when(pl.col("lot_id") == "L00063").then(120.5).otherwise("dsp_exhaust")
    wafers = score(logs.with_columns(dsp_exhaust=in_one_lot)).wafers()
    frozen = wafers.filter(pl.col("note").str.contains("dsp_exhaust is frozen"))
    assert (frozen.height, set(frozen["lot"])) == (25, {"L00063"})
    assert all("unfamiliar" in reasons for reasons in frozen["reasons"])


def test_a_set_point_that_holds_for_days_is_not_frozen(past, logs, tmp_path):
    recipe = (pl.col("lot_id").str.slice(1).cast(pl.Int64) // 12 % 3).cast(pl.Float64)
    profile = quick_profile(["bow"], steps=20)
    hcm_monitor.train(past.with_columns(dsp_recipe=recipe), profile=profile, model=tmp_path / "model")
    night = logs.with_columns(dsp_recipe=1.0)
    assert (
        blind_spots(hcm_monitor.score(night, model=tmp_path / "model", out=tmp_path / "run", report=False))
        == {}
    )


@pytest.mark.parametrize(
    ("breaks", "kind"),
    [
        (lambda t: t.with_columns(pl.col("lot_id") + ".1"), "unmatched_metrology"),
        (lambda t: t.with_columns(pl.col("wafer_id").cast(pl.Int64)), "unmatched_metrology"),
        (lambda t: t.with_columns(TIME - timedelta(hours=9)), "early_metrology"),
        (lambda t: changed(t, 0, wafer_id=None), "unreadable_metrology"),
        (lambda t: t.select(*IDS, height=1.0), "unused_file"),
    ],
)
def test_metrology_that_is_not_used_is_a_blind_spot(score, night, logs, breaks, kind):
    assert kind in blind_spots(score(logs, metrology=breaks(results_in(night))))


def test_sound_metrology_is_no_blind_spot_in_either_layout(long_model, score, night, logs):
    assert blind_spots(score(logs, metrology=results_in(night))) == {}
    assert blind_spots(score(logs, metrology=site_rows(night), model=long_model)) == {}


def results_in(logs):
    return logs.select(*IDS, "processed_at", *TARGETS).drop_nulls("bow")


def test_files_that_give_nothing_are_named_and_a_partition_is_read(score, logs, tmp_path):
    folder = tmp_path / "logs"
    (folder / "_day=1").mkdir(parents=True)
    logs.write_parquet(folder / "_day=1/a.parquet")
    for name in ("README.txt", "_SUCCESS", "profile.yaml", "b.jsonl", "c.csv"):
        (folder / name).write_text("" if name == "c.csv" else "{}")
    (folder / "DSP-5").symlink_to(tmp_path / "unmounted")
    result = score([folder, folder / "saw_*.csv"], history=tmp_path / "history")
    found = blind_spots(result)
    named = {
        "unread_file": "b.jsonl.",
        "dead_link": "DSP-5.",
        "empty_pattern": "saw_*.csv.",
        "incomplete_file": "c.csv.",
    }
    assert result.record.counts.wafers == 200
    assert {kind: text.rpartition("/")[2] for kind, text in found.items()} == named
    assert "README" not in str(found)
    assert set(blind_spots(score(folder, history=tmp_path / "history"))) == {"dead_link", "incomplete_file"}


def test_an_old_fault_in_a_growing_file_is_named_once(fab, night, logs):
    results = night.select(*IDS, "bow").drop_nulls()
    results = changed(changed(results, 0, wafer_id=None), 1, wafer_id="99")
    fab.put("logs/a", logs)
    fab.put("metrology/a", results.head(10))
    assert set(blind_spots(fab.score())) == {"unreadable_metrology", "unmatched_metrology"}
    for rows in (20, 30):
        fab.put("metrology/a", results.head(rows))
        assert blind_spots(fab.score()) == {}


def test_a_late_result_for_a_training_wafer_is_named_but_not_one_that_training_had(score, past, logs):
    assert blind_spots(score(logs, metrology=past.select(*IDS, *TARGETS))) == {}
    for _, wafers in past.group_by(pl.col("warp").is_null()):  # measured again, or for the first time
        late = result_of(wafers, 0, warp=45.0)
        assert list(blind_spots(score(logs, metrology=late))) == ["unmatched_metrology"]


def test_results_with_and_without_a_time_zone_are_named(score, logs):
    zoned = result_of(logs, 0, warp=45.0, processed_at=pl.lit("2026-03-09T10:00:00+09:00"))
    local = result_of(logs, 0, warp=15.0, processed_at=pl.lit("2026-03-09T09:30:00"))
    assert "files.time_zone" in blind_spots(score(logs, metrology=[zoned, local]))["missing_time"]
    assert blind_spots(score(logs, metrology=[zoned, local.with_columns(wafer_id=pl.lit("02"))])) == {}


def test_logs_with_a_time_zone_and_results_without_are_named_where_rework_is_concerned(score, logs):
    zoned = logs.with_columns(TIME.dt.replace_time_zone("America/Chicago"))
    rework = zoned.head(1).with_columns(TIME + timedelta(days=1), dsp_exhaust=121.0)
    result = result_of(logs, 0, warp=45.0, processed_at=logs["processed_at"][0] + timedelta(hours=26))
    assert blind_spots(score(zoned, metrology=result)) == {}
    assert "files.time_zone" in blind_spots(score([zoned, rework], metrology=result))["missing_time"]


def test_training_wafers_are_named(score, past):
    assert "trained on 50 of these" in blind_spots(score(past.head(50)))["training_wafers"]


@pytest.mark.parametrize(("product", "is_blind"), [("P-1", True), ("P9", False)])
def test_a_spec_for_a_misspelt_product_is_named_but_not_one_still_to_come(
    own_model, score, logs, product, is_blind
):
    profile = quick_profile()
    profile["measurements"]["bow"]["spec"]["values"] = {product: {"upper": 12}}
    hcm_monitor.calibrate(model=own_model, profile=profile)
    assert ("unused_spec" in blind_spots(score(logs, model=own_model))) == is_blind


def test_a_tool_and_a_gauge_that_go_quiet_are_named_and_health_is_not_healthy(fab):
    days = []
    for day in range(8):
        logs = simulate(12, seed=5, first_lot=60 + 20 * day, measured=0.3).logs
        fab.put(f"logs/{day}", logs if day < 2 else logs.filter(~ON_ONE_TOOL).drop(TARGETS))
        days.append(fab.score())
    assert [blind_spots(day) for day in days[:3]] == [{}] * 3
    assert "tool DSP-2" in blind_spots(days[4])["quiet_context"]
    assert "thickness, bow, warp" in blind_spots(days[-1])["quiet_metrology"]
    assert (days[2].record.health.verdict, days[-1].record.health.verdict) == (
        "healthy",
        "too few measurements",
    )


def test_a_blind_spot_reads_the_same_everywhere_and_fails_strict(model, score, logs, tmp_path):
    quiet = logs.join(
        score(logs).wafers().filter(status="unflagged"), left_on=IDS, right_on=["lot", "wafer"], how="semi"
    )
    (tmp_path / "logs").mkdir()
    quiet.write_parquet(tmp_path / "logs/a.parquet")
    words = ["score", tmp_path / "logs", "--model", model, "--out", tmp_path / "run", "--overwrite"]
    assert run(*words, "--strict").exit_code == 0
    (tmp_path / "logs/<b>.zip").write_text("")
    lenient = run(*words)
    (spot,) = json.loads((tmp_path / "run/summary.json").read_bytes())["blind_spots"]
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert (lenient.exit_code, run(*words, "--strict").exit_code) == (0, 5)
    verdict, _, told, *_ = lenient.stdout.splitlines()
    assert re.fullmatch(r"Nothing flagged in \d+ lots?, but there is 1 blind spot\.", verdict)
    assert told == f"Blind spot: {spot['text']}"
    assert f"<h1>{verdict[:-1]}</h1>" in page
    assert (lenient.stdout.count("<b>.zip"), page.count("&lt;b&gt;.zip")) == (1, 1)
    changed(quiet, 0, tool="DSP-9").write_parquet(tmp_path / "logs/a.parquet")
    assert run(*words, "--strict", "--fail-on-flag").exit_code == 3


def test_a_healthy_three_step_fab_runs_from_its_raw_tables_with_no_blind_spot(tmp_path):
    simulated = simulate_fab(16, seed=3, lots_per_day=8)
    for day in range(8):
        simulated.write_day(day, tmp_path)
    sources = {"logs": tmp_path / "logs", "metrology": tmp_path / "metrology"}
    profile = hcm_monitor.init(target=["thk_*", "bow"], **sources).profile.model_dump()
    profile["training"]["steps"] = 100
    hcm_monitor.train(profile=profile, model=tmp_path / "model", **sources)
    nights = []
    for day in range(8, 16):
        simulated.write_day(day, tmp_path)
        folders = {"model": tmp_path / "model", "history": tmp_path / "history", "out": tmp_path / str(day)}
        nights.append(hcm_monitor.score(**sources, **folders, report=False))
    assert [list(blind_spots(night)) for night in nights] == [["training_wafers"]] + [[]] * 7
    assert sum(night.record.counts.unscored for night in nights) == 0
    assert sum(night.record.counts.wafers for night in nights) >= simulated.polish["wafer_id"].n_unique()
    assert (
        nights[-1].record.counts.waiting
        == simulated.saw.join(simulated.polish, "wafer_id", how="anti").height
    )


def test_metrology_that_never_comes_is_named(fab, logs):
    found = []
    for number, days in enumerate([0, 6, 12]):
        fab.put(
            f"logs/{number}", logs.with_columns(TIME + timedelta(days=days), pl.col("lot_id") + str(days))
        )
        found.append(list(blind_spots(fab.score())))
    assert found == [[], [], ["quiet_metrology"]]


def test_a_scrapped_wafer_is_named_once_and_a_missing_lot_every_night(fab, logs):
    upstream = ["incoming_thickness", "incoming_bow"]
    fab.put("logs/saw", logs.select(*IDS, *upstream))
    fab.put("logs/0", logs.drop(upstream)[26:])
    texts = []
    for days in (0, 5, 10, 11):
        others = logs.with_columns(TIME + timedelta(days=days), pl.col("lot_id") + str(days))
        fab.put(f"logs/saw_{days}", others.select(*IDS, *upstream))
        fab.put(f"logs/polish_{days}", others.drop(upstream))
        texts.append(blind_spots(fab.score()).get("overdue_wafers"))
    assert texts[:2] == [None, None]
    assert "26 waiting wafers" in texts[2] and "25 waiting wafers" in texts[3]


def test_a_night_that_only_clears_an_old_flag_is_no_all_clear(fab, logs):
    fab.put("logs/0", logs)
    fab.put("metrology/0", result_of(logs, 0, bow=99.0))
    fab.put("metrology/1", result_of(logs, 0, bow=fab.score().wafers()["pred_bow"][0]))
    result = fab.score()
    assert (result.record.counts.updated, list(blind_spots(result))) == (1, ["no_new_wafers"])


def test_a_blind_spot_of_a_run_that_writes_no_folder_is_told_by_the_next(fab, logs):
    fab.put("logs/0", logs.head(100))
    fab.score("today")
    fab.put("metrology/0", result_of(logs, 0, lot_id=pl.lit("unknown"), bow=99.0))
    assert fab.score("today", overwrite=True).out is None
    fab.put("logs/1", logs[100:150])
    assert list(blind_spots(fab.score())) == ["unmatched_metrology"]
    fab.put("logs/2", logs[150:])
    assert blind_spots(fab.score()) == {}


@pytest.mark.parametrize(
    "breaks",
    [
        lambda rows: rows.rename({"thk": "reading"}),
        lambda rows: rows.with_columns(site="point " + pl.col("site")),
        lambda rows: rows.with_columns(thk=pl.lit("N/A")),
    ],
)
def test_site_rows_that_give_no_result_are_a_blind_spot(long_model, score, night, logs, breaks):
    assert "unused_file" in blind_spots(score(logs, metrology=breaks(site_rows(night)), model=long_model))


def site_rows(logs):
    rows = logs.unpivot(cs.starts_with("thk_"), index=IDS, variable_name="site", value_name="thk")
    return rows.drop_nulls().with_columns(pl.col("site").str.strip_prefix("thk_"))


@pytest.fixture(scope="module")
def long_model(past, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "model"
    profile = quick_profile(steps=20) | {"long": {"sites": {"name": "site", "values": ["thk"]}}}
    profile["measurements"] = {"thickness": {"columns": ["thk_*"]}}
    hcm_monitor.train(past.drop(TARGETS), metrology=site_rows(past), profile=profile, model=folder)
    return folder

"""From the raw tables of several steps to a profile that works. All the data are simulated."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import yaml
from lines import run
from logs_fixtures import line
from simulated_fab.fab import simulate_fab

from hcm_monitor import init, train, validate
from hcm_monitor.errors import HcmError
from hcm_monitor.profile_draft import samples as sampling

LOTS = 30
SLOTS = 6
WAFERS = LOTS * SLOTS
LOT = np.repeat(np.arange(LOTS), SLOTS)
ROW = pl.int_range(pl.len())


def step(day, tools, **readings):
    """Every step calls its time and its tool the same."""
    start = datetime(2026, 5, 1) + timedelta(days=day)
    ids = {
        "Batch": [f"B{lot:03}" for lot in LOT],
        "SubstrateID": [f"7K{number:04X}Q" for number in range(WAFERS)],
        "Timestamp": [start + timedelta(hours=2 * number) for number in range(WAFERS)],
        "Machine": [tools[lot % len(tools)] for lot in LOT],
    }
    return pl.DataFrame(ids | {name: values.round(3) for name, values in readings.items()})


@pytest.fixture
def tables():
    """The last step, etch, is neither the widest nor the last by name."""
    force, feed, depth, bath, acid, noise = np.random.default_rng(0).normal(size=(6, WAFERS))
    gauge = step(5, ["M1", "M2"], Flatness=3 + 0.5 * force + 0.3 * bath + 0.05 * noise)
    return {
        "slice": step(0, ["S1"], WireForce=force, Feed=feed),
        "grind": step(1, ["G1", "G2"], Depth=depth, GrindThickness=800 + acid),
        "etch": step(3, ["E1", "E2", "E3"], BathTemp=bath),
        "gauge": gauge.drop("Batch").rename({"Machine": "Instrument"}).gather_every(2),
    }


def draft(tables):
    logs = [table for name, table in tables.items() if name != "gauge"]
    return init(logs, "Flatness", metrology=tables["gauge"])


def with_own_times(tables):
    return {name: table.rename({"Timestamp": f"{name}_time"}) for name, table in tables.items()}


def with_lots(tables):
    return tables | {"gauge": tables["gauge"].with_columns(tables["etch"]["Batch"].gather_every(2))}


def with_slots(tables):
    slot = pl.col("SubstrateID").str.slice(2, 4).str.to_integer(base=16) % SLOTS + 1
    return {name: table.with_columns(Slot=slot).drop("SubstrateID") for name, table in tables.items()}


def train_quickly(logs, metrology, path):
    profile = yaml.safe_load(path.read_text(encoding="utf-8")) | {"training": {"steps": 10, "width": 8}}
    train(logs, profile=profile, metrology=metrology, model=path.parent / "model")
    assert (path.parent / "model/model.json").exists()


def test_the_simulated_fabs_exports_get_a_profile_that_trains(tmp_path):
    fab = simulate_fab(14, lots_per_day=4)
    for day in range(fab.days):
        fab.write_day(day, tmp_path)
    logs, metrology, path = tmp_path / "logs", tmp_path / "metrology", tmp_path / "profile.yaml"
    assert run("init", logs, "--metrology", metrology, "--target", "thk_*", "--out", path).exit_code == 0
    drafted = yaml.safe_load(path.read_text(encoding="utf-8"))["columns"]
    ready = yaml.safe_load(fab.profile.read_text(encoding="utf-8"))["columns"]
    assert set(drafted.pop("context")) == set(ready.pop("context"))
    assert drafted == ready
    assert "name: logs\n" in path.read_text(encoding="utf-8")  # not the first step's folder
    for key in ("join", "time", "measured_at", "gauge"):
        assert f"  {key}: {ready[key]}  # " in path.read_text(encoding="utf-8")

    found = validate(logs, path, metrology=metrology)
    assert found.wafers == fab.polish["wafer_id"].n_unique()
    assert found.measured["thk"].wafers > 100 and found.account.metrology_unmatched == 0
    assert {"saw_feed_rate", "lap_load", "dsp_pressure"} <= set(found.inputs)
    train_quickly(logs, metrology, path)


def test_csv_steps_with_one_time_name_and_no_lot_at_the_gauge_get_a_profile_that_trains(tables, tmp_path):
    tables["etch"] = tables["etch"].head(WAFERS - SLOTS)
    tables["gauge"] = tables["gauge"].head(tables["etch"].height // 2)
    for name, table in tables.items():
        table.write_csv(tmp_path / f"{name}.csv", separator=";", datetime_format="%d.%m.%Y %H:%M")
    gauge = tmp_path / "gauge.csv"
    result = init(tmp_path, "Flatness", metrology=gauge, out=tmp_path / "profile.yaml")
    assert result.columns == {
        "lot": "Batch",
        "wafer": "SubstrateID",
        "join": "wafer",
        "time": "Timestamp",
        "context": ["Machine"],
        "gauge": "Instrument",
    }
    assert set(result.inputs) == {"WireForce", "Feed", "Depth", "GrindThickness", "BathTemp"}
    assert result.left_out == {}
    found = validate(tmp_path, result.path, metrology=gauge)
    assert (found.wafers, found.lots) == (WAFERS - SLOTS, LOTS - 1)
    assert found.period == (tables["etch"]["Timestamp"].min(), tables["etch"]["Timestamp"].max())
    train_quickly(tmp_path, gauge, result.path)


def test_the_time_is_the_last_steps_and_the_others_are_no_inputs(tables):
    tables = with_own_times(tables)
    tables["slice"] = tables["slice"].with_columns(pl.col("slice_time").dt.epoch("s"))
    result = draft(tables)
    assert (result.columns["time"], result.columns["measured_at"]) == ("etch_time", "gauge_time")
    assert result.left_out == {"slice_time": "another time", "grind_time": "another time"}


def test_the_last_step_is_found_when_the_sampled_files_miss_a_table_and_share_no_wafer(
    tables, tmp_path, monkeypatch
):
    monkeypatch.setattr(sampling, "MAX_FILES", 4)
    monkeypatch.setattr(sampling, "FILES_PER_OVERLOOKED_SERIES", 2)
    tables = with_own_times(tables)
    gauge = tables.pop("gauge")
    for name, table in tables.items():
        for (date,), rows in table.group_by(pl.col(f"{name}_time").dt.date()):
            (tmp_path / str(date)).mkdir(exist_ok=True)
            rows.write_csv(tmp_path / str(date) / f"{name}.csv")
    result = init(tmp_path, "Flatness", metrology=gauge)
    assert (result.columns["time"], len(result.inputs)) == ("etch_time", 5)


def test_a_gauges_table_among_the_logs_is_not_the_last_step(tables):
    assert init(list(with_own_times(tables).values()), "Flatness").columns["time"] == "etch_time"


def test_unique_ids_are_joined_on_even_before_a_lot_splits(tables):
    tables = with_lots(tables)
    assert "join: wafer  # wafer ids are unique in the fab, and lots may" in draft(tables).text
    split = pl.when(ROW == 0).then(pl.lit("B000.1")).otherwise("Batch")
    tables["etch"] = tables["etch"].with_columns(Batch=split)
    assert "some wafers change lots" in draft(tables).text


def test_each_step_may_have_its_own_lot_and_numbered_tool(tables):
    tables["slice"] = tables["slice"].drop("Batch").with_columns(slice_lot=LOT + 500, slice_tool=LOT % 2)
    result = draft(tables)
    assert (result.columns["lot"], result.columns["context"]) == ("Batch", ["Machine", "slice_tool"])
    assert result.left_out == {"slice_lot": "another lot id"}


def test_slot_numbers_are_never_joined_on_alone(tables):
    slotted = with_slots(with_lots(with_own_times(tables)))
    result = draft(slotted)
    assert "join" not in result.columns and result.columns["time"] == "etch_time"
    found = validate(
        [slotted[name] for name in ("slice", "grind", "etch")], result.profile, metrology=slotted["gauge"]
    )
    assert (found.wafers, found.account.missing.get("Feed", 0)) == (WAFERS, 0)
    with pytest.raises(HcmError, match="repeat from lot to lot"):
        draft(with_slots(tables))


def test_a_sensor_that_two_steps_name_alike_does_not_make_one_the_others_rework(tables):
    tables = with_own_times(tables)
    for name in ("slice", "grind"):
        tables[name] = tables[name].with_columns(Temperature=ROW.sin())
    result = draft(tables)
    assert "several steps" in result.left_out["Temperature"]
    assert len(result.inputs) == 5


def test_one_table_gains_only_the_join_and_the_gauges_keys():
    rows = line(10).with_columns(wafer=pl.format("W{}", ROW))
    measured = rows.select("lot", "wafer", "tool", "thk_1", gage_no=ROW % 2, inspected=pl.col("at"))
    result = init(rows.drop("thk_1", "thk_2"), "thk_1", metrology=measured)
    before = {"lot": "lot", "wafer": "wafer", "join": "wafer", "time": "at", "context": ["tool"]}
    assert result.columns == before | {"measured_at": "inspected", "gauge": "gage_no"}
    without = init(rows.drop("thk_1", "thk_2"), "thk_1", metrology=measured.drop("gage_no", "inspected"))
    assert without.columns == before


def test_an_earlier_steps_geometry_is_an_input_in_parameter_rows_too(tables):
    tables = with_own_times(tables)
    tables["grind"] = tables["grind"].unpivot(index=tables["grind"].columns[:4], variable_name="parameter")
    assert "GrindThickness" in draft(tables).inputs

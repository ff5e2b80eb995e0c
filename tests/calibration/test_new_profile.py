"""What `calibrate` does with a profile, and with the calibration that it finds."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from lines import IDS, quick_profile, run

import hcm_monitor
from hcm_monitor import HcmError
from hcm_monitor.calibration.changes import RULES
from hcm_monitor.profile import Measurement, Profile
from hcm_monitor.sample.line import SITE_NAMES, simulate

FORMAT_1 = Path(__file__).parents[1] / "formats/1/model"


def with_keys(profile, **keys):
    """Two underscores stand for a dot."""
    for key, value in keys.items():
        *place, last = key.split("__")
        section = profile
        for name in place:
            section = section.setdefault(name, {})
        section[last] = value
    return profile


def trained_with(**keys):
    return with_keys(quick_profile(steps=400), **keys)


def test_every_key_of_the_schema_has_a_rule():
    """If this fails, say in calibration/changes.py whether the new key needs training."""
    keys = set()
    for key, field in Profile.model_fields.items():
        if key in RULES:
            keys.add(key)
        else:
            section = Measurement if key == "measurements" else field.annotation
            keys |= {f"{key}.{inner}" for inner in getattr(section, "model_fields", ["?"])}
    assert keys == set(RULES)


def test_every_key_that_needs_no_training_is_taken_and_stays(own_model):
    keys = {
        "name": "Line 2",
        "files__date_order": "day_first",
        "aliases": {"dsp_platen_temp": ("platen_c",)},
        "missing": {"dsp_*": (-1,)},
        "units": {"dsp_*_temp": "°C"},
        "route__last_step": ("dsp_pressure",),
        "calibration__coverage": 0.8,
        "columns__join": "wafer",
        "columns__gauge": "gauge_id",
        "columns__measured_at": "measured_on",
        "measurements__bow__unit": "nm",
        "measurements__bow__tolerance": 2,
        "measurements__warp__spec__upper": 20,
        "measurements__thickness__sites": {"thk_01": (1, 2)},
    }
    hcm_monitor.calibrate(model=own_model, profile=trained_with(**keys))
    kept = hcm_monitor.calibrate(model=own_model).calibration.profile.model_dump()
    assert kept == with_keys(Profile.model_validate(kept).model_dump(), **keys)


@pytest.mark.parametrize("keys", [{"aliases": {"dsp_presure": ["p"]}}, {"route__last_step": ["dsp_presure"]}])
def test_a_misspelt_column_is_refused(own_model, keys):
    with pytest.raises(HcmError, match=r"'dsp_presure', which the model does not read.*dsp_pressure"):
        hcm_monitor.calibrate(model=own_model, profile=trained_with(**keys))


def test_the_last_step_of_training_stays_unless_another_is_named(own_model):
    stored = json.loads((own_model / "model.json").read_bytes())
    stored["profile"]["route"]["last_step"] = ["dsp_pressure"]
    (own_model / "model.json").write_text(json.dumps(stored))
    result = hcm_monitor.calibrate(model=own_model, profile=trained_with(route__overdue_after="2d"))
    route = result.calibration.profile.route
    assert (route.last_step, route.overdue_after.days) == (("dsp_pressure",), 2)


def test_new_logs_are_read_with_the_new_settings(own_model):
    logs = simulate(20, first_lot=100, measured=1).logs
    logs = logs.with_columns(bow=pl.when(pl.col("wafer_id") > "05").then("bow").otherwise(0))
    profile = trained_with(missing__bow=[0])
    result = hcm_monitor.calibrate(logs, model=own_model, profile=profile)
    assert result.calibration.measurements["bow"].quality.wafers == (logs["bow"] != 0).sum()


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("inputs", ["dsp_*"], "inputs .* lacks incoming_bow"),
        ("inputs", ["dsp_*", "incoming_*", "lap_*"], r"inputs .* adds lap_\*"),
        ("columns__lot", "batch", "columns.lot .* it is batch, and was lot_id"),
        ("columns__wafer", ["slot"], "columns.wafer"),
        ("columns__time", None, "columns.time"),
        ("columns__context", ["product"], "columns.context"),
        ("measurements__warp__columns", ["warp_2"], "measurements.warp.columns"),
        ("measurements__warp", {"columns": ["warp"], "kind": "class"}, "measurements.warp.kind"),
        ("measurements__ttv__range_of", "bow", "measurements.ttv.range_of"),
        ("measurements__bow__origin", {"column": "incoming_bow"}, "measurements.bow.origin"),
        ("measurements__sori", {"columns": ["sori"]}, "measurements are"),
        ("derived", {"slot": {"column": "wafer_id"}}, "derived.slot"),
        ("traces", {"signals": ["current"]}, "traces"),
        ("long__repeats", "mean", "long.repeats"),
        ("training__width", 64, "training.width"),
    ],
)
def test_a_key_that_needs_training_is_named_and_refused(own_model, key, value, named):
    before = (own_model / "calibration.json").read_bytes()
    with pytest.raises(HcmError, match=f"{named}.*train again"):
        hcm_monitor.calibrate(model=own_model, profile=trained_with(**{key: value}))
    assert (own_model / "calibration.json").read_bytes() == before


def test_another_seed_or_number_of_steps_gets_a_note(own_model):
    notes = hcm_monitor.calibrate(model=own_model, profile=quick_profile(seed=3)).calibration.notes
    assert [note.split()[0] for note in notes] == ["training.seed", "training.steps"]


def test_the_case_and_order_of_names_do_not_count(own_model):
    expected = hcm_monitor.calibrate(model=own_model).calibration
    profile = trained_with(
        inputs=["INCOMING_*", "Dsp_Pressure", "dsp_*"],
        columns__lot="LOT_ID",
        columns__context=["Product", "TOOL"],
        measurements__thickness__columns=[name.upper() for name in reversed(SITE_NAMES)],
        measurements__bow__spec__by="PRODUCT",
        training={},
    )
    found = hcm_monitor.calibrate(model=own_model, profile=profile).calibration
    assert (found.profile, found.notes) == (expected.profile, expected.notes)


def test_a_backtests_model_takes_its_profile_with_long_tables_and_origins(tmp_path):
    line = simulate(30, measured=1)
    logs = line.logs.select(*IDS, "processed_at", "incoming_thickness", "dsp_pressure")
    logs = logs.with_columns(old_1=line.truth["best_thk_01"], old_2=line.truth["best_thk_02"])
    sites = pl.concat(
        line.truth.select(*IDS, x=pl.lit(x), y=pl.lit(0), thk=name)
        for name, x in [("thk_01", 0), ("thk_02", 70)]
    )
    profile = {
        "columns": {"lot": "lot_id", "wafer": "wafer_id", "time": "processed_at"},
        "inputs": ["*_thickness", "DSP_*", "old_1"],
        "measurements": {"thickness": {"columns": ["thk_*"], "origin": {"column": "old_?"}}},
        "long": {"sites": {"values": "thk", "x": "x", "y": "y"}},
        "earlier_metrology": {"delay": "2h", "share": 0.5},
        "training": {"steps": 30, "width": 8},
    }
    model = hcm_monitor.backtest(logs, metrology=sites, profile=profile, out=tmp_path / "b").out / "model"
    calibration = hcm_monitor.calibrate(model=model, profile=profile).calibration
    assert calibration.profile.measurements["thickness"].sites == {"thk_x0_y0": (0, 0), "thk_x70_y0": (70, 0)}
    assert any(note.startswith("earlier_metrology.share") for note in calibration.notes)

    with_keys(profile, measurements__thickness__origin__column=["old_2", "old_1"])
    with pytest.raises(HcmError, match=r"measurements\.thickness\.origin"):
        hcm_monitor.calibrate(model=model, profile=profile)
    with_keys(profile, measurements__thickness__columns=["thk_x70_y0", "thk_x0_y0"])
    hcm_monitor.calibrate(model=model, profile=profile)


def without_bow(path):
    content = json.loads(path.read_bytes())
    del content["measurements"]["bow"]
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:500]),
        lambda path: path.write_text('{"format": "hcm-monitor calibration", "format_version": 2}'),
        lambda path: shutil.copy(FORMAT_1 / "calibration.json", path),
        without_bow,
    ],
)
def test_a_damaged_calibration_never_reverts_the_specs_and_its_remedy_works(own_model, tmp_path, damage):
    damage(own_model / "calibration.json")
    for words in (["calibrate"], ["score", tmp_path, "--out", tmp_path / "run"]):
        result = run(*words, "--model", own_model)
        assert result.exit_code == 1
        assert f"hcm-monitor calibrate --model {own_model} --profile FILE" in result.stderr
    hcm_monitor.calibrate(model=own_model, profile=trained_with(measurements__warp__spec__upper=20))
    assert hcm_monitor.calibrate(model=own_model).calibration.profile.measurements["warp"].spec.upper == 20


def test_a_limit_for_a_product_that_no_wafer_has_names_the_nearest(own_model):
    profile = trained_with(
        measurements__bow__spec__values={"P-1": {"upper": 12}, "P2": {"upper": 13}},
        measurements__warp__tolerance={"by": "tool", "values": {"dsp-3": 5}},
    )
    assert hcm_monitor.calibrate(model=own_model, profile=profile).calibration.notes == [
        "The spec of bow names a product that no calibration wafer has: 'P-1' (the nearest is 'P1').",
        "The tolerance of warp names a tool that no calibration wafer has: 'dsp-3' (the nearest is 'DSP-3').",
    ]

"""Times, placeholders and encodings as exports have them, and what is left out. All the data are made up."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from lines import run

from hcm_monitor import init, validate
from hcm_monitor.profile_draft import samples as sampling

WAFERS = 50
ROW = pl.int_range(pl.len())
START = datetime(2026, 6, 17, 9, 30)
AT = START + pl.duration(minutes=50 * ROW)
PERIOD = (START, START + timedelta(minutes=50 * (WAFERS - 1)))


def wafers():
    force, depth = np.random.default_rng(0).normal(40, 0.5, size=(2, WAFERS)).round(2)
    rows = pl.DataFrame({"force": force, "depth": depth})
    return rows.with_columns(lot=pl.format("L{}", ROW // 5), wafer_id=pl.format("W{}", ROW))


def written(pattern):
    return AT.dt.strftime(pattern)


@pytest.mark.parametrize("time", [AT, AT.dt.epoch("s")], ids=["text", "seconds"])
def test_times_under_an_empty_header_are_the_time(time, tmp_path):
    (tmp_path / "log.csv").write_text(
        wafers().select(time.alias("?"), pl.all()).write_csv().removeprefix("?")
    )
    result = init(tmp_path, "depth")
    assert (result.columns["time"], result.inputs) == ("(column 1)", ["force"])
    assert validate(tmp_path, result.profile).period == PERIOD


@pytest.mark.parametrize(
    "columns",
    [
        {"Date": written("%F"), "StartTime": written("%T")},
        {"Datum": written("%d.%m.%Y"), "Uhrzeit": written("%H:%M")},
        {"Date": written("%m/%d/%Y"), "Time": written("%I:%M %p")},
        {"Date": written("%Y%m%d").cast(pl.Int64), "Time": written("%H%M%S").cast(pl.Int64)},
        {"Date": AT.dt.date(), "Time": written("1899-12-31 %T")},
        {"päivä": AT.dt.date(), "klo": AT.dt.time()},
    ],
)
def test_a_date_and_a_time_of_day_make_one_time(columns):
    rows = wafers().with_columns(**columns)
    result = init(rows, "depth")
    assert (result.columns["time"], result.inputs, result.left_out) == (list(columns), ["force"], {})
    assert validate(rows, result.profile).period == PERIOD


def test_a_length_of_time_beside_the_date_is_no_time_of_day():
    rows = wafers().with_columns(Date=AT.dt.date(), Time=ROW % 9 + 20, etch_time=written("%T"))
    result = init(rows, "depth")
    assert (result.columns["time"], result.inputs) == ("Date", ["force", "Time"])
    assert "context" not in result.columns and "duration" in result.left_out["etch_time"]


@pytest.mark.parametrize(
    ("columns", "setting", "time"),
    [
        ({"Date": written("%y/%m/%d"), "Time": written("%T")}, "date_order: year_first", "[Date, Time]"),
        (
            {"timestamp": AT.dt.epoch("s") + 2_082_844_800},
            "time_format: seconds since 1904-01-01 UTC",
            "timestamp",
        ),
    ],
)
def test_times_that_need_a_setting_come_with_a_remedy_that_works(columns, setting, time, tmp_path):
    logs, path = tmp_path / "log.csv", tmp_path / "profile.yaml"
    wafers().with_columns(**columns).write_csv(logs)
    result = init(logs, "depth")
    assert result.inputs == ["force"]
    assert all(part in result.notes[0] for part in (str(logs), f"files: {{{setting}}}", f"`time: {time}`"))
    mended = result.text.replace("\ncolumns:\n", f"\nfiles: {{{setting}}}\ncolumns:\n  time: {time}\n")
    path.write_text(mended, encoding="utf-8")
    assert validate(logs, path).period == PERIOD


def test_zeros_among_the_results_are_pointed_out_and_the_suggestion_works(tmp_path):
    logs, path = tmp_path / "log.csv", tmp_path / "profile.yaml"
    wafers().with_columns(depth=pl.when(ROW % 5 < 2).then(0).otherwise("depth")).write_csv(logs)
    said = " ".join(run("init", logs, "--target", "depth", "--out", path).output.split())
    assert "40% are exactly 0, beside values near" in said and "missing: {depth: [0]}" in said
    assert validate(logs, path).measured["depth"].wafers == WAFERS
    path.write_text(path.read_text(encoding="utf-8").replace("# depth:", "depth:"), encoding="utf-8")
    assert validate(logs, path).measured["depth"].wafers == 30


def test_any_recurring_far_value_is_suggested_but_not_a_sensor_that_is_off():
    def now_and_then(value, column):
        return pl.when(ROW % 10 == 0).then(value).otherwise(column)

    rows = wafers().with_columns(
        depth=pl.when(ROW == 1).then(9999).otherwise(now_and_then(-1, "depth")),
        incoming=now_and_then(888.8, ROW.sin() + 700),
        force=now_and_then(0, "force"),
    )
    result = init(rows, "depth")
    assert "  depth: [9999]  # or [9999, -1]: 10%" in result.text
    assert "  # incoming: [888.8]" in result.text and "force: [" not in result.text


@pytest.mark.parametrize(
    ("encoding", "force", "depth"),
    [
        ("cp932", "荷重", "膜厚"),
        ("gbk", "压力", "厚度"),
        ("cp950", "壓力", "厚度"),
        ("cp949", "압력", "두께"),
        ("cp1252", "Kühlung", "Höhe"),
    ],
)
def test_the_target_confirms_the_encoding_and_a_guess_is_said(encoding, force, depth, tmp_path):
    logs = tmp_path / "log.csv"
    logs.write_bytes(wafers().rename({"force": force, "depth": depth}).write_csv().encode(encoding))
    confirmed = init(logs, depth)
    assert (confirmed.inputs, confirmed.notes) == ([force], [])
    logs.write_bytes(wafers().rename({"force": force}).write_csv().encode(encoding))
    guessed = init(logs, "depth")
    assert (
        "--encoding" in guessed.notes[0] and f"{guessed.profile.files.encoding} is only" in guessed.notes[0]
    )
    stated = init(logs, "depth", encoding=encoding)
    assert (stated.inputs, stated.notes, stated.profile.files.encoding) == ([force], [], encoding)


@pytest.mark.parametrize("name", ["gap_µm", "µm", "Temp °C"])
def test_a_western_unit_is_not_taken_for_a_korean_letter(name, tmp_path):
    (tmp_path / "log.csv").write_bytes(wafers().rename({"force": name}).write_csv().encode("cp1252"))
    assert init(tmp_path / "log.csv", "depth").inputs == [name]


def test_every_column_without_a_role_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_FILES", 1)
    constants = [f"{first}{second}_set" for first in "abcdefgh" for second in "abcdefghij"]
    rows = wafers().drop("depth").with_columns(**dict.fromkeys(constants, 1))
    for day, part in enumerate(rows.iter_slices(20)):
        part = part.with_columns(added=ROW.sin()) if day == 1 else part
        (tmp_path / f"{day}.csv").write_text(part.select(ROW.alias("?"), pl.all()).write_csv()[1:])
    gauge = wafers().drop("force").with_columns(fit=ROW.sin(), operator=pl.lit("Kim"))
    result = init(tmp_path, "depth", metrology=gauge)
    assert result.left_out.keys() == {*constants, "(column 1)", "added", "fit", "operator"}
    assert all(name in " ".join(result.text.replace("#", "").split()) for name in result.left_out)

"""Times as tools, spreadsheets and other languages write them."""

import re
from datetime import datetime, timedelta

import polars as pl
import pytest
import yaml
from lines import run
from logs_fixtures import BASE, TRACED, line, profile, read, traces

import hcm_monitor
from hcm_monitor.errors import HcmError

AT = pl.col("at")
AFTERNOON = datetime(2026, 3, 13, 14, 30)


def with_time(names, **changes):
    return profile(columns=BASE["columns"] | {"time": names}, **changes)


SPLIT = {
    "text": (AT.dt.to_string("%d/%m/%Y"), AT.dt.to_string("%I:%M %p")),
    "typed": (AT.dt.date(), AT.dt.time()),
    "midnight and duration": (AT.dt.truncate("1d"), AT - AT.dt.truncate("1d")),
    "padded by a database": (AT.dt.to_string("%m/%d/%Y 12:00:00 AM"), AT.dt.to_string("1899-12-30 %T")),
    "digits": (AT.dt.to_string("%Y%m%d").cast(int), AT.dt.to_string("%H%M%S").cast(int)),
    "excel's numbers": (AT.dt.date().cast(int) + 25569, AT.dt.time().cast(int) / 86400e9),
}


@pytest.mark.parametrize(("date", "clock"), SPLIT.values(), ids=SPLIT)
def test_a_date_and_a_time_of_day_make_one_time(date, clock):
    split = line().with_columns(date=date, clock=clock).drop("at")
    assert read(split, with_time(["date", "clock"]))[0].equals(read(line())[0])


def test_two_columns_are_a_traces_clock_too():
    rows, sites = traces()
    split = rows.with_columns(date=AT.dt.date(), clock=AT.dt.time()).drop("at")
    table, _ = read(split, with_time(["date", "clock"], **TRACED), metrology=sites)
    assert table.equals(read(rows, profile(**TRACED), metrology=sites)[0])


def test_one_time_column_is_stored_as_a_name_and_three_are_refused():
    assert with_time(["at"]).model_dump()["columns"]["time"] == "at"
    with pytest.raises(HcmError, match=r"columns\.time.*one column, or two"):
        with_time(["a", "b", "c"])
    with pytest.raises(HcmError, match="'clock'"):
        read(line(), with_time(["at", "clock"]))


def times_of(cells, **files):
    rows = line(len(cells), 1).with_columns(at=pl.Series(cells))
    return read(rows, profile(files=files))[0]["time"].to_list()


@pytest.mark.parametrize(
    "written",
    [
        "2026/3/13 下午 02:30:00",
        "2026/3/13 下午2:30",
        "2026年3月13日(金) 午後2時30分",
        "26年3月13日 星期五 14:30",
        "令和8年3月13日 14:30",
        "115/03/13 下午 02:30",
        "2026. 3. 13. 오후 2:30:00",
        "2026년 3월 13일 금요일 오후 2시 30분 0초",
        "13/03/2026 2:30:00 p. m.",
        "13/3/2026 2:30 μ.μ.",
        "\u200f13/03/2026 02:30 م",
        "2:30 CH 13/03/2026",
        "2026-03-13 PM 02:30",
        "Fri Mar 13 14:30:00 2026",
        "14:30, 13 März 2026",
        "Пт, 13.03.2026 14:30",
        "13-MAR-26 02.30.00.000000 PM",
        "13MAR2026:14:30:00",
        "2026. 03. 13. du. 2:30",
        "13.03.2026 14:30 Uhr",
        "١٣/٠٣/٢٠٢٦ ٠٢:٣٠ م",
        "2026031314300000",
        "13 mrt 2026 14:30",
        "ven. 13 mars 2026 14:30",
        "13 de marzo de 2026 14:30",
    ],
)
def test_half_past_two_in_any_language_and_order(written):
    assert times_of([written]) == [AFTERNOON]


def test_the_first_hour_of_each_half_of_the_day():
    cells = ["2026/3/13 上午 12:05", "2026/3/13 下午 12:05", "2026/3/13 午後0:05", "2026/3/13 中午11:05"]
    assert [time.hour for time in times_of(cells)] == [0, 12, 12, 11]


@pytest.mark.parametrize(
    "written",
    [
        "2026/3/13 ከሰዓት 2:30",
        "2026-03-13 2:30 KST",
        "13/03/2569 14:30",
        "2026/3/13 晚上 12:30",
        "2026-03-13 14:30+99:00",
        "13 marraskuuta 2026 14:30",
        "13 März 14:30",
        "昭和8年3月13日",
        "1899-12-31 14:30:00",
    ],
)
def test_an_unknown_word_or_calendar_is_never_read_as_a_time(written):
    with pytest.raises(HcmError, match="not a known time"):
        times_of([written])


def test_a_placeholder_is_missing_and_a_time_far_ahead_is_said():
    cells = ["2026-03-13 14:30", "9999-12-31 00:00", "2096-03-13 14:30"]
    table, account = read(line(3, 1).with_columns(at=pl.Series(cells)))
    assert table["time"][1] is None
    assert re.search("9999-12-31.*Times reach 2096-03-13", " ".join(account.notes))


@pytest.mark.parametrize("pattern", ["%y/%m/%d %H:%M", "%y.%m.%d %H:%M", "%y-%b-%d %H:%M"])
def test_a_short_year_that_may_come_first_is_asked_about(pattern):
    days = [AFTERNOON + timedelta(days=step) for step in range(3)]
    cells = [day.strftime(pattern) for day in days]
    with pytest.raises(HcmError, match="date_order: year_first"):
        times_of(cells)
    assert times_of(cells, date_order="year_first") == days


def test_a_short_year_that_comes_last_needs_no_question():
    assert times_of(["13/03/26 14:30", "14/03/26 14:30"])[0] == AFTERNOON
    assert times_of(["03/03/19", "03/13/19"])[1] == datetime(2019, 3, 13)
    with pytest.raises(HcmError, match="is the year"):
        times_of(["19/03/13"])


@pytest.mark.parametrize("year", [2021, 2026, 2028, 2040])
def test_one_days_file_reads_alike_however_far_it_is_from_today(year):
    for day in (14, 27, 31):
        noon = datetime(year, 3, day, 12)
        assert times_of([noon.strftime("%d/%m/%y %H:%M")]) == [noon]
        assert times_of([str((noon - datetime(1970, 1, 1)) // timedelta(seconds=1))]) == [noon]


@pytest.mark.parametrize(
    ("start", "per_second"),
    [(datetime(1904, 1, 1), 1), (datetime(1, 1, 1), 10**7), (datetime(1601, 1, 1), 10**7)],
)
def test_another_epoch_is_refused_with_the_setting_that_reads_it(start, per_second):
    cells = [int((AFTERNOON - start).total_seconds()) * per_second]
    with pytest.raises(HcmError, match="would be 2026-03-13") as refusal:
        times_of(cells)
    (setting,) = re.findall("time_format: (.*)}", refusal.value.remedy)
    assert times_of(cells, time_format=setting) == [AFTERNOON]


@pytest.mark.parametrize("pattern", ["%Y%m%d%H%M", "%y%m%d%H%M%S"])
def test_twelve_digits_are_not_taken_for_milliseconds(pattern):
    cells = [int(AFTERNOON.strftime(pattern))]
    with pytest.raises(HcmError, match=f"time_format: '{pattern}'"):
        times_of(cells)
    assert times_of(cells, time_format=pattern) == [AFTERNOON]


def test_a_count_that_lands_in_the_last_century_is_said():
    seconds = (AFTERNOON - datetime(2000, 1, 1)).total_seconds()
    assert "Times end on 1996-03-13" in read(line(1, 1).with_columns(at=seconds))[1].notes[0]


@pytest.mark.parametrize(("mark", "digits"), [(",", "25"), (".", "250"), (":", "250"), ("", "250000")])
def test_a_stated_format_keeps_the_fraction_of_a_second(mark, digits):
    found = times_of([f"13.03.2026 14:30:00{mark}{digits}"], time_format=f"%d.%m.%Y %H:%M:%S{mark}%f")
    assert found == [AFTERNOON + timedelta(seconds=0.25)]


def test_the_computers_own_zone_must_be_named():
    with pytest.raises(HcmError, match=r"'localtime'.*Asia/Seoul"):
        times_of(["2026-03-13T14:30:00Z"], time_zone="localtime")


def test_the_remedy_for_an_unclear_date_order_needs_no_training(tmp_path):
    model = tmp_path / "model"
    stated = BASE | {"training": {"steps": 10, "width": 8}}
    hcm_monitor.train(line(8), profile=stated, model=model)
    line(1).with_columns(lot=pl.lit("N"), at=pl.lit("03/04/2026 08:00")).write_csv(tmp_path / "night.csv")
    scoring = ["score", tmp_path / "night.csv", "--model", model, "--out", tmp_path / "run"]
    assert re.search("date_order: day_first.*calibrate --model DIR --profile FILE", run(*scoring).stderr)
    (tmp_path / "profile.yaml").write_text(yaml.safe_dump(stated | {"files": {"date_order": "day_first"}}))
    assert run("calibrate", "--model", model, "--profile", tmp_path / "profile.yaml").exit_code == 0
    assert run(*scoring).exit_code == 0
    assert pl.read_parquet(tmp_path / "run/wafers.parquet")["time"][0] == datetime(2026, 4, 3, 8)


def test_whole_hours_are_read_in_a_column_or_by_a_format():
    hourly = line().with_columns(AT.dt.truncate("1h"))
    split = hourly.with_columns(date=AT.dt.date(), hour=AT.dt.hour()).drop("at")
    assert read(split, with_time(["date", "hour"]))[0].equals(read(hourly)[0])
    digits = hourly.with_columns(AT.dt.to_string("%Y%m%d%H"))
    with pytest.raises(HcmError, match="time_format: '%Y%m%d%H'"):
        read(digits)
    assert read(digits, profile(files={"time_format": "%Y%m%d%H"}))[0].equals(read(hourly)[0])


@pytest.mark.parametrize("clock", ["0015", "001500", 15])
def test_a_lot_just_after_midnight_is_not_read_in_whole_hours(clock):
    lot = line(1).with_columns(date=AT.dt.date(), clock=pl.lit(clock)).drop("at")
    assert read(lot, with_time(["date", "clock"]))[0]["time"][0] == datetime(2026, 3, 14, 0, 15)

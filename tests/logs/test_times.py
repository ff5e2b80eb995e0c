"""Times as tools, spreadsheets and other languages write them."""

import polars as pl
import pytest
from logs_fixtures import BASE, TRACED, line, profile, read, traces

from hcm_monitor.errors import HcmError

AT = pl.col("at")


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

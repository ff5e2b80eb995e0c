"""Parquet files and folders as Spark, pandas and tools leave them."""

import subprocess
import sys
from datetime import datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs_fixtures import BASE, assert_reads_as, line, profile, read

from hcm_monitor.errors import HcmError, NoWafersError
from hcm_monitor.profile import Profile
from hcm_monitor.wafers import list_files, open_logs, read_logs


def write(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.write_parquet(path)
    return path


def test_partition_folders_give_text_and_spark_leftovers_are_skipped(tmp_path):
    rows = line(1, 1).drop("lot")
    for name in ("00123", "0123", "12345.10", "a%2Fb", "__HIVE_DEFAULT_PARTITION__"):
        write(tmp_path / f"lot={name}" / "part.parquet", rows)
    write(tmp_path / "_temporary" / "lot=9" / "part.parquet", rows)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part.parquet").touch()
    for sources in (tmp_path, list_files(tmp_path), tmp_path / "*" / "*.parquet"):
        table, _ = read(sources)
        assert sorted(table["lot"]) == ["(no lot)", "00123", "0123", "12345.10", "a/b"]
        assert table["problem"].drop_nulls().to_list() == ["no lot id"]


def test_a_path_that_exists_is_no_pattern(tmp_path):
    wanted = write(tmp_path / "run [1]" / "a.parquet", line())
    write(tmp_path / "run 1" / "a.parquet", line())
    assert list_files([tmp_path / "run [1]", tmp_path / "run [1]" / "*.parquet"]) == [wanted]
    with pytest.raises(HcmError, match="no such file"):
        list_files(tmp_path / "run 2")


def test_daily_files_may_differ_in_types_columns_and_length(tmp_path):
    clean = line().with_columns(pl.col("s_1").round(), s_2=pl.when(pl.col("lot") == "L02").then("s_2"))
    first, second, third = clean.partition_by("lot")
    write(tmp_path / "1.parquet", first.with_columns(pl.col("s_1").cast(pl.Int32)).drop("s_2"))
    write(tmp_path / "2.parquet", second.with_columns(s_2=None).rename({"s_1": " s_1 ", "lot": "LOT"}))
    write(tmp_path / "3.parquet", third.select(reversed(third.columns)))
    write(tmp_path / "4.parquet", third.clear())
    assert_reads_as(tmp_path, clean)


@pytest.mark.parametrize("kept", [0, 2, 300])
def test_a_half_written_file_is_named_or_skipped(tmp_path, kept):
    whole = write(tmp_path / "a.parquet", line())
    (tmp_path / "b.parquet").write_bytes(whole.read_bytes()[:kept])
    with pytest.raises(HcmError, match=r"b\.parquet"):
        read(tmp_path)
    table, account = read(tmp_path, skip_incomplete=True)
    assert (table.height, account.incomplete) == (12, [str(tmp_path / "b.parquet")])


def test_a_pandas_index_is_a_column(tmp_path):
    clean = line(1, 3).with_columns(wafer=pl.Series([1, 2, 3]))
    frame = clean.to_pandas()
    frame.index = frame.index.__class__(1, 4, name="wafer")
    frame.drop(columns="wafer").to_parquet(tmp_path / "a.parquet")
    assert "wafer" not in pq.read_schema(tmp_path / "a.parquet").names
    assert_reads_as(tmp_path, clean)
    clean.to_pandas().set_axis([5, 3, 9]).to_parquet(tmp_path / "a.parquet")
    assert_reads_as(tmp_path, clean, profile(inputs=["*"]))


def test_overloads_and_sentinels_are_missing():
    values = [float("nan"), float("inf"), -float("inf"), 9.9e37, -999.9, 1.5]
    rows = line(1, 6).with_columns(s_1=pl.Series(values, dtype=pl.Float32))
    table, account = read(rows, profile(missing={"s_?": [-999.9]}))
    assert table["s_1"].to_list() == [None] * 5 + [1.5]
    assert account.missing == {"s_1": 5}


def test_unusual_arrow_types_give_their_values(tmp_path):
    clean = line(1, 2).with_columns(s_1=pl.Series([1.25, 3.5]), s_2=pl.Series([0.5, 60000.0]))
    table = clean.to_arrow().to_pydict() | {
        "lot": pa.array([b"L00", b"L00"]),
        "tool": pa.array(["T0", "T0"]).dictionary_encode(),
        "s_1": pa.array([Decimal("1.25"), Decimal("3.5")], pa.decimal256(50, 2)),
        "s_2": pa.array([0.5, 60000.0]).cast(pa.float16()),
        "unused": [{"a": [1]}, None],
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert_reads_as(tmp_path, clean)
    with pytest.raises(HcmError, match="'unused' holds lists"):
        read(tmp_path, profile(inputs=["*"]))


def test_zoned_times_move_to_the_stated_zone_and_naive_ones_stay(tmp_path):
    gap = datetime(2026, 3, 29, 2, 30)  # Berlin's clocks skip this hour
    zoned = line(1, 1).to_arrow().to_pydict() | {"at": pa.array([gap], pa.timestamp("ns", "+05:30"))}
    pq.write_table(pa.table(zoned), tmp_path / "a.parquet")
    write(tmp_path / "b.parquet", line(1, 1).with_columns(lot=pl.lit("other"), at=gap))
    table, _ = read(tmp_path, profile(files={"time_zone": "Europe/Berlin"}))
    assert table["time"].to_list() == [datetime(2026, 3, 29, 4, 30), gap]
    assert "files.time_zone" in read(tmp_path)[1].notes[0]


def test_names_are_literal_and_an_exact_name_beats_a_pattern():
    rows = line().with_columns(pl.col("s_1").alias(name) for name in ("^P$", "a*", "ab", "T[1]", "row"))
    stated = profile(inputs=["^P$", "a*", "T[?]", "row", "thk_2"])
    wafers, resolved, _ = read_logs(rows, stated)
    assert resolved.inputs == ("^P$", "a*", "T[1]", "row", "thk_2")
    assert resolved.targets("thk") == ("thk_1",)
    odd = np.arange(12) % 2 == 1
    assert wafers.take(odd).take(slice(3)).numbers(["^P$"])[:, 0].tolist() == rows["s_1"][1:6:2].to_list()


def test_a_pattern_never_takes_a_target_or_an_id():
    measurements = BASE["measurements"] | {"ttv": {"range_of": "thk"}}
    rows = line(1, 2).with_columns(ttv=9.0, thk_1=pl.Series([1.0, None]), thk_2=4.0)
    wafers, resolved, _ = read_logs(rows, profile(inputs=["*"], measurements=measurements))
    assert resolved.inputs == ("s_1", "s_2")
    assert wafers.values["ttv"].to_list() == [3.0, None]


def test_an_absent_column_stops_training_but_not_scoring():
    resolved = Profile.model_validate_json(read_logs(line(), profile())[1].model_dump_json())
    night = line().drop("s_2", "tool", "thk_1", "thk_2")
    with pytest.raises(HcmError, match="'tool'"):
        read(night, resolved)
    table, account = read(night, resolved, scoring=True)
    assert account.absent == ["tool", "s_2"]
    assert table.schema == read(line())[0].schema
    with pytest.raises(HcmError, match="no column 'wafer'"):
        read(night.drop("wafer"), resolved, scoring=True)


def test_no_wafers_is_an_error_only_for_read_logs(tmp_path):
    (tmp_path / "broken.parquet").write_text("never opened")
    with open_logs(tmp_path, profile(), only=lambda path: False) as logs:
        assert (logs.parts, logs.account.files) == ([], [])
    with pytest.raises(NoWafersError):
        read_logs(line().clear(), profile())


def test_too_many_columns_or_categories_are_refused():
    with pytest.raises(HcmError, match="limit is 20,000"):
        read(pl.DataFrame({str(at): [1] for at in range(20_001)}))
    with pytest.raises(HcmError, match="'tool' has more than 2,000"):
        read(line(2001, 1).with_columns(tool="lot"))


def test_reading_imports_no_heavy_library(tmp_path):
    write(tmp_path / "a.parquet", line().with_columns(pl.col("at").dt.replace_time_zone("UTC")))
    line().write_csv(tmp_path / "b.csv", datetime_format="%d-%b-%Y %H:%M")
    line().write_excel(tmp_path / "c.xlsx")
    code = (
        "import sys; from hcm_monitor.wafers import read_logs; from hcm_monitor.profile import Profile;"
        f"read_logs({str(tmp_path)!r}, Profile(**{BASE!r}));"
        "assert not {'torch', 'pandas', 'sklearn', 'matplotlib', 'dask', 'dateparser'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

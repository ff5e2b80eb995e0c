"""Small files are read together, and must give just what each gives alone."""

import random
from dataclasses import replace

import polars as pl
import pytest
from logs_fixtures import BASE, TRACED, assert_reads_as, line, profile, traces

from hcm_monitor.errors import HcmError
from hcm_monitor.wafers import first_pass, open_logs
from hcm_monitor.wafers import rows as row_reading

AT = pl.col("at")


def text(rows, **options):
    return rows.write_csv(**options).encode()


def second_cell(rows, name, value):
    rows = rows.cast({name: pl.String})
    rows[1, name] = value
    return rows


QUIRKS = {
    "windows": lambda rows: text(rows, line_terminator="\r\n"),
    "no last line end": lambda rows: text(rows).rstrip(),
    "cut short": lambda rows: text(rows)[:-30],
    "empty": lambda rows: b"",
    "header alone": lambda rows: text(rows.clear()),
    "blank line": lambda rows: text(rows).replace(b"\nL", b"\n\nL", 2),
    "old line end": lambda rows: text(rows).replace(b"\nL", b"\rL", 2).replace(b"\r", b"\n", 1),
    "total": lambda rows: text(rows) + b"Total,,,,1,1,1,1\n",
    "units": lambda rows: text(rows).replace(b"\n", b"\n,,,,W,K,um,um\n", 1),
    "other table": lambda rows: text(rows) + b"alarm,code\nLow flow,7\n",
    "status": lambda rows: text(second_cell(rows, "thk_1", "Bad Input")),
    "words": lambda rows: text(rows.with_columns(s_2=pl.lit("12 bar"))),
    "no id": lambda rows: text(second_cell(rows, "wafer", None)),
    "two lines in a cell": lambda rows: text(second_cell(rows, "tool", "T\n1")),
    "open quote": lambda rows: text(rows).replace(b",T0", b',"T0', 1).replace(b",T1", b',"T1', 1),
    "latin": lambda rows: second_cell(rows, "tool", "Schleifer-Süd").write_csv().encode("cp1252"),
    "utf-8": lambda rows: text(second_cell(rows, "tool", "Schleifer-Süd")),
    "commas": lambda rows: text(rows, decimal_comma=True),
    "comma or thousands": lambda rows: text(rows.with_columns(s_1=pl.lit("1,234"))),
    "day first": lambda rows: text(rows.with_columns(AT.dt.to_string("%d/%m/%Y %H:%M"))),
    "either first": lambda rows: text(rows.with_columns(AT.dt.to_string("03/04/%Y %H:%M"))),
    "dates alone": lambda rows: text(rows.with_columns(AT.dt.date())),
    "zone": lambda rows: text(rows.with_columns(AT.dt.to_string("%FT%T+02:00"))),
    "epoch": lambda rows: text(rows.with_columns(AT.dt.epoch("s"))),
}


def outcome(sources, stated, **options):
    try:
        with open_logs(sources, stated, **options) as logs:
            wafers = [part.load() for part in logs.parts]
    except HcmError as error:
        return str(error)
    found = logs.findings  # where it names one file as an example, any may serve
    findings = replace(
        found,
        lost_results=+found.lost_results,
        headers=set(found.headers),
        logs_by_zone=sorted(found.logs_by_zone),
        results_by_zone=sorted(found.results_by_zone),
    )
    return [each.ids.hstack(each.values).rows() for each in wafers], logs.account, findings


def assert_as_alone(monkeypatch, sources, stated=None, **options):
    together = outcome(sources, stated or profile(), **options)
    with monkeypatch.context() as patch:
        patch.setattr(first_pass, "SMALL_CELLS", -1)
        assert together == outcome(sources, stated or profile(), **options)


def write_lots(table, folder, kind="csv"):
    folder.mkdir(exist_ok=True)
    for (lot,), rows in table.group_by("lot"):
        getattr(rows, f"write_{kind}")(folder / f"{lot}.{kind}")
    return folder


@pytest.mark.parametrize("quirk", QUIRKS)
def test_an_odd_file_among_others_is_read_as_it_is_alone(tmp_path, monkeypatch, quirk):
    chance = random.Random(quirk)
    table = line(4)
    odd, other = chance.sample(table.partition_by("lot"), 2)
    results = write_lots(table.drop("tool", "s_1", "s_2"), tmp_path / "results")
    logs = write_lots(table, tmp_path / "logs")
    (logs / f"{odd['lot'][0]}.csv").write_bytes(QUIRKS[quirk](odd))
    assert_as_alone(monkeypatch, logs)
    assert_as_alone(monkeypatch, table.drop("thk_1", "thk_2"), metrology=logs, scoring=True)

    telling = {"either first": "day first", "comma or thousands": "commas", "latin": "utf-8"}
    (logs / f"{other['lot'][0]}.csv").write_bytes(QUIRKS[telling.get(quirk, "windows")](other))
    assert_as_alone(monkeypatch, logs, metrology=results, scoring=True, skip_incomplete=True)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_layout_is_worked_out_once(tmp_path, monkeypatch, kind):
    layouts = []
    find_layout = row_reading.find_layout
    monkeypatch.setattr(row_reading, "find_layout", lambda *given: layouts.append(1) or find_layout(*given))
    assert_reads_as(write_lots(line(30), tmp_path, kind), line(30))
    assert len(layouts) == 2  # the other is the frame's


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_each_file_keeps_its_name_and_folders(tmp_path, monkeypatch, kind):
    for (tool,), rows in line(6).group_by("tool"):
        write_lots(rows.drop("tool"), tmp_path / f"tool={tool}", kind)
    assert_reads_as(tmp_path, line(6).sort("tool", "at"))
    by_place = profile(columns=BASE["columns"] | {"lot": "(file)", "wafer": "(row)"})
    assert_as_alone(monkeypatch, tmp_path, by_place)


def test_each_files_own_rows_say_what_its_times_and_totals_are(tmp_path, monkeypatch):
    for (lot,), rows in line().group_by("lot"):
        rows.with_columns(AT.dt.epoch("s" if lot == "L00" else "ms")).write_csv(tmp_path / f"{lot}.csv")
    assert_reads_as(tmp_path, line())
    lettered = line().with_columns(wafer=pl.Series(["A", "B", "C", "Max"] * 3))
    assert_as_alone(monkeypatch, write_lots(lettered, tmp_path))


def test_categories_of_many_files_may_outnumber_what_one_file_can_hold(tmp_path):
    for (lot,), rows in line(140, 1).group_by("lot"):
        rows.to_pandas().astype({"lot": "category"}).to_parquet(tmp_path / f"{lot}.parquet")
    assert_reads_as(tmp_path, line(140, 1).sort(pl.col("lot").str.slice(1).cast(int)))


def test_traces_in_a_file_for_each_lot(tmp_path, monkeypatch):
    rows, sites = traces()
    results = write_lots(sites, tmp_path / "results", "parquet")
    assert_as_alone(monkeypatch, write_lots(rows, tmp_path / "logs"), profile(**TRACED), metrology=results)


def test_a_passing_fault_of_the_scratch_folder_is_not_taken_for_an_odd_file(tmp_path, monkeypatch):
    def fail_once(*given):
        monkeypatch.undo()
        raise HcmError("The scratch folder cannot be used.")

    monkeypatch.setattr("hcm_monitor.wafers.buckets.BucketSorter.add", fail_once)
    assert "scratch folder" in outcome(write_lots(line(), tmp_path), profile())

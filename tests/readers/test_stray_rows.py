"""Rows above, inside and below a table that are not wafers."""

import polars as pl
import pytest
import xlsxwriter
from logs_fixtures import assert_reads_as, line, profile, read

import hcm_monitor
from hcm_monitor.errors import HcmError
from hcm_monitor.readers import text as text_reader

HEADER, *ROWS = line().write_csv().splitlines()
PARTICLES = ["", "Particles", "box,slot,when,by,small,large", *(f"B7,{n},1,Kim,{n},3" for n in range(1, 9))]
UNITS = ",,,,kPa,rpm,µm,µm"
FILES = {
    "table below": [HEADER, *ROWS, *PARTICLES],
    "table above": [*PARTICLES, "", HEADER, *ROWS],
    "table between": [HEADER, *ROWS[:4], *PARTICLES, HEADER, *ROWS[4:]],
    "narrow table below": [HEADER, *ROWS, "bin,count", "1,20", "2,5"],
    "note between": [HEADER, *ROWS[:4], "Note,pad changed", *ROWS[4:]],
    "mean of a lot": [HEADER, *ROWS[:4], "L00,Mean,,,1500,0.1,775,775", *ROWS[4:]],
    "total with a count": [HEADER, *ROWS, "Total,12,,,18000,0.1,9300,9300"],
    "limits": [HEADER, "USL,,,,1600,3,777,777", "LSL,,,,1400,-3,773,773", *ROWS],
    "types and units": [HEADER, "text,text,time,text,real,real,real,real", UNITS, *ROWS],
    "units again": [HEADER, UNITS, *ROWS[:4], HEADER, UNITS, *ROWS[4:]],
    "summary below": [HEADER, *ROWS, "Tool,Mean,Max", "DSP-1,775,776"],
    "labels below": [HEADER, *ROWS, "Exported,2026-03-14", "Rows,12"],
    "any language's total": [
        HEADER,
        *ROWS,
        "Итого,,,,1,1,1,1",
        "All,All,,,1,1,1,1",
        "L02 Average,,,,1,1,1,1",
    ],
    "label under the tool": [HEADER, *ROWS, ",,,Mean,1,1,1,1", ",,,Sum,1,1,1,1"],
    "sum with no label": [HEADER, *ROWS, ",,,,18000,0.1,9300,9300"],
    "signature": [HEADER, *ROWS, "Checked by:,Kim,Date:,2026-03-14"],
    "commented out": [HEADER, *ROWS, "#L03,01,2026-03-14T08:30:00,T0,1,1,775,775"],
    "Ave and SD": [HEADER, *ROWS, "L02,Ave.,,T0,1,1,1,1", "L02,S.D.,,T0,1,1,1,1", "L02,+3σ,,,1,1,1,1"],
    "any language's count": [HEADER, *ROWS, "Razem,8,,,1,1,1,1", "Avg L02,4,,,1,1,1,1"],
    "end mark": [HEADER, *ROWS, "[EOF]"],
}


def saved(tmp_path, lines):
    (tmp_path / "a.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return tmp_path / "a.csv"


@pytest.mark.parametrize("lines", FILES.values(), ids=FILES)
def test_rows_that_are_not_wafers_are_never_wafers(tmp_path, monkeypatch, lines):
    assert_reads_as(saved(tmp_path, lines), line())
    monkeypatch.setattr(text_reader, "CHUNK_CHARACTERS", 100)
    assert_reads_as(tmp_path, line())


def test_a_second_table_on_a_sheet_is_counted_and_not_drafted_from(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for at, row in enumerate(FILES["table below"]):
            sheet.write_row(at, 0, row.split(","))
    assert read(tmp_path)[1].set_aside["row of another table"] == 8
    assert hcm_monitor.init(tmp_path, target="thk_*").wafers == 12


def test_the_same_wafers_under_another_header_are_refused(tmp_path):
    swapped = HEADER.replace("s_1,s_2", "s_2,s_1")
    with pytest.raises(HcmError, match=r"a\.csv: Another header \(lot, wafer"):
        read(saved(tmp_path, [HEADER, *ROWS[:4], swapped, *ROWS[4:]]))


def test_a_repeated_header_may_have_an_alias(tmp_path):
    renamed = HEADER.replace("s_1", "speed")
    path = saved(tmp_path, [renamed, *ROWS[:4], renamed, *ROWS[4:]])
    assert_reads_as(path, line(), profile(aliases={"s_1": ["speed"]}))


def test_a_wafer_with_a_wordy_id_is_still_a_wafer(tmp_path):
    rows = [row.replace("L00,", "MAX,").replace("L01,01", "TEST,A") for row in ROWS]
    assert read(saved(tmp_path, [HEADER, *rows]))[0].height == 12


@pytest.mark.parametrize("cell", ["#N/A", "#SPILL!", "########", "#2 head", "***", "hold:"])
@pytest.mark.parametrize("first", ["tool", "s_1"])
def test_a_row_with_its_ids_and_readings_is_a_wafer_whatever_its_first_cell(tmp_path, first, cell):
    rows = line().select(first, pl.exclude(first)).cast({first: pl.String})
    rows[5, first] = cell
    rows.write_csv(tmp_path / "a.csv")
    assert read(tmp_path)[0].height == 12


@pytest.mark.parametrize("dummy", ["DUMMY,DUMMY,Mar 14 2026 09:00,T0", "SEASON,DUMMY,n/a,T0"])
def test_a_dummy_wafer_is_not_the_header_of_another_table(tmp_path, dummy):
    later = [row.replace("L02", "E2A") for row in ROWS[4:]]
    table, _ = read(saved(tmp_path, [HEADER, *ROWS[:4], f"{dummy},Bad Input,N/A,,", *later]))
    assert table.filter(pl.col("wafer") != "DUMMY").height == 12


def test_a_lot_of_one_wafer_may_be_named_like_a_limit(tmp_path):
    line(3, 1).with_columns(lot=pl.Series(["MIN", "NOMINAL", "CP"])).write_csv(tmp_path / "a.csv")
    assert read(tmp_path)[0].height == 3


def test_aligned_text_with_two_words_beside_a_gap_and_a_count_of_rows(tmp_path):
    rows = [f"L1   {wafer:<6} Fine      12.1      775.1" for wafer in range(1, 30)]
    lines = ["lot  wafer  tool      s_1       thk_1", *rows, "L1   30     Fine 2              775.2"]
    stated = profile(columns={"lot": "lot", "wafer": "wafer", "context": ["tool"]})
    table, _ = read(saved(tmp_path, [*lines, "", "(30 rows affected)"]), stated)
    assert table.select("wafer", "tool", "s_1", "thk_1").row(-1) == ("30", "Fine 2", None, 775.2)


def test_recipes_and_corners_may_be_named_like_statistics(tmp_path):
    line().with_columns(corner=pl.Series(["min", "nominal", "max"] * 4)).write_csv(tmp_path / "a.csv")
    assert read(tmp_path, profile(columns={"lot": "lot", "wafer": ["wafer", "corner"]}))[0].height == 12


def test_rows_whose_ids_are_left_out_are_not_taken_for_totals(tmp_path):
    path = saved(tmp_path, [HEADER, ROWS[0], *[",,,,1500,0.1,775,775"] * 2, "L00,,,,1500,0.1,775,775"])
    assert read(path)[1].set_aside == {"no wafer id": 3}


def test_a_description_below_a_table_with_one_id(tmp_path):
    rows = line(1, 4).select("wafer", "^s_.*$", "^thk_.*$")
    description = rows.drop("wafer").describe().write_csv(include_header=False)
    (tmp_path / "a.csv").write_text(rows.write_csv() + description)
    assert read(tmp_path, profile(columns={"wafer": "wafer"}))[0].height == 4


@pytest.mark.parametrize(
    "labels",
    [("LimitU", "LimitL"), ("Spec_Hi", "Spec_Lo"), ("Upper tolerance", "lower limit"), ("OGW", "下限")],
)
def test_limit_rows_are_no_wafers_in_a_table_of_numbers_alone(tmp_path, labels):
    wafers = [f"W{number},{3 + number / 50},{700 + number / 9:.2f}" for number in range(29)]
    limits = [f"{labels[0]},5,710", f"{labels[1]},2,690"]
    path = saved(tmp_path, ["id,load,height", *limits, *wafers, "Monitor,3.1,701"])
    stated = {"columns": {"wafer": "id"}, "inputs": ["load"], "measurements": {"h": {"columns": ["height"]}}}
    assert hcm_monitor.validate(path, stated).wafers == 30


@pytest.mark.parametrize("name", ["CONTROL", "Spec", "Upper", "LimitU"])
def test_a_wafer_with_a_time_and_a_tool_may_be_named_like_a_limit(tmp_path, name):
    assert read(saved(tmp_path, [HEADER, *ROWS, ROWS[-1].replace(",04,", f",{name},")]))[0].height == 13

"""CSV and xlsx as tools, spreadsheets and people save them."""

import os
from datetime import datetime

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from logs_fixtures import BASE, assert_reads_as, line, profile, read

import hcm_monitor
from hcm_monitor.errors import HcmError
from hcm_monitor.profile import FileSettings
from hcm_monitor.readers import text as text_reader
from hcm_monitor.readers import workbook
from hcm_monitor.readers.cells import NumberReader
from hcm_monitor.readers.times import TimeReader

SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def csv(frame=None, **options):
    frame = line() if frame is None else frame
    options.setdefault("datetime_format", "%Y-%m-%d %H:%M:%S")
    return frame.write_csv(**options)


def saved(tmp_path, content, name="night.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def after_header(extra):
    return csv().replace("\n", f"\n{extra}\n", 1)


ORDINARY = {
    "utf-8 mark": csv().encode("utf-8-sig"),
    "utf-16 tabs": csv(separator="\t").encode("utf-16"),
    "utf-16 unmarked": csv().encode("utf-16-le"),
    "utf-16 unmarked, big end first": csv().encode("utf-16-be"),
    "utf-16, a title of four-byte signs": ("😀" * 1100 + "\n" + csv()).encode("utf-16"),
    "utf-32": csv().encode("utf-32"),
    "cr": csv(line_terminator="\r"),
    "crlf, none at the end": csv(line_terminator="\r\n").strip(),
    "german": "sep=;\n" + csv(separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M"),
    "quoted commas": csv(decimal_comma=True, quote_style="always"),
    "thousands": csv(line().with_columns(pl.col("s_1").map_elements("{:,.2f}".format, pl.String))),
    "titles": "Polisher 3, night shift\nwafer,all\n\n" + csv(),
    "units": after_header(",,,,kPa,1/min,µm,µm"),
    "dashes for units": after_header(",,,,-,-,-,-"),
    "blank rows": after_header("\n,,,,,,,\n , ,,,,,,"),
    "totals and footer": csv() + "Total,,,,18000,0.1,9300,9300\nExported by the MES",
    "two exports joined": csv(line().head(5)) + csv(line().tail(7)),
    "spaces": csv(quote_style="non_numeric").replace(",", ", "),
    "trailing delimiter": csv(line_terminator=",\n").replace(",\n", "\n", 1),
    "american": csv(datetime_format="%m/%d/%y %I:%M %p"),
    "month names": csv(datetime_format="%b-%d-%Y %I:%M:%S%.3f %p"),
    "utc": csv(datetime_format="%Y-%m-%dT%H:%M:%SZ"),
    "epoch": csv(line().with_columns(pl.col("at").dt.epoch("ms"))),
}


@pytest.mark.parametrize("content", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_file_reads_as_a_clean_one(tmp_path, content):
    assert_reads_as(saved(tmp_path, content, "NIGHT.CSV").parent, line())


def test_chunks_do_not_cut_a_quoted_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(text_reader, "CHUNK_CHARACTERS", 150)
    assert_reads_as(saved(tmp_path, csv(line().with_columns(note=pl.lit('two\nlines, "quoted"')))), line())


def test_ids_keep_their_spelling(tmp_path):
    lots = ["00123", "0123", "12345.10", "12345.1", "1E5", "NA"]
    table, _ = read(saved(tmp_path, csv(line(6, 1).with_columns(lot=pl.Series(lots)))))
    assert table["lot"].to_list() == lots


def test_cells_that_are_no_numbers_are_missing_and_counted(tmp_path):
    cells = ["1"] * 150 + ["2.5", "N/A", "#DIV/0!", "<0.1"]
    table, account = read(saved(tmp_path, csv(line(154, 1).with_columns(s_1=pl.Series(cells)))))
    assert table["s_1"].tail(4).to_list() == [2.5, None, None, None]
    assert "s_1, treated as missing: 1, such as '<0.1'" in account.notes[0]


@pytest.mark.parametrize(
    ("changes", "message", "remedy", "column", "value"),
    [
        ({"at": "03/04/2026"}, "date_order", {"date_order": "day_first"}, "time", datetime(2026, 4, 3)),
        ({"at": "2026 day 93"}, "time_format", {"time_format": "%Y day %j"}, "time", datetime(2026, 4, 3)),
        ({"s_1": "1,234"}, "decimal", {"decimal": ","}, "s_1", 1.234),
        ({"s_1": "1,234"}, "decimal", {"decimal": "."}, "s_1", 1234),
    ],
)
def test_an_ambiguous_column_asks_for_its_format(tmp_path, changes, message, remedy, column, value):
    rows = line(1, 2).with_columns(s_2=1, thk_1=1, thk_2=1)
    rows = rows.with_columns(pl.lit(cell).alias(name) for name, cell in changes.items())
    path = saved(tmp_path, csv(rows))
    with pytest.raises(HcmError, match=rf"night\.csv: Column '{next(iter(changes))}'.*{message}"):
        read(path)
    assert read(path, profile(files=remedy))[0][column][0] == value


LEGACY = {"cp1252": "Dicke µm", "cp949": "온도", "cp932": "膜厚", "gbk": "厚度", "cp950": "壓力"}


@pytest.mark.parametrize(("encoding", "name"), [*LEGACY.items(), ("cp1252", "Temp °C")])
@pytest.mark.parametrize("notes", [0, 20], ids=["few such letters", "many"])
def test_the_profile_confirms_an_encoding(tmp_path, encoding, name, notes):
    rows = line().rename({"s_1": name}).with_columns(note=pl.lit(name * notes))
    path = saved(tmp_path, csv(rows).encode(encoding))
    assert read(path, profile(inputs=[name]))[0][name].equals(line()["s_1"])


@pytest.mark.parametrize(("encoding", "tool"), LEGACY.items())
@pytest.mark.parametrize("first_row", [0, 399], ids=["in every row", "in the last row"])
def test_an_encoding_that_nothing_confirms_is_asked_for(tmp_path, encoding, tool, first_row):
    tools = pl.when(pl.int_range(pl.len()) >= first_row).then(pl.lit(tool)).otherwise("tool")
    text = csv(line(100).with_columns(tool=tools))
    with pytest.raises(HcmError, match="encoding"):
        read(saved(tmp_path, text.encode(encoding)))
    for saved_as in (encoding, "utf-8", "utf-16"):  # Unicode goes before what is stated
        path = saved(tmp_path, text.encode(saved_as))
        assert read(path, profile(files={"encoding": encoding}))[0]["tool"][-1] == tool


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (csv()[:-25], "last line is cut"),
        (csv().replace("T1", '"T1', 1), "quote"),
        (csv().replace("s_2", "S_1 "), "2 columns have the name"),
        (csv(line().with_columns(s_1=pl.lit("12 kPa"))), "'s_1' should hold numbers"),
        (csv(line(1, 2).with_columns(s_1=pl.Series(["1,5", "2.5"]))), "mixes decimal"),
        (("Recipe,A\nSlot,1\nMean,5\n" + csv()) * 2, "not a table"),
        (bytes(range(256)) * 40, "not a Parquet, xlsx or text"),
        (bytes(5000), "not a Parquet, xlsx or text"),
        (csv(line().with_columns(note=pl.lit("ö"))).encode()[:-2], "not valid utf-8"),
    ],
    ids=range(9),
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(HcmError, match=rf"night\.csv: .*{message}"):
        read(saved(tmp_path, content))


def test_a_line_with_a_cell_too_many_is_not_used(tmp_path):
    table, _ = read(saved(tmp_path, csv().replace("T0,", "T0,7,", 1)))
    assert table["problem"].to_list() == ["more cells than the header"] + [None] * 11


def test_a_fresh_file_without_a_line_end_waits(tmp_path):
    path = saved(tmp_path, csv()[:-2])
    assert read([path, line()], skip_incomplete=True)[1].incomplete == [str(path)]
    os.utime(path, (0, 0))
    assert read(path, skip_incomplete=True)[1].incomplete == []


def test_a_workbook_keeps_small_numbers_late_text_and_ids(tmp_path):
    clean = line(120, 1).with_columns(s_2=pl.col("s_2") * 1e-12)
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("Notes").write_row(0, 0, ["Night", "shift"])
        sheet = book.add_worksheet("Data")
        sheet.write(0, 0, "Title")
        for at, row in enumerate([clean.columns, *clean.rows()], 2):
            sheet.write_row(at, 1, row)
        sheet.write_string(120, 5, f" {clean['s_1'][117]} ")
    table, _ = read(tmp_path, profile(files={"decimal": ","}))
    assert table.drop("s_2").equals(read(clean)[0].drop("s_2"))
    assert table["s_2"].to_list() == pytest.approx(clean["s_2"].to_list(), rel=1e-14, abs=0)


def test_two_sheets_that_fit_need_a_choice(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        line().write_excel(book, "Monday")
        line(seed=1).write_excel(book, "Tuesday")
    with pytest.raises(HcmError, match="Monday, Tuesday"):
        read(tmp_path)
    assert_reads_as(tmp_path, line(seed=1), profile(files={"sheet": "tuesday"}))


def test_a_huge_or_broken_workbook_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.xlsx"
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("XFD1000000", 1)
    with pytest.raises(HcmError, match="XFD1000000"):
        read(path)
    with pytest.raises(HcmError, match="cut short"):
        read(saved(tmp_path, path.read_bytes()[:900], "b.xlsx"))
    monkeypatch.setattr(workbook, "MAX_UNPACKED", 100)
    with pytest.raises(HcmError, match="unpacks to"):
        read(path)


def test_a_file_name_or_a_row_can_be_the_wafer(tmp_path):
    path = saved(tmp_path, csv(line(1, 1).drop("lot", "wafer")), "W17.csv")
    for name, wafer in (("(file)", "W17"), ("(row)", "W17:1")):
        assert read(path, profile(columns={"wafer": name}))[0].row(0)[:2] == (wafer, wafer)


@SEEDED
@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_grouping(cents, marks):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    parsed = NumberReader(None, text_file=True).read_one(pl.Series(cells), "a")
    assert (parsed.values.to_list(), len(parsed.unreadable)) == ([cent / 100 for cent in cents], 0)


@SEEDED
@given(
    st.lists(st.datetimes(datetime(1990, 1, 1), datetime(2060, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%a, %d %B %Y %H:%M:%S", "%Y%m%d%H%M%S"]),
)
def test_a_time_is_read_right_or_asked_about(times, written):
    times = [time.replace(microsecond=0) for time in times]
    cells = pl.Series([time.strftime(written) for time in times])
    try:
        found = TimeReader(FileSettings()).read(cells, "at").values
    except HcmError:
        assert "/" in written and all(time.day <= 12 for time in times)
    else:
        assert found.to_list() == times


@settings(SEEDED, max_examples=120)
@given(
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 30), st.text(',;"\n\r.-e9 #é\0\t:/', max_size=4)))
)
def test_a_damaged_file_gives_wafers_or_a_message(tmp_path_factory, edits):
    text = csv()
    for at, cut, new in edits[:4]:
        text = text[:at] + new + text[at + cut :]
    try:
        read(saved(tmp_path_factory.mktemp("damaged"), text), profile(inputs=BASE["inputs"]))
    except HcmError as error:
        assert error.remedy


@pytest.mark.parametrize("space", ["\u00a0", "\u00a0 ", "\u3000", " \u200b"])
def test_a_pasted_space_makes_no_other_tool(space):
    clean = line().with_columns(tool="Line " + pl.col("tool"))
    pasted = pl.when(pl.col("wafer") == "02").then(pl.col("tool").str.replace(" ", space))
    assert_reads_as(clean.with_columns(pasted.otherwise("tool")), clean)


@pytest.fixture(scope="module")
def model_with_spaced_tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spaced") / "model"
    rows = line(8).with_columns(pl.col("tool").replace({"T0": "Line 1", "T1": "Line\u30002"}))
    hcm_monitor.train(rows, profile=BASE | {"training": {"steps": 10, "width": 8}}, model=folder)
    return folder


@pytest.mark.parametrize("history", [None, "history"])
@pytest.mark.parametrize(("trained", "pasted"), [("Line 1", "Line\u00a0 1"), ("Line\u30002", "Line 2")])
def test_a_tool_keeps_the_spelling_that_it_was_trained_on(
    model_with_spaced_tools, tmp_path, trained, pasted, history
):
    night = line(1).with_columns(lot=pl.lit("N"), tool=pl.lit(pasted))
    folders = {"model": model_with_spaced_tools, "history": history and tmp_path / history}
    result = hcm_monitor.score(night, out=tmp_path / "run", report=False, **folders)
    assert (set(result.wafers()["tool"]), result.record.incidents) == ({trained}, [])
    assert set(hcm_monitor.load(model_with_spaced_tools).predict(night)["tool"]) == {trained}


@pytest.mark.parametrize("lots", [2, 100])
def test_rows_above_a_second_header_with_one_more_column_are_not_lost(tmp_path, lots):
    table = line(lots=lots)
    path = tmp_path / "grown.csv"
    path.write_text(table.head(-4).drop("thk_2").write_csv() + table.tail(4).write_csv())
    found, account = read(path)
    assert found["problem"].null_count() == table.height - 4
    assert account.set_aside["more cells than the header"] == 4

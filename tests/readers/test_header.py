"""The header is the row that fits the rows below it, whatever stands above."""

import pytest
import xlsxwriter
from logs_fixtures import assert_reads_as, line

from hcm_monitor import init, validate
from hcm_monitor.errors import HcmError

TABLE = [row.split(",") for row in line().write_csv().splitlines()]
NAMES = TABLE[0]
PREAMBLES = {
    "settings": [["Operator", "Kim"], *([f"gain_{n}", f"{n}.5"] for n in range(400))],
    "prose": [["Written by the tool at the end of each shift."]] * 700,
    "legend": [["no", "name", "unit"], *([str(n), name, "mm"] for n, name in enumerate(NAMES))],
    "legend of words": [list("abcdefghij"), *([name, *"klmnopqrs"] for name in NAMES)],
    "long legend": [
        [*"abcdefghijkl"],
        *([name, *"123456789", "x", "y"] for name in [*NAMES, *map(str, range(350))]),
    ],
    "channels": [list("abcdefgh"), ["", *"1234567"], ["", *["CTRL"] * 7]],
}


def written(path, rows, delimiter):
    if delimiter != "xlsx":
        path.write_text("".join(delimiter.join(row) + "\n" for row in rows))
        return path
    with xlsxwriter.Workbook(path, {"strings_to_numbers": True}) as book:
        sheet = book.add_worksheet()
        for at, row in enumerate(rows):
            sheet.write_row(at, 0, row)
    return path


@pytest.mark.parametrize("delimiter", [",", " ", "xlsx"])
@pytest.mark.parametrize("preamble", PREAMBLES)
def test_nothing_above_the_table_is_taken_for_its_header(tmp_path, preamble, delimiter):
    drafted = init(written(tmp_path / "log", PREAMBLES[preamble] + TABLE, delimiter), "thk_*")
    assert (drafted.wafers, drafted.inputs[:2]) == (12, ["s_1", "s_2"])


@pytest.mark.parametrize("above", ["gain,1.5\n", "gain:  1.5\n", "Col 1: Wafer number\n", "one, two\n"])
@pytest.mark.parametrize("delimiter", ["\t", " "])
def test_a_preamble_may_be_split_in_another_way(tmp_path, above, delimiter):
    path = written(tmp_path / "log.txt", [[above * 320], *TABLE], delimiter)
    assert_reads_as(path, line())
    assert init(path, "thk_*").wafers == 12


@pytest.mark.parametrize(
    "below",
    [
        [[], ["bin", "count"], *([str(n), "7"] for n in range(400))],
        [[], list("abcdefghijkl"), list("123456789123")],
    ],
)
def test_a_table_below_does_not_take_the_place_of_the_first(tmp_path, below):
    assert init(written(tmp_path / "log.csv", TABLE + below, ","), "thk_*").inputs[:2] == ["s_1", "s_2"]


def test_a_controllers_log_has_its_names_among_other_rows_and_unused_channels(tmp_path):
    top = "Logger 2\n2026/05/04\t09:00:00\t3\n\tA\tB\tC\tD\n\t1\t1\t1\t1\n\tHeat\tFlow\tGap\tLoad\n"
    for wafer in (1, 2):
        rows = [f"2026/05/04_0{wafer}:00:{n:02}\t{20 + n}\t{n % 3}\t1\t0\t-\t-\t-\t-\n" for n in range(30)]
        (tmp_path / f"W{wafer}.txt").write_text(top + "".join(rows))
    drafted = init(tmp_path, "Heat")
    assert (drafted.wafers, drafted.targets) == (2, {"Heat": ["Heat_mean"]})
    found = validate(tmp_path, drafted.profile)
    assert (found.wafers, found.account.rows_used) == (2, 60)


@pytest.mark.parametrize("delimiter", [",", "xlsx"])
def test_a_header_past_the_limit_is_refused(tmp_path, delimiter):
    path = written(tmp_path / "log", [["A note"]] * 5000 + TABLE, delimiter)
    with pytest.raises(HcmError, match=r"log: No header .* 5,000 rows"):
        init(path, "thk_*")

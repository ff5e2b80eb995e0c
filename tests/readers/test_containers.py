"""What a table may come wrapped in: compression, aligned text, workbooks, Parquet's rarer types, Delta."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import tempfile
import uuid
import zipfile
from datetime import datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest
import xlsxwriter
from deltalake import DeltaTable, write_deltalake
from logs_fixtures import BASE, assert_reads_as, line, profile, read

import hcm_monitor
from hcm_monitor.errors import HcmError
from hcm_monitor.readers import formats

CSV = line().write_csv().encode()


def zipped(*contents):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"day{number}.csv", content)
    return packed.getvalue()


def tarred(content):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("day.csv"), io.BytesIO(content))
    return packed.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_whole_or_not_at_all(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = tmp_path / f"day.csv.{suffix}"
    path.write_bytes(PACKERS[suffix](CSV))
    assert_reads_as(tmp_path, line())
    with monkeypatch.context() as lowered, pytest.raises(HcmError, match="unpacks to more than 100 bytes"):
        lowered.setattr(formats, "MAX_UNPACKED", 100)
        read(path)
    path.write_bytes(path.read_bytes()[:-30])
    assert read([path, line()], skip_incomplete=True)[1].incomplete == [str(path)]
    assert list(tmp_path.iterdir()) == [path]


def test_a_compressed_file_is_known_by_its_bytes(tmp_path):
    (tmp_path / "day.csv.gz").write_bytes(bz2.compress(CSV))
    assert_reads_as(tmp_path, line())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bz2.compress(b"0" * 1_000_000) * 500, "1,000 times its size"),
        (gzip.compress(b"0" * 1_000_000) * 2000, "Going by its start.* 1,000,000,000 bytes"),
        (zipped(CSV, CSV), "holds 2 files"),
        (tarred(CSV), "tar archive"),
        (gzip.compress(gzip.compress(CSV)), "compressed twice"),
        (line().write_ipc(None).getvalue(), "Arrow file"),
        (pa.compress(CSV, "lz4", asbytes=True), "LZ4 archive"),
        (b"<html><table><tr><td>wafer</td></tr></table></html>", "HTML file"),
        (b"lot wafer s_1\n1 L00 01 5\n2 L00 02 6\n", "row names"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "day.csv.gz").write_bytes(content)
    with pytest.raises(HcmError, match=rf"day\.csv\.gz: .*{message}"):
        read(tmp_path)


def printed(frame, cell):
    rows = [frame.columns, *frame.rows()]
    return "".join(
        " ".join(cell.format("" if each is None else str(each)) for each in row) + "\n" for row in rows
    )


@pytest.mark.parametrize("cell", ["{}", '"{}"', "{:>22}", "{:<22}"])
def test_columns_may_be_kept_apart_by_spaces(tmp_path, cell):
    (tmp_path / "a.txt").write_text(f"Polisher 3, night shift\n\n{printed(line(), cell)}\nEnd of report\n")
    assert_reads_as(tmp_path, line())
    assert hcm_monitor.init(tmp_path, target="thk_*").profile.inputs


@pytest.mark.parametrize(
    ("title", "cell"),
    [("a b c d e f g h\n", "{:>22}"), ("a b c d e f g h\n\n", "{}"), ("a b c d e f g h i j\n", "{}")],
)
def test_a_title_is_no_header_whatever_its_number_of_words(tmp_path, title, cell):
    (tmp_path / "a.txt").write_text(title + printed(line(), cell))
    assert hcm_monitor.init(tmp_path, target="thk_*").wafers == 12


def test_an_empty_cell_among_spaces_is_placed_or_refused(tmp_path):
    clean = line().with_columns(s_1=pl.when(pl.col("wafer") != "02").then("s_1"))
    (tmp_path / "a.txt").write_text(printed(clean, "{:>22}"))
    assert_reads_as(tmp_path, clean)
    (tmp_path / "a.txt").write_text(printed(clean, "{}"))
    with pytest.raises(HcmError, match=r"'L00 02 .*lacks a cell"):
        read(tmp_path)


def workbook(path, frame):
    """Its table starts at C2 of the second sheet."""
    book = xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"})
    book.add_worksheet("Notes").merge_range("C3:C9", "Night shift")
    sheet = book.add_worksheet("Data")
    for at, row in enumerate([frame.columns, *frame.rows()], 1):
        sheet.write_row(at, 2, row)
    return book, sheet


def test_a_merged_cell_holds_for_all_its_rows(tmp_path):
    only_first = pl.when(pl.col("wafer") == "01").then(pl.col("lot", "tool"))
    book, sheet = workbook(tmp_path / "a.xlsx", line().with_columns(only_first))
    for lot in range(3):
        top = 2 + 4 * lot
        sheet.merge_range(top, 2, top + 3, 2, f"L0{lot}")
        sheet.merge_range(top, 5, top + 3, 5, f"T{lot % 2}")
    book.close()
    assert_reads_as(tmp_path, line())


def test_excels_errors_are_missing_and_its_durations_are_seconds(tmp_path):
    book, sheet = workbook(tmp_path / "a.xlsx", line(1, 2))
    sheet.write_formula("G3", "=A1", None, "#SPILL!")
    sheet.write_column("H3", [1.0625, 0.03125], book.add_format({"num_format": "[h]:mm:ss"}))
    sheet.write_column("I3", [0.25, 0.5], book.add_format({"num_format": "h:mm:ss"}))
    book.close()
    table, account = read(tmp_path)
    assert table["s_1"].is_null().to_list() == [True, False]
    assert table.select("s_2", "thk_1").rows() == [(91800, 21600), (2700, 43200)]
    assert account.notes == []
    assert "1 days" not in hcm_monitor.init(tmp_path, target="thk_2").text


def test_errors_and_durations_in_text():
    rows = line(1, 4).with_columns(s_1=pl.Series(["#SPILL!", "#WERT!", "#####", "25:30:00"]))
    table, account = read(rows)
    assert (table["s_1"].to_list(), account.notes) == ([None, None, None, 91800], [])


@pytest.mark.parametrize("scoring", [True, False])
@pytest.mark.parametrize(
    "status", ["[-10722] PINET: Timeout", "Bad Input", "Error 12", "0x80320000", "I/O Timeout"]
)
def test_a_historians_status_is_a_missing_reading(status, scoring):
    table, account = read(line().with_columns(s_1=pl.lit(status)), scoring=scoring)
    assert table["s_1"].count() == 0
    assert status in account.notes[0]


def test_a_status_does_not_hide_a_column_with_units():
    with pytest.raises(HcmError, match="'12 kPa'"):
        read(line(1, 2).with_columns(s_1=pl.Series(["Bad Input", "12 kPa"])), scoring=True)


def test_a_flipped_bit_under_a_checksum_is_refused(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(
        line().to_arrow(), path, write_page_checksum=True, compression="none", write_statistics=False
    )
    content = bytearray(path.read_bytes())
    content[content.index(line()["thk_1"].to_numpy()[:1].tobytes()) + 5] ^= 1
    path.write_bytes(content)
    with pytest.raises(HcmError, match=r"damaged.*checksum"):
        read(path)


@pytest.mark.parametrize(
    ("zone", "store_schema", "hour"), [("UTC", False, 17), ("UTC", True, 17), (None, True, 8)]
)
def test_int96_is_an_instant_unless_its_writer_says_otherwise(tmp_path, zone, store_schema, hour):
    table = line(1, 1).with_columns(pl.col("at").dt.replace_time_zone(zone)).to_arrow()
    pq.write_table(
        table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=store_schema
    )
    times = read(tmp_path, profile(files={"time_zone": "Asia/Seoul"}))[0]["time"]
    assert times[0] == datetime(2026, 3, 14, hour, 30)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pa.array([Decimal("1.00")], pa.decimal32(5, 2)), "1"),
        (pa.array([Decimal("10.00")], pa.decimal64(12, 2)), "10"),
        (pa.array([Decimal("1.00")], pa.decimal256(50, 2)), "1"),
        (pa.array([uuid.UUID(int=255).bytes], pa.uuid()), str(uuid.UUID(int=255))),
    ],
)
def test_ids_of_rarer_types_read_as_people_write_them(tmp_path, ids, expected):
    pq.write_table(line(1, 1).drop("wafer").to_arrow().append_column("wafer", ids), tmp_path / "a.parquet")
    assert read(tmp_path)[0]["wafer"][0] == expected


class KeysInTheClear(encryption.KmsClient):
    def wrap_key(self, key_bytes, master_key_identifier):
        return key_bytes.hex()


@pytest.mark.parametrize("plaintext_footer", [True, False])
def test_encrypted_parquet_is_called_encrypted(tmp_path, plaintext_footer):
    keys = encryption.EncryptionConfiguration(
        "a", column_keys={"b": ["s_1"]}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda _: KeysInTheClear())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), keys)
    pq.write_table(line().to_arrow(), tmp_path / "a.parquet", encryption_properties=properties)
    with pytest.raises(HcmError, match=r"a\.parquet: This is an encrypted Parquet file"):
        read(tmp_path, skip_incomplete=True)


def test_a_delta_table_gives_its_live_rows(tmp_path, monkeypatch):
    folder = tmp_path / "lake" / "polish runs"
    write_deltalake(folder, line(), partition_by="tool")
    DeltaTable(folder).delete("lot = 'L00'")
    DeltaTable(folder).update({"s_1": "5.0"}, predicate="lot = 'L01'")
    from_a_shell = [list(folder.glob(pattern)) for pattern in ("tool=*", "tool=*/*.parquet")]
    for sources in (folder, folder.parent, folder / "*" / "*.parquet", *from_a_shell):
        table, account = read(sources)
        assert (sorted(set(table["lot"])), account.rows_read) == (["L01", "L02"], 8)
        assert set(table.filter(lot="L01").select("tool", "s_1").rows()) == {("T1", 5)}
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(HcmError, match="extra `delta`"):
        read(folder)


def test_a_delta_tables_partitions_come_from_its_log_whatever_its_folders_are_called(tmp_path):
    write_deltalake(tmp_path, line().head(8), partition_by="tool")
    (log,) = (tmp_path / "_delta_log").glob("*.json")
    for tool, prefix in {"T0": "k3", "T1": "Zq"}.items():
        (tmp_path / f"tool={tool}").rename(tmp_path / prefix)
        log.write_text(log.read_text().replace(f"tool={tool}/", f"{prefix}/"))
    assert sorted(read(tmp_path)[0].rows()) == read(line().head(8))[0].rows()
    assert hcm_monitor.init(tmp_path, target="thk_*").columns["context"] == ["tool"]
    write_deltalake(tmp_path, line().tail(4), partition_by="tool", mode="append")
    assert sorted(read(tmp_path)[0].rows()) == read(line())[0].rows()


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_delta_log/x", "Delta"),
    ],
)
def test_a_table_whose_log_cannot_be_read_is_refused(tmp_path, marker, name):
    for path in (tmp_path / marker, tmp_path / "data" / "a.parquet"):
        path.parent.mkdir()
        line().write_parquet(path)
    with pytest.raises(HcmError, match=f"{name} table"):
        hcm_monitor.validate(tmp_path / "data", BASE)

"""What a workbook's XML says and its reader does not: merged cells, and Excel's newer errors."""

import io
import re
import zipfile
from dataclasses import dataclass
from xml.etree import ElementTree

_MERGED = rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"'
_ERROR_VALUE = rb"(<(?:\w+:)?v>)#[^<\s]+[!?]<"


@dataclass(frozen=True)
class MergedRows:
    """Counted from 0. The value is in the first row."""

    column: int
    rows: range


def column_number(letters: str) -> int:
    """A is 1, Z is 26 and AA is 27."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def merged_rows(content: bytes, sheet: str) -> list[MergedRows]:
    """None are found in the older format, which has no XML."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            xml = archive.read(_part_name(archive, sheet))
    except (zipfile.BadZipFile, KeyError, ElementTree.ParseError):
        return []
    after_cells = xml[xml.rfind(b"sheetData>") :]
    merges = []
    for letters, first, last in re.findall(_MERGED, after_cells):
        rows = range(int(first) - 1, int(last))
        if len(rows) > 1:
            merges.append(MergedRows(column_number(letters.decode()) - 1, rows))
    return merges


def _part_name(archive: zipfile.ZipFile, sheet: str) -> str:
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    sheets = {each.get("name"): each.attrib for each in book.iterfind(".//{*}sheet")}
    link = next((value for key, value in sheets[sheet].items() if key.endswith("}id")), None)
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.get("Target", "") for each in links}[link]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def with_plain_errors(content: bytes) -> bytes:
    """The workbook with #N/A for errors such as #SPILL!, at which its reader gives up."""
    mended = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(mended, "w") as copy:
        for name in archive.namelist():
            copy.writestr(name, re.sub(_ERROR_VALUE, rb"\1#N/A<", archive.read(name)))
    return mended.getvalue()

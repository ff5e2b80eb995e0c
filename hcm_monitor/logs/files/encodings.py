"""Which encodings a text file's bytes allow."""

import codecs
from pathlib import Path

from hcm_monitor.errors import HcmError, SettingError

REMEDY = "Save it as UTF-8, or state it in the profile, as in `files: {encoding: cp949}`."
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LEGACY = ("cp1252", "cp949", "cp932", "gbk", "cp950")  # Western, Korean, Japanese and both Chinese
_START_BYTES = 4096
_BLOCK_BYTES = 1 << 20
_MAX_STRAY_ZEROS = 4  # with more zero bytes at its start, a file is binary


def possible_encodings(path: Path, stated: str | None) -> list[str]:
    """A byte-order mark or valid UTF-8 settles it, since neither happens by accident."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return [encoding]
    if utf16 := _unmarked_utf16(start):
        return [utf16]
    if start.count(0) > _MAX_STRAY_ZEROS:
        cause = "This is not a Parquet, xlsx or text file."
        raise HcmError(cause, "Export the table in one of those formats.")
    if _decodes(path, "utf-8"):
        return ["utf-8"]
    if stated:
        return [stated]
    fitting = [encoding for encoding in _LEGACY if _decodes(path, encoding)]
    if not fitting:
        raise SettingError("The file's encoding is not recognised.", REMEDY)
    return fitting


def _unmarked_utf16(start: bytes) -> str | None:
    """In UTF-16 each digit and Latin letter has a zero byte, always on the same side."""
    zeros_before = start[0::2].count(0)
    zeros_after = start[1::2].count(0)
    fewer, more = sorted([zeros_before, zeros_after])
    frequent = more > len(start) // 8
    one_sided = more > 4 * fewer
    if not (frequent and one_sided):
        return None
    return "utf-16-le" if zeros_after > zeros_before else "utf-16-be"


def _decodes(path: Path, encoding: str) -> bool:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                decoder.decode(block)
    except UnicodeDecodeError:
        return False
    return True

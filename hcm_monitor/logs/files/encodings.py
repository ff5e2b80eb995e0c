"""Which encodings a text file's bytes allow."""

import codecs
from pathlib import Path

from hcm_monitor.errors import HcmError

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LEGACY = ("cp1252", "cp949", "cp932", "gbk", "cp950")
REMEDY = "Save it as UTF-8, or state it in the profile, as in `files: {encoding: cp949}`."


def possible_encodings(path: Path, stated: str | None) -> list[str]:
    """A byte-order mark or valid UTF-8 settles it, since neither happens by accident."""
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return [encoding]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 8, 4 * min(even, odd)):
        return ["utf-16-le" if odd > even else "utf-16-be"]
    if even + odd > 4:
        raise HcmError(
            "This is not a Parquet, xlsx or text file.", "Export the table in one of those formats."
        )
    if _decodes(path, "utf-8"):
        return ["utf-8"]
    if fitting := [stated] if stated else [encoding for encoding in _LEGACY if _decodes(path, encoding)]:
        return fitting
    raise HcmError("The file's encoding is not recognised.", REMEDY)


def _decodes(path: Path, encoding: str) -> bool:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                decoder.decode(block)
    except UnicodeDecodeError:
        return False
    return True

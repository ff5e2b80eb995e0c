"""Which encoding to draft for text files whose bytes fit several."""

import re
from collections.abc import Mapping, Sequence

from hcm_monitor.logs.files.raw import RawTable
from hcm_monitor.logs.names import matches

SAMPLE_ROWS = 50  # looked at only if the header is plain ASCII

# Each standard puts its everyday characters first, and text in the wrong encoding strays outside them.
_EVERYDAY = {
    "cp949": ("euc_kr", b"\xb0\xa1", b"\xc8\xfe"),  # the Hangul of KS X 1001
    "cp932": ("cp932", b"\x81\x40", b"\x98\x72"),  # kana, and the kanji of level 1
    "gbk": ("gb2312", b"\xb0\xa1", b"\xd7\xf9"),  # the hanzi of level 1
    "cp950": ("big5", b"\xa4\x40", b"\xc6\x7e"),  # the frequently used hanzi
}
_UNIT_SIGNS = "℃°μ±Å㎛㎜（）"  # everyday too, wherever a standard has them
_WESTERN_WORD = (
    r"(?<![^\x00-\x7f])[À-ÿµ°±²³·–€]{1,2}(?![^\x00-\x7f])"  # no language has three accents in a row
)
_NOT_ASCII = r"[^\x00-\x7f]"


class EncodingGuess:
    """A profile has one encoding, so the first choice holds for every later file that it fits."""

    def __init__(self, targets: Sequence[str] = (), chosen: str | None = None) -> None:
        self.targets = targets
        self.chosen = chosen
        self.is_confirmed = False

    def choose(self, readings: Mapping[str, RawTable]) -> str:
        """`readings` has the file as each encoding reads it, the commonest encoding first."""
        with_target = {encoding: table for encoding, table in readings.items() if self._has_target(table)}
        if len(with_target) == 1:
            self.is_confirmed = True
        possible = with_target or readings
        if self.chosen is None or self.chosen not in possible:
            self.chosen = max(possible, key=lambda encoding: _everyday_share(possible[encoding], encoding))
        return self.chosen

    def _has_target(self, table: RawTable) -> bool:
        return any(matches(target, name) for target in self.targets for name in table.header)


def _everyday_share(table: RawTable, encoding: str) -> float:
    """Of the characters beyond ASCII."""
    text = " ".join(table.header)
    if text.isascii():
        for batch in table.batches(range(len(table.header))):
            text = " ".join(str(cell) for row in batch.head(SAMPLE_ROWS).rows() for cell in row)
            break
    foreign = re.findall(_NOT_ASCII, text)
    if encoding in _EVERYDAY:
        everyday = sum(_is_everyday(character, encoding) for character in foreign)
    else:
        everyday = len("".join(re.findall(_WESTERN_WORD, text)))
    return everyday / max(1, len(foreign))


def _is_everyday(character: str, encoding: str) -> bool:
    standard, first, last = _EVERYDAY[encoding]
    code = character.encode(standard, errors="ignore")
    return character in _UNIT_SIGNS or (len(code) == len(first) and first <= code <= last)

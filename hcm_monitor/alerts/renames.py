"""The likely new name of a column that has gone."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from hcm_monitor.profile import fold

_ALIKE = 0.75  # difflib's ratio, from which one name is taken for another's new spelling
MOST_RENAMES = 3


@dataclass(frozen=True)
class NewColumns:
    unread_in_training: Collection[str] | None  # None for a model that did not record them

    @cached_property
    def old(self) -> set[str]:
        return {fold(name) for name in self.unread_in_training or ()}

    def among(self, unread: Sequence[str]) -> list[str]:
        return [name for name in unread if fold(name) not in self.old]

    def likeliest(self, name: str, unread: Sequence[str]) -> str | None:
        spelled = {fold(other): other for other in self.among(unread)}
        longer = [other for other in spelled if fold(name) in other]
        close = difflib.get_close_matches(fold(name), longer, n=1, cutoff=0)
        close = close or difflib.get_close_matches(fold(name), spelled, n=1, cutoff=_ALIKE)
        return spelled[close[0]] if close else None

    def advice(self, gone: Sequence[str], unread: Sequence[str]) -> str:
        """A sentence with a space before it, or nothing."""
        renames = {name: self.likeliest(name, unread) for name in gone[:MOST_RENAMES]}
        new = self.among(unread)
        if len(gone) == len(new) == 1 and self.unread_in_training is not None:
            renames = {gone[0]: new[0]}
        aliases = ", ".join(f"{name}: [{other}]" for name, other in renames.items() if other)
        if not aliases:
            return ""
        return (
            f" If it was renamed, add `aliases: {{{aliases}}}` to the profile, and run `calibrate --profile`."
        )

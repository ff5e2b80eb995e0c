"""The site's folder: what it holds, and how much of that a refresh can keep."""

import hashlib
import json
import shutil
from dataclasses import dataclass, field, fields
from pathlib import Path

import polars as pl

from hcm_monitor import __version__
from hcm_monitor.errors import HcmError
from hcm_monitor.history.lookup.known_line import KnownLine
from hcm_monitor.history.runs import History
from hcm_monitor.history.stored_state import NightRecord
from hcm_monitor.reporting.display import decimals_for
from hcm_monitor.storage.documents import read_record, to_json, write_json
from hcm_monitor.storage.folders import MARKERS
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.trending.digest import LAYOUT, Digest


@dataclass(frozen=True, kw_only=True)
class Edition:
    """trends.json: the nights that the site has taken in. It is written last."""

    settings: str = ""  # a hash of all else that the digest and the search depend on
    nights: list[NightRecord] = field(default_factory=list)

    @property
    def last_run(self) -> int:
        return self.nights[-1].run if self.nights else 0


def settings_of(line: KnownLine) -> str:
    profile = line.profile.model_dump(mode="json", include={"columns", "route", "measurements"})
    decimals = [decimals_for(noise) for noise in line.noise.values()]
    return hashlib.sha256(json.dumps([__version__, LAYOUT, profile, decimals]).encode()).hexdigest()


@dataclass(frozen=True)
class SiteFolder:
    path: Path

    @property
    def index(self) -> Path:
        return self.path / "index.html"

    @property
    def capability(self) -> Path:
        return self.path / "capability.csv"

    @property
    def open_lots(self) -> Path:
        return self.path / "open_lots.csv"

    def report(self, run: int) -> Path:
        return self.path / "nights" / f"{run:06}.html"

    def link_to(self, run: int) -> str | None:
        """From one of the site's pages to a report, if it has that one."""
        report = self.report(run)
        return report.relative_to(self.path).as_posix() if report.exists() else None

    def search_file(self, name: str) -> Path:
        return self.path / "lots" / f"{name}.js"

    def _table(self, name: str) -> Path:
        return self.path / ".digest" / f"{name}.parquet"

    def resume(self, history: History, settings: str) -> tuple[Edition, Digest | None]:
        """What still holds of the last refresh. The rest is cleared away."""
        edition = self._edition()
        runs = [run for run in history.runs if run <= edition.last_run]
        is_current = edition.settings == settings and runs == [night.run for night in edition.nights]
        if is_current and runs and _is_of(history, edition.nights[-1]) and (digest := self._digest()):
            return edition, digest

        nights = [night for night in edition.nights if _is_of(history, night)]
        if edition.nights and not nights:
            raise HcmError(
                "These are the pages of another history.", "Check --history, or name a new folder.", self.path
            )
        for night in set(edition.nights) - set(nights):
            self._put_aside(night)
        self.save_edition(Edition(nights=nights))
        for file in (self.search_file(""), self._table("")):
            shutil.rmtree(file.parent, ignore_errors=True)
            file.parent.mkdir(exist_ok=True)
        return Edition(settings=settings), None

    def _put_aside(self, night: NightRecord) -> None:
        """The copy of its report may be the last one that there is."""
        report = self.report(night.run)
        if report.exists():
            report.replace(report.with_name(f"{report.stem}-withdrawn-{night.day}.html"))

    def _edition(self) -> Edition:
        try:
            return read_record(self.path / MARKERS["trends"], "trends", Edition, "")
        except (FileNotFoundError, HcmError):
            return Edition()

    def _digest(self) -> Digest | None:
        """None if any of it is lost, or any part of the search."""
        try:
            tables = {each.name: scan_parquet(self._table(each.name)).collect() for each in fields(Digest)}
        except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            return None
        is_whole = all(self.search_file(part).exists() for part in tables["lots"]["part"].unique())
        return Digest(**tables) if is_whole else None

    def save_digest(self, digest: Digest) -> None:
        for name, table in digest.tables.items():
            draft = self._table("draft")
            table.write_parquet(draft, compression="lz4")
            draft.replace(self._table(name))

    def save_edition(self, edition: Edition) -> None:
        write_json(self.path / MARKERS["trends"], "trends", to_json(edition))


def _is_of(history: History, night: NightRecord) -> bool:
    """The record of an upgraded run depends on whether its run folder was still there."""
    return night.run in history.upgraded or (night.run in history.runs and history.night(night.run) == night)

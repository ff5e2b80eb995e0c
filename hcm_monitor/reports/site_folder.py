"""The files behind the site's pages: the lot sums, the search's parts, and copies of the nightly reports.

A refresh keeps what it can of them. A lot stays in the part of its first night, so few parts change.
"""

import hashlib
import json
import re
import shutil
import zlib
from collections import defaultdict
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import polars as pl

from hcm_monitor import __version__
from hcm_monitor.disposition.records import LogEntry
from hcm_monitor.errors import HcmError
from hcm_monitor.history.latest import (
    EVER_OUT,
    LOT_NUMBER,
    KnownLine,
    line_on,
    with_failures,
)
from hcm_monitor.history.records import NightRecord
from hcm_monitor.history.runs import History, report_of
from hcm_monitor.history.whole_lots import WholeLots
from hcm_monitor.profile import Profile
from hcm_monitor.reports.display import packed
from hcm_monitor.reports.lot_sums import LAYOUT, PART, LotSums, sum_lots
from hcm_monitor.reports.lot_view import LotViews, Work
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.state import entries_of
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.storage.documents import MARKERS, read_record, to_json, write_json
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.wording import decimals_for

_LINK = re.compile(r'<a data-night="(\d+)" href="[^"]*">')  # in a report, to an earlier one
_AHEAD = timedelta(days=30)  # the clock lags behind the newest wafers of a slow line
_LOTS_IN_A_PART = 200
_LOTS_AT_ONCE = 600  # in memory


@dataclass(frozen=True, kw_only=True)
class Edition:
    """trends.json: the nights that the site has taken in. It is written last."""

    settings: str = ""  # a hash of all else that the lot sums and the search depend on
    nights: list[NightRecord] = field(default_factory=list)
    stamps: dict[str, str] = field(default_factory=dict)  # by file of views: see `has_changed`
    hints: dict[str, str] = field(default_factory=dict)  # on where to look, by open lot


class SiteFolder:
    def __init__(self, path: Path, history: History, line: KnownLine) -> None:
        self.path = path
        self.history = history
        self.line = line
        self.marker = path / MARKERS["trends"]
        self.search_folder = path / "lots"
        self.sums_folder = path / ".digest"
        self.stamps: dict[str, str] = {}
        self.hints: dict[str, str] = {}
        self.parts = pl.DataFrame()  # `lot` and `part`
        profile = line.profile.model_dump(mode="json", include={"columns", "route", "measurements"})
        decimals = [decimals_for(noise) for noise in line.noise.values()]
        settings = json.dumps([__version__, LAYOUT, profile, decimals, str(history.folder)])
        self.settings = hashlib.sha256(settings.encode()).hexdigest()

    def resume(self) -> tuple[list[NightRecord], LotSums | None]:
        """Read the nights and sums of the last refresh, if they still hold. If not, clear them away."""
        try:
            edition = read_record(self.marker, "trends", Edition, "")
        except (FileNotFoundError, HcmError):
            edition = Edition()
        if self._is_current(edition) and (sums := self._read_sums()):
            self.stamps = edition.stamps
            self.hints = edition.hints
            return edition.nights, sums

        nights = [night for night in edition.nights if self._is_on_record(night)]
        if edition.nights and not nights:
            remedy = "Check --history, or name a new folder."
            raise HcmError("These are the pages of another history.", remedy, self.path)
        for night in (night for night in edition.nights if night not in nights):
            report = self.report(night.run)
            if report.exists():  # and it may be the last copy that there is
                report.replace(report.with_stem(f"{report.stem}-withdrawn-{night.day}"))
        self.save(Edition(nights=nights))
        for folder in (self.search_folder, self.sums_folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
        return [], None

    def save(self, edition: Edition) -> None:
        write_json(self.marker, "trends", to_json(edition))

    def _is_current(self, edition: Edition) -> bool:
        runs = [night.run for night in edition.nights]
        if not runs or edition.settings != self.settings:
            return False
        return runs == self.history.runs[: len(runs)] and self._is_on_record(edition.nights[-1])

    def _is_on_record(self, night: NightRecord) -> bool:
        if night.run in self.history.upgraded:  # its record depends on whether its run folder was still there
            return True
        return night.run in self.history.runs and self.history.night(night.run) == night

    def _read_sums(self) -> LotSums | None:
        """Give None if any of them is lost."""
        files = [self.sums_folder / f"{table.name}.parquet" for table in fields(LotSums)]
        try:
            return LotSums(*(scan_parquet(file).collect() for file in files))
        except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            return None

    def renew(
        self, nights: list[NightRecord], after: int, kept: LotSums | None, work: Work, log: list[LogEntry]
    ) -> LotSums:
        """Write again each part with a lot that has changed, or that a run after `after` mentions."""
        lots = self.history.lots.group_by("lot").agg(first=pl.min("run"), last=pl.max("run"))
        number = pl.int_range(pl.len()).over("first") // _LOTS_IN_A_PART
        lots = lots.sort("first", "lot").with_columns(pl.format("{}-{}", "first", number).alias(PART))
        self.parts = lots.select("lot", part=PART)
        by_lot = defaultdict(list)
        for entry in (each for each in log if each.is_of_a_lot):
            by_lot[entry.subject].append(entry)
        changed = []
        for part, own in lots.group_by(PART).agg("lot").iter_rows():
            incidents = [(each.id, each.title) for lot in own for each in work.incidents.get(lot, [])]
            if self.has_changed(part, [incidents, [(work.by_lot.get(lot), len(by_lot[lot])) for lot in own]]):
                changed.append(part)
        is_stale = (pl.max("last").over(PART) > after) | pl.col(PART).is_in(changed)
        stale = lots.filter(is_stale).with_row_index("place")
        stale = stale.select("lot", PART, batch=pl.min("place").over(PART) // _LOTS_AT_ONCE)

        parts = [kept.where(~pl.col("part").is_in(stale[PART].implode()))] if kept else []
        for batch in stale.partition_by("batch") or ([] if kept else [stale]):  # with no lot, empty tables
            own_log = [entry for lot in batch["lot"] for entry in by_lot[lot]]
            parts.append(self._renew_lots(batch, nights, work, own_log))
        sums = LotSums.joined(parts)
        for name, table in vars(sums).items():
            draft = self.sums_folder / "draft.parquet"
            table.write_parquet(draft, compression="lz4")
            draft.replace(self.sums_folder / f"{name}.parquet")
        return sums

    def has_changed(self, name: str, content: object) -> bool:
        """Tell whether a file of views is lost, or was made from other content. Note the present content."""
        stamp = f"{zlib.crc32(repr(content).encode()):08x}"
        is_same = self.stamps.get(name) == stamp and (self.search_folder / f"{name}.js").exists()
        self.stamps[name] = stamp
        return not is_same

    def _renew_lots(
        self, lots: pl.DataFrame, nights: list[NightRecord], work: Work, log: list[LogEntry]
    ) -> LotSums:
        profile = self.line.profile
        entries = entries_of(self.history, lots["lot"], profile, self.line.prediction_schema)
        whole = WholeLots.of(self.history, self.line, lots["lot"], entries, log)
        wafers = with_failures(whole.wafers, entries, profile, cache(self._profile_on))
        views = LotViews(whole, self.line, work, explains_all=True)
        self.hints |= {lot: views.hint(lot) for lot in lots["lot"] if lot in work.by_lot}
        mapped = {*work.by_lot, *wafers.filter(EVER_OUT)["lot"]}
        for part, own in lots.group_by(PART).agg("lot").iter_rows():
            of_lots = {lot: views.of(lot, lot in mapped) for lot in own}
            self.write_search(part, packed({"lots": of_lots}))
        wafers = wafers.join(lots["lot", PART], "lot", maintain_order="left")
        return sum_lots(_with_sound_times(wafers, nights), entries.predictions, profile)

    def _profile_on(self, run: int) -> Profile:
        """Give the profile of that run if it has today's columns, or else today's."""
        now = self.line.profile
        then = line_on(self.history, run).profile
        if then.all_targets() != now.all_targets() or then.columns.context != now.columns.context:
            return now
        return then if then.measurements.keys() == now.measurements.keys() else now

    def write_search(self, name: str, packed: str) -> None:
        write_text(self.search_folder / f"{name}.js", f"hcmData({json.dumps(name)}, {json.dumps(packed)});\n")

    def report(self, run: int) -> Path:
        return self.path / "nights" / f"{run:06}.html"

    def copy_reports(self) -> None:
        """Copy the reports that are new or were written again, so that the site is whole wherever it is."""

        def link_to_copy(link: re.Match[str]) -> str:
            copy = self.report(int(link[1]))
            return f'<a data-night="{link[1]}" href="{copy.name}">' if copy.exists() else "<a>"

        last_in_folder = {out: run for run in self.history.runs if (out := self.history.record(run).out)}
        for folder, run in sorted(last_in_folder.items(), key=lambda pair: pair[1]):
            copy = self.report(run)
            is_newer = _written_at(RunFolder(Path(folder)).report) > _written_at(copy)
            if is_newer and (report := report_of(self.history, run)):
                copy.parent.mkdir(exist_ok=True)
                page = report.read_text(encoding="utf-8", errors="replace")
                write_text(copy, _LINK.sub(link_to_copy, page))


def _written_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _with_sound_times(wafers: pl.DataFrame, nights: list[NightRecord]) -> pl.DataFrame:
    """Give a wafer with no time, or one far ahead of the line's clock, its lot's time or its night's."""
    timed = {night.run: datetime.fromisoformat(night.day) for night in nights if night.first_wafer}
    night = pl.col("run").replace_strict(timed, default=None, return_dtype=pl.Datetime("us"))
    time = pl.when((pl.col("time") <= night + _AHEAD).fill_null(True)).then("time")
    scored = pl.col("issued_at").dt.replace_time_zone(None)
    return wafers.with_columns(time=pl.coalesce(time, time.min().over(LOT_NUMBER), night, scored))

"""The site's folder: what it holds, and how much of that a refresh can keep.

The site's own copies of the nightly reports, so that it is whole wherever it is put.

The files behind the site's search. A lot stays in the part of its first night, so few parts change.
"""

import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path

import polars as pl

from hcm_monitor import __version__
from hcm_monitor.alerts.records import Incident
from hcm_monitor.errors import HcmError
from hcm_monitor.history.latest import (
    LIFE,
    KnownLine,
    line_on,
    standing_wafers,
    with_failures,
    with_lot_verdicts,
)
from hcm_monitor.history.open_lots import StoredRecords
from hcm_monitor.history.runs import History, report_of
from hcm_monitor.history.state_files import NightRecord
from hcm_monitor.profile import Profile
from hcm_monitor.profile.words import specs_in_words
from hcm_monitor.reports.display import decimals_for
from hcm_monitor.reports.search import Catalogue, Entry, Link, LotRemarks, part_of
from hcm_monitor.reports.templating import packed
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.scoring.ledger import entries_of
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.storage.documents import MARKERS, read_record, to_json, write_json
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.trending.lot_sums import LAYOUT, PART, Digest, digest_of
from hcm_monitor.wording import listed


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


_LINK = re.compile(r'<a data-night="(\d+)" href="[^"]*">')


def copy_reports(site: SiteFolder, history: History) -> None:
    """Those that are new, or were written again."""
    last_in_folder = {out: run for run in history.runs if (out := history.record(run).out)}
    for folder, run in sorted(last_in_folder.items(), key=lambda pair: pair[1]):
        copy = site.report(run)
        is_newer = _written_at(RunFolder(Path(folder)).report) > _written_at(copy)
        if is_newer and (report := report_of(history, run)):
            copy.parent.mkdir(exist_ok=True)
            page = report.read_text(encoding="utf-8", errors="replace")
            write_text(copy, _LINK.sub(lambda link: _link_to(site.report(int(link[1]))), page))


def _written_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _link_to(copy: Path) -> str:
    return f'<a href="{copy.name}">' if copy.exists() else "<a>"


_AHEAD = timedelta(days=30)  # the clock lags behind the newest wafers of a slow line
_LOTS_IN_A_PART = 200
_LOTS_AT_ONCE = 600  # in memory
_ELSEWHERE = "A lot that waits for its last step is not here yet."


def renew_parts(
    site: SiteFolder,
    history: History,
    line: KnownLine,
    nights: list[NightRecord],
    after: int,
    kept: Digest | None,
) -> Digest:
    """Write again each part with a lot that a run later than `after` mentions."""
    stale = _stale_lots(history, after)
    note_on = cache(partial(_of_earlier_specs, history, line))
    profile_on = cache(partial(_profile_on, history, line))
    digests = [kept.where(~pl.col("part").is_in(stale[PART].implode()))] if kept else []
    for lots in _whole_parts(stale) if stale.height or kept else [stale]:
        entries = entries_of(StoredRecords(history), lots["lot"], line.profile, line.prediction_schema)
        wafers = with_failures(standing_wafers(entries, line.profile), entries, line.profile, profile_on)
        wafers, verdicts = with_lot_verdicts(wafers, history, line.profile)
        wafers = wafers.join(lots, "lot", maintain_order="left")
        actions = dict(verdicts.select(LIFE, "action").iter_rows())
        remarks: dict[object, LotRemarks] = {
            life: LotRemarks(action=actions.get(life), note=note_on(run))
            for life, run in wafers.group_by(LIFE).agg(pl.col("run").min()).iter_rows()
        }
        for (part,), own in wafers.partition_by(PART, as_dict=True).items():
            _write(site, part, part_of(own, line, LIFE, remarks))
        digests.append(digest_of(_with_sound_times(wafers, nights), entries.predictions, line.profile))
    return Digest.joined(digests).in_order()


def _profile_on(history: History, line: KnownLine, run: int) -> Profile:
    """That run's, if it has today's columns."""
    then = line_on(history, run).profile
    is_alike = (then.all_targets(), then.columns.context) == (
        line.profile.all_targets(),
        line.profile.columns.context,
    )
    return then if is_alike and then.measurements.keys() == line.profile.measurements.keys() else line.profile


def _of_earlier_specs(history: History, line: KnownLine, run: int) -> str:
    then = history.calibration(run)
    if then is None:
        return ""
    now = {name: specs_in_words(each) for name, each in line.profile.measurements.items()}
    changed = [
        f"{name} {'; '.join(specs_in_words(each)) or 'had none'}"
        for name, each in then.profile.measurements.items()
        if specs_in_words(each) != now.get(name, [])
    ]
    warning = (
        "The specs have changed since this lot was scored, and its risks and verdicts may go by the old ones"
    )
    return f"{warning}: {listed(changed)}." if changed else ""


def _with_sound_times(wafers: pl.DataFrame, nights: list[NightRecord]) -> pl.DataFrame:
    """One with no time, or far ahead of the line's clock, takes its lot's, or else that of its night."""
    timed = {night.run: datetime.fromisoformat(night.day) for night in nights if night.first_wafer}
    night = pl.col("run").replace_strict(timed, default=None, return_dtype=pl.Datetime("us"))
    time = pl.when((pl.col("time") <= night + _AHEAD).fill_null(True)).then("time")
    scored = pl.col("issued_at").dt.replace_time_zone(None)
    return wafers.with_columns(time=pl.coalesce(time, time.min().over(LIFE), night, scored))


def _stale_lots(history: History, after: int) -> pl.DataFrame:
    lots = history.lots.group_by("lot").agg(first=pl.col("run").min(), last=pl.col("run").max())
    number = pl.int_range(pl.len()).over("first") // _LOTS_IN_A_PART
    lots = lots.sort("first", "lot").with_columns(pl.format("{}-{}", "first", number).alias(PART))
    return lots.filter(pl.col("last").max().over(PART) > after).select("lot", PART)


def _whole_parts(lots: pl.DataFrame) -> Iterator[pl.DataFrame]:
    batch = pl.col("place").min().over(PART) // _LOTS_AT_ONCE
    batches = lots.with_row_index("place").select("lot", PART, batch=batch)
    yield from batches.partition_by("batch", include_key=False)


def write_catalogue(
    site: SiteFolder,
    digest: Digest,
    line: KnownLine,
    incidents: Sequence[Incident],
    reports: Mapping[int, Link],
    standing: Mapping[str, LotRemarks],
) -> None:
    """The newest lot first."""
    of_incidents = defaultdict(list)
    for incident in incidents:
        for lot in incident.lots:
            of_incidents[lot].append(Link(f"incident {incident.id}", f"log.html#{incident.id}"))
    lots = digest.lots.reverse().group_by("lot", maintain_order=True)
    rows = lots.agg(pl.col("part").first(), pl.col("wafers").explode(), pl.col("run").unique().sort())
    entries = [
        Entry(
            lot=lot,
            part=part,
            wafers=wafers,
            links=[*(reports[run] for run in runs[-3:]), *of_incidents[lot]],
            standing=standing.get(lot, LotRemarks(action="none")),
        )
        for lot, part, wafers, runs in rows.iter_rows()
    ]
    _write(site, "catalogue", Catalogue.of(entries, line, _ELSEWHERE))


def _write(site: SiteFolder, name: str, data: object) -> None:
    write_text(site.search_file(name), f"hcmData({json.dumps(name)}, {json.dumps(packed(data))});\n")

"""The files behind the site's search. A lot stays in the part of its first night, so few parts change."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache, partial

import polars as pl

from hcm_monitor.alerts.records import Incident
from hcm_monitor.history.lookup.known_line import KnownLine, line_on
from hcm_monitor.history.lookup.standing import LIFE, standing_wafers, with_failures, with_lot_verdicts
from hcm_monitor.history.runs import History
from hcm_monitor.history.stored_records import StoredRecords
from hcm_monitor.history.stored_state import NightRecord
from hcm_monitor.profile import Profile
from hcm_monitor.profile.words import specs_in_words
from hcm_monitor.reporting.search_data import Catalogue, Entry, Link, LotRemarks, part_of
from hcm_monitor.reporting.templating import packed
from hcm_monitor.scoring.ledger import entries_of
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.trending.digest import PART, Digest, digest_of
from hcm_monitor.trending.site_folder import SiteFolder
from hcm_monitor.wording import listed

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

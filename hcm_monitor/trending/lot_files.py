"""The files behind the site's search. A lot stays in the part of its first night, so few parts change."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from hcm_monitor.history.incident_records import Incident
from hcm_monitor.history.ledger import entries_of
from hcm_monitor.history.runs import History
from hcm_monitor.lookup.known_line import KnownLine
from hcm_monitor.lookup.standing import LIFE, standing_wafers, with_lot_verdicts
from hcm_monitor.reporting.search_data import Catalogue, Entry, Link, LotRemarks, part_of
from hcm_monitor.reporting.templating import packed
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.trending.digest import PART, Digest, digest_of
from hcm_monitor.trending.site_folder import SiteFolder

_LOTS_IN_A_PART = 200
_LOTS_AT_ONCE = 600  # in memory
_ELSEWHERE = "`hcm-monitor lot` also knows the lots that wait for their last step."


def renew_parts(
    site: SiteFolder, history: History, line: KnownLine, after: int, kept: Digest | None
) -> Digest:
    """Write again each part with a lot that a run later than `after` mentions."""
    stale = _stale_lots(history, after)
    digests = [kept.where(~pl.col("part").is_in(stale[PART].implode()))] if kept else []
    for lots in _whole_parts(stale) if stale.height or kept else [stale]:
        entries = entries_of(history, lots["lot"], line.profile, line.prediction_schema)
        wafers, verdicts = with_lot_verdicts(standing_wafers(entries, line.profile), history, line.profile)
        wafers = wafers.join(lots, "lot", maintain_order="left")
        actions = verdicts.select(LIFE, "action").iter_rows()
        remarks: dict[object, LotRemarks] = {life: LotRemarks(action=action) for life, action in actions}
        for (part,), own in wafers.partition_by(PART, as_dict=True).items():
            _write(site, part, part_of(own, line, LIFE, remarks))
        digests.append(digest_of(wafers, entries.predictions, line.profile))
    return Digest.joined(digests).in_order()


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
        )
        for lot, part, wafers, runs in rows.iter_rows()
    ]
    _write(site, "catalogue", Catalogue.of(entries, line, _ELSEWHERE))


def _write(site: SiteFolder, name: str, data: object) -> None:
    write_text(site.search_file(name), f"hcmData({json.dumps(name)}, {json.dumps(packed(data))});\n")

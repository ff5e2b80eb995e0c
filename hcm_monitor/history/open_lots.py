"""A history's open lots, also where its last run did not hand them on.

The open lots of a history whose release kept none, from its verdicts.

A hold stands, and so does a failure that never passed, and a request that would not have lapsed.

A history as the records that a step asks for earlier lots.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.disposition.changes import WaferVerdict
from hcm_monitor.disposition.records import Decision, Flag, HoldCause, Standing
from hcm_monitor.history.facts import recall_wafers
from hcm_monitor.history.folder import carried_standing, read_decisions
from hcm_monitor.history.latest import NOT_RECORDED, KnownLine, line_on, standing_wafers
from hcm_monitor.history.runs import History
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import WAFER_NUMBER, Entries, entries_of
from hcm_monitor.scoring.sampling import EARLIER
from hcm_monitor.scoring.standing import LOT_RECORDS, book_with, name_incidents, stored_records, under
from hcm_monitor.scoring.state import RecordTable
from hcm_monitor.scoring.wafer_flags import HAS_NEW_LOGS, IS_NEW_PASS, FlagMaker
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.wafers import Wafers


@dataclass(frozen=True)
class StoredRecords:
    """See `Records`."""

    history: History

    @property
    def runs_without_inputs(self) -> frozenset[int]:
        return self.history.runs_without_inputs

    def of_lots(self, name: RecordTable, lots: pl.Series, schema: pl.Schema) -> pl.DataFrame:
        return self.history.of_lots(name, lots, schema)

    def decisions(self, after: int) -> list[Decision]:
        return read_decisions(self.history.folder, after)

    def recall(self, ids: pl.DataFrame, profile: Profile) -> Wafers:
        return recall_wafers(self.history, profile, ids)


_LOTS_AT_ONCE = 600  # in memory
_ACTIONS = pl.Schema({"lot": pl.String(), "action": pl.String(), "run": pl.Int64()})


def standing_from_verdicts(history: History, today: KnownLine | None) -> Standing:
    """`today` has the specs for any run whose own are not on record."""
    profile = line_on(history, today=today).profile
    book = LotBook.of(under(Standing(is_upgraded=True), profile))
    for (run,), own in _once_open(history).sort("run", "lot").group_by("run", maintain_order=True):
        facts = RunFacts(run=run, now=_line_time(history, run), model=history.night(run).model)
        for lots in (each["lot"] for each in own.iter_slices(_LOTS_AT_ONCE)):
            line = line_on(history, history.runs_with("lot", lots)[-1], today)
            book.judge(_verdicts_on_record(history, line, lots, run), facts)

    oldest = _line_time(history, history.runs[-1]) - profile.route.requests_lapse_after
    records = book.now_standing.records
    kept = [each for each in records if each.action == "hold" or (each.since and each.since > oldest)]
    return replace(book.standing, records=kept)


def _once_open(history: History) -> pl.DataFrame:
    """The lots that are open, were ever held, or have no verdict; with the run in which that began."""
    verdicts = history.every("lot_verdicts", _ACTIONS).collect()
    action = pl.col("action")
    changes = verdicts.filter(action.ne_missing(action.shift()).over("lot"))
    is_wanted = (action.last() != "none") | (action == "hold").any()
    judged = changes.filter(is_wanted.over("lot"), action != "none").unique("lot", keep="last")
    unjudged = history.lots.group_by("lot").agg(pl.col("run").max()).join(verdicts, "lot", how="anti")
    return pl.concat([judged[:, ["lot", "run"]], unjudged]).drop_nulls()


def _line_time(history: History, run: int) -> datetime:
    return history.state_of(run).clock or datetime.fromisoformat(history.night(run).day or "1970-01-01")


def _verdicts_on_record(history: History, line: KnownLine, lots: pl.Series, run: int) -> list[WaferVerdict]:
    entries = entries_of(StoredRecords(history), lots, line.profile, line.prediction_schema)
    wafers = standing_wafers(entries, line.profile)
    is_flagged = (pl.col("reasons").list.len() > 0) | (pl.col(OUT_AS_MEASURED).list.len() > 0)
    flagged = wafers.filter(is_flagged).with_columns(
        pl.col("status").replace(NOT_RECORDED, "flagged"),
        pl.lit(None, pl.String).alias("why"),
        *(pl.lit(False).alias(name) for name in (HAS_NEW_LOGS, IS_NEW_PASS)),
    )
    maker = FlagMaker(AlertEffects(line.profile, history.alerts), run, history.state.calibration_hash)
    return [*_forgotten_failures(wafers, entries, line.profile, run), *maker.verdicts(flagged, {}, {})]


def _forgotten_failures(
    wafers: pl.DataFrame, entries: Entries, profile: Profile, run: int
) -> Iterator[WaferVerdict]:
    """Those that a later log row took away, and that have had no result since."""
    for name in profile.measurements:
        failed = entries.verdicts.filter(pl.col(OUT_AS_MEASURED).list.contains(pl.lit(name)))
        unmeasured = wafers.join(failed, WAFER_NUMBER, how="semi").filter(
            ~columns_of(profile, name).is_measured
        )
        flag = Flag(action="hold", reason=EARLIER, causes=(HoldCause("failed", name),), run=run, is_kept=True)
        for lot, wafer, time in unmeasured.select("lot", "wafer", "time").iter_rows():
            yield WaferVerdict(lot=lot, wafer=wafer, time=time, flag=flag)


def book_on_record(history: History, lots: Sequence[str] = ()) -> LotBook:
    """With every decision so far, and all that was ever said of `lots`."""
    return book_with(standing_in(history), StoredRecords(history), lots)


def standing_in(history: History, today: KnownLine | None = None) -> Standing:
    """As the last run left it. `today` has the specs for any run whose own are not on record."""
    if not history.runs:
        return Standing()
    if carried := carried_standing(history.folder, history.runs[-1]):
        return carried
    if history.state.standing is None:
        book = LotBook.of(standing_from_verdicts(history, today))
    else:
        records = stored_records(history.every("lot_records", LOT_RECORDS).collect())
        book = LotBook.of(replace(history.state.standing, records=records))
    name_incidents(book, history.alerts)
    return book.now_standing

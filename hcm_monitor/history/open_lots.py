"""A history's open lots, also where its last run did not hand them on."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import polars as pl

from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.disposition.book import LotBook, RunFacts
from hcm_monitor.disposition.records import Standing
from hcm_monitor.history.decisions import carried_standing, read_decisions
from hcm_monitor.history.lookup.known_line import KnownLine, line_on
from hcm_monitor.history.lookup.standing import NOT_RECORDED, standing_wafers
from hcm_monitor.history.runs import History
from hcm_monitor.history.stored_records import StoredRecords
from hcm_monitor.scoring.ledger import entries_of
from hcm_monitor.scoring.standing import LOT_RECORDS, book_with, name_incidents, stored_records
from hcm_monitor.scoring.wafer_flags import HAS_NEW_LOGS, FlagMaker, with_news

_LOTS_AT_ONCE = 600  # in memory
_ACTIONS = pl.Schema({"lot": pl.String(), "action": pl.String(), "run": pl.Int64()})


def book_on_record(history: History, lots: Sequence[str] = ()) -> LotBook:
    """With every decision so far, and all that was ever said of `lots`."""
    standing = standing_in(history)
    decisions = read_decisions(history.folder, standing.decisions)
    decided = (target.lot for decision in decisions for target in decision.targets)
    book = book_with(standing, StoredRecords(history), [*decided, *lots])
    for decision in decisions:
        book.decide(decision)
    return book


def standing_in(history: History, today: KnownLine | None = None) -> Standing:
    """As the last run left it. `today` has the specs for any run whose own are not on record."""
    if not history.runs:
        return Standing()
    if carried := carried_standing(history.folder, history.runs[-1]):
        return carried
    if history.state.standing is None:
        book = _from_verdicts(history, today)
    else:
        records = stored_records(history.every("lot_records", LOT_RECORDS).collect())
        book = LotBook.of(replace(history.state.standing, records=records))
    name_incidents(book, history.alerts)
    return book.now_standing


def _from_verdicts(history: History, today: KnownLine | None) -> LotBook:
    """Earlier releases kept no open lots: a hold stands, and so does a request that would not have lapsed."""
    profile = line_on(history, today=today).profile
    book = LotBook.of(Standing().under(profile.route.ids_reused_after, profile.lapse_after))
    verdicts = history.every("lot_verdicts", _ACTIONS).collect()
    has_changed = pl.col("action").ne_missing(pl.col("action").shift()).over("lot")
    actions = verdicts.filter(has_changed).unique("lot", keep="last")
    last_runs = history.lots.group_by("lot").agg(pl.col("run").max())
    unjudged = last_runs.join(actions, "lot", how="anti")
    lots = pl.concat([actions.filter(pl.col("action") != "none")[:, ["lot", "run"]], unjudged]).drop_nulls()
    for (run,), own in lots.sort("run", "lot").group_by("run", maintain_order=True):
        facts = RunFacts(run=run, now=_line_time(history, run), model=history.night(run).model)
        for some in own.iter_slices(_LOTS_AT_ONCE):
            line = line_on(history, history.runs_with("lot", some["lot"])[-1], today)
            _judge_again(book, history, line, some["lot"], facts)

    oldest = _line_time(history, history.runs[-1]) - profile.route.requests_lapse_after
    records = book.now_standing.records
    kept = [each for each in records if each.action == "hold" or (each.since and each.since > oldest)]
    return LotBook.of(replace(book.standing, records=kept))


def _line_time(history: History, run: int) -> datetime:
    day = history.night(run).day
    return history.state_of(run).clock or datetime.fromisoformat(day or "1970-01-01")


def _judge_again(book: LotBook, history: History, line: KnownLine, lots: pl.Series, facts: RunFacts) -> None:
    """By the verdicts on record."""
    entries = entries_of(StoredRecords(history), lots, line.profile, line.prediction_schema)
    wafers = standing_wafers(entries, line.profile)
    is_flagged = (pl.col("reasons").list.len() > 0) | (pl.col("out_as_measured").list.len() > 0)
    status = pl.when(pl.col("status") == NOT_RECORDED).then(pl.lit("flagged")).otherwise("status")
    wafers = wafers.filter(is_flagged).with_columns(
        pl.lit(False).alias(HAS_NEW_LOGS), status=status, why=pl.lit(None, pl.String)
    )
    maker = FlagMaker(AlertEffects(line.profile, history.alerts), facts.run, history.state.calibration_hash)
    book.judge(maker.verdicts(with_news(wafers, None, line.profile)), facts)

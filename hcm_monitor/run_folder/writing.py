"""Fill a run folder's tables and summary: from a step's decisions, or from a folder of format 1.

Format 1 had no risks, actions or blind spots, so it is upgraded only as far as its wafers tell.
"""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from hcm_monitor import __version__
from hcm_monitor.alerts import records
from hcm_monitor.alerts.effects import AlertEffects
from hcm_monitor.alerts.evidence import LOTS_EXPLAINED, Evidence, evidence_of
from hcm_monitor.alerts.health import RiskCheck
from hcm_monitor.alerts.lot_means import with_lot_times
from hcm_monitor.alerts.records import BlindSpot
from hcm_monitor.calibration.record import CalibratedModel, Calibration
from hcm_monitor.disposition.book import LotBook
from hcm_monitor.disposition.records import ACTIONS, ClosedLots, LogEntry, OpenLot, write_sheet
from hcm_monitor.disposition.words import by_action, open_lots
from hcm_monitor.model.saved import Period
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.run_folder.summary import (
    Counts,
    Metrics,
    ModelUsed,
    Outcome,
    Outlook,
    RunSummary,
    read_summary,
    write_summary,
)
from hcm_monitor.run_folder.tables import RunFolder, RunTables, incident_table, with_incidents
from hcm_monitor.scoring.step import Decisions
from hcm_monitor.scoring.verdicts import known_risk, lot_urgency, of_specs, out_as_measured
from hcm_monitor.stats import metrics
from hcm_monitor.storage.documents import read_unmigrated
from hcm_monitor.storage.tables import read_batches, scan_parquet, write_excel_csv, write_frames
from hcm_monitor.table import limits
from hcm_monitor.table.causes import CAUSES
from hcm_monitor.table.columns import (
    OUT_AS_MEASURED,
    columns_of,
    context_columns,
    has_any_error,
    kind_of,
    risk_columns,
)
from hcm_monitor.table.quality import Misses, count_misses, defined
from hcm_monitor.table.reasons import is_doubted, reason_codes
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Account
from hcm_monitor.wafers.account import absent_note, some_paths
from hcm_monitor.wording import some

NO_NEW_WAFERS = "no_new_wafers"
_MOST_UNSCORED = 0.2  # of the wafers; beyond it the run has failed
_MOST_RANKED = 100_000  # wafers, drawn at random: a rank correlation needs them in memory


@dataclass(frozen=True, kw_only=True)
class RunWriter:
    model: CalibratedModel
    started: datetime
    history: Path | None = None
    shown_run: int = -1  # the last whose alerts an earlier folder has
    unshown: list[LogEntry] = field(default_factory=list)  # of the runs since

    def write(
        self, folder: RunFolder, tables: RunTables, decisions: Decisions, account: Account
    ) -> tuple[RunSummary, pl.DataFrame]:
        """Write the tables. Give the summary, which is not written yet, and the table of lots."""
        tally = Tally(self.model.profile, self.model.saved.model.targets)
        write_frames(folder.wafers, map(tally.add, tables.wafers), compression="snappy")  # read again at once
        write_frames(folder.measured_late, map(tally.add_late, filter(len, tables.measured_late)))
        lots = with_incidents(tables.lots, self._alerts(decisions))
        lots = lots.sort(lot_urgency(), "lot", descending=[True, False])
        summary = self._summary(tally, tables, decisions, account)

        lots.write_parquet(folder.lots)
        tables.causes.join(lots, "lot", how="semi", maintain_order="left").write_parquet(folder.causes)
        as_text = pl.col("reasons", OUT_AS_MEASURED, "incidents").list.join("; ")
        write_excel_csv(folder.flagged_lots, lots.filter(status="flagged").with_columns(as_text))
        write_excel_csv(folder.incidents, incident_table(summary.incidents))
        if tables.chosen is not None:
            write_excel_csv(folder.measure_next, tables.chosen)
        return _with_open_lots(summary, folder, decisions.book, self.unshown), lots

    def summarise(self, decisions: Decisions, account: Account) -> RunSummary:
        """Give the summary of a run that has no folder. Of the open lots, it has only the counts."""
        tables = RunTables.of(decisions)
        tally = Tally(self.model.profile, self.model.saved.model.targets)
        for wafers in tables.wafers:
            tally.add(wafers)
        for wafers in filter(len, tables.measured_late):
            tally.add_late(wafers)
        return self._summary(tally, tables, decisions, account)

    def _alerts(self, decisions: Decisions) -> list[records.Alert]:
        alerts = decisions.state.alerts
        if self.history:
            return alerts
        # There is nothing to follow, and a blind spot says it all.
        return [
            replace(each, shown_as="blind_spot") if each.shown_as == "data_gap" else each for each in alerts
        ]

    def _summary(
        self, tally: "Tally", tables: RunTables, decisions: Decisions, account: Account
    ) -> RunSummary:
        saved = self.model.saved
        calibration = self.model.calibration
        profile = self.model.profile
        lots = tables.lots
        alerts = self._alerts(decisions)
        actions = decisions.book.open_actions if decisions.book else dict(lots["lot", "action"].rows())
        incidents = records.incidents_since(alerts, self.shown_run, actions)
        counts = tally.counts(lots, decisions.state.waiting.height, tables.measured_twice)
        blind_spots = records.blind_spots_since(alerts, self.shown_run, decisions.run)
        reasons = lots.select(code=reason_codes().list.unique()).explode("code").drop_nulls()
        return RunSummary(
            version=__version__,
            created_at=self.started.isoformat(timespec="seconds"),
            outcome=_outcome(counts),
            counts=counts,
            incidents=incidents,
            evidence=_evidence({each.id for each in incidents}, decisions, self.model),
            blind_spots=blind_spots + _without_new_wafers(counts, decisions),
            lots_by_reason=dict(reasons.group_by("code").len().sort("code").iter_rows()),
            lots_by_action=lots_by_action(lots),
            open_lots=by_action(decisions.book.now_standing.open_records) if decisions.book else None,
            expected_by_chance=calibration.chance_rate * counts.lots,
            period=tally.period,
            model=ModelUsed(
                id=saved.id,
                folder=str(saved.folder),
                trained_at=saved.training.trained_at,
                period=saved.training.period,
            ),
            history_run=decisions.run if self.history else None,
            history=str(self.history) if self.history else None,
            first_history_run=self.shown_run + 1 if self.history else None,
            context_columns=context_columns(profile),
            unchecked=_without_spec(tally.contexts, calibration),
            risk=tally.outlook(decisions.risk_check),
            sampling=decisions.sampling,
            metrics={name: errors.metrics() for name, errors in tally.errors.items()},
            health=decisions.health,
            logs=account,
            calibration=calibration,
        )


def _evidence(ids: set[str], decisions: Decisions, model: CalibratedModel) -> dict[str, Evidence]:
    """Work out what the views of these incidents draw. A gap in the data has nothing to draw."""
    state = decisions.state
    shown = [alert for alert in state.alerts if alert.id in ids and alert.shown_as == "incident"]
    if not shown:
        return {}
    lot_means = state.lot_means if state.records else decisions.lot_means
    read = with_lot_times(state.measured, lot_means, model.profile)
    corrected = AlertEffects(model.profile, state.alerts).corrected(read)
    causes = decisions.causes
    if state.records:
        lots = pl.Series([lot for alert in shown for lot in alert.lots[-LOTS_EXPLAINED:]], dtype=pl.String)
        causes = pl.concat([state.records.of_lots("causes", lots, CAUSES), causes])
    return {
        alert.id: evidence_of(
            alert, model, lot_means, read if alert.kind == "gauge_shift" else corrected, causes
        )
        for alert in shown
    }


def _with_open_lots(
    summary: RunSummary, folder: RunFolder, book: LotBook | None, unshown: list[LogEntry]
) -> RunSummary:
    """Write open_lots.csv, and add the lots that are held or were closed to the summary."""
    if book is None:
        return summary
    lots = open_lots(book.now_standing)
    write_sheet(folder.open_lots, OpenLot, lots)
    held = [lot.lot for lot in lots if lot.action == "hold"]
    closed = ClosedLots.of([*unshown, *book.entries], set(held))
    released = {entry.subject for entry in book.entries if entry.old == "hold" != entry.new}
    again = [lot for lot in held if lot in released]
    return replace(summary, held_lots=held, held_again=again, closed_lots=closed)


def _without_new_wafers(counts: Counts, decisions: Decisions) -> list[BlindSpot]:
    """Keep a run of earlier wafers alone from reading as all clear. One with no lots is `empty`."""
    is_a_round = decisions.sampling and counts.measured  # an escape target expects runs of results alone
    if counts.lots and not (counts.flagged_lots or counts.wafers or decisions.scored or is_a_round):
        text = "No new wafer came, and only earlier ones were judged again. Check that the logs are arriving."
        return [BlindSpot(NO_NEW_WAFERS, text)]
    return []


def _outcome(counts: Counts) -> Outcome:
    if not counts.lots:
        return "empty"
    if counts.unscored > _MOST_UNSCORED * counts.wafers:
        return "failed"
    return "flagged" if counts.flagged_lots else "unflagged"


def lots_by_action(lots: pl.DataFrame) -> dict[str, int]:
    """Count the lots of each action, the most urgent first."""
    return {action: int((lots["action"] == action).sum()) for action in ACTIONS}


def _without_spec(contexts: pl.DataFrame, calibration: Calibration) -> list[str]:
    """Name the measurements, values of a context, or sites that could have a spec and have none."""
    profile = calibration.profile
    unchecked = []
    for name, measurement in profile.measurements.items():
        if not measurement.has_spec:
            if not kind_of(measurement).is_class:
                unchecked.append(name)
            continue
        specs = [setting for key, setting in measurement.by_context.items() if key != "tolerance"]
        by = list(dict.fromkeys(spec.by for spec in specs))
        columns = [limits.deciding_column(context, profile) for context in by]
        values = contexts.select(columns or ["updated"]).unique().sort(pl.all())
        view = MeasurementView(values, profile, name)
        for row, has_limit in zip(view.table.iter_rows(), view.has_limit, strict=True):
            places = [f" on {context} {value or '(none)'}" for context, value in zip(by, row, strict=False)]
            if has_limit.all():
                continue
            if has_limit.any():
                places.append(f" at {some(np.array(view.sites)[~has_limit], most=3)}")
            unchecked.append(name + "".join(places))
    for name, by_predicted in calibration.odds.classes.items() if calibration.odds else ():
        if not any(odds.shares for odds in by_predicted.values()):
            unchecked.append(f"{name}, unless measured")  # calibration had none of the rejected classes
    return list(dict.fromkeys(unchecked))


class Tally:
    """Adds up a run's figures. Its memory does not grow with the wafers that pass through it."""

    def __init__(self, profile: Profile, targets: dict[str, Target]) -> None:
        self.profile = profile
        self.sums = Counter[str]()
        self.times: list[datetime] = []  # the first and last of each batch's new wafers
        self.contexts = pl.DataFrame()  # each combination of values, with `updated`
        self.errors = {name: _Errors(profile, name, targets[name]) for name in profile.measurements}

    def add(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Count some rows of wafers.parquet, and pass them on."""
        contexts = batch[:, [*context_columns(self.profile).values(), "updated"]]
        self.contexts = pl.concat([self.contexts, contexts]).unique()
        new = batch.filter(~batch["updated"]) if batch["updated"].any() else batch
        if new.height:
            self._add_new(new)
        self.sums["updated"] += batch.height - new.height
        return batch

    def add_late(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Count some rows of measured_late.parquet, and pass them on."""
        self.sums["measured_late"] += batch.height
        self._add_errors(batch)
        return batch

    def _add_new(self, new: pl.DataFrame) -> None:
        status = pl.col("status")
        is_unflagged = status == "unflagged"
        sums = new.select(
            wafers=pl.len(),
            unscored=(status == "unscored").sum(),
            flagged=(status == "flagged").sum(),
            measured=has_any_error(self.profile).sum(),
            expected_out=known_risk(self.profile).sum(),
            measured_out=(pl.col(OUT_AS_MEASURED).list.len() > 0).sum(),
            unflagged_wafers=(is_unflagged & pl.col("risk").is_not_null()).sum(),
            expected_unflagged=pl.col("risk").filter(is_unflagged).sum(),
        )
        self.sums.update(sums.row(0, named=True))
        self.times += filter(None, new.select(first=pl.col("time").min(), last=pl.col("time").max()).row(0))
        self._add_errors(new)

    def _add_errors(self, wafers: pl.DataFrame) -> None:
        for errors in self.errors.values():
            errors.add(wafers)

    def counts(self, lots: pl.DataFrame, waiting: int, measured_twice: int = 0) -> Counts:
        sums = self.sums
        measured_late = sums["measured_late"] - measured_twice
        return Counts(
            wafers=sums["wafers"],
            scored=sums["wafers"] - sums["unscored"],
            unscored=sums["unscored"],
            flagged=sums["flagged"],
            waiting=waiting,
            measured=sums["measured"] + measured_late,
            measured_late=measured_late,
            updated=sums["updated"],
            lots=lots.height,
            flagged_lots=int((lots["status"] == "flagged").sum()),
            doubted_lots=lots.select(is_doubted().sum()).item(),
        )

    @property
    def period(self) -> Period:
        return Period(str(min(self.times)), str(max(self.times))) if self.times else Period(None, None)

    def outlook(self, check: RiskCheck) -> Outlook | None:
        if not self.profile.has_spec:
            return None
        return Outlook(
            expected_out=float(self.sums["expected_out"]),
            measured_out=self.sums["measured_out"],
            unflagged_wafers=self.sums["unflagged_wafers"],
            expected_unflagged=float(self.sums["expected_unflagged"]),
            check=check,
        )


class _Errors:
    """Adds up the errors of one measurement, on every wafer whose result came with the run."""

    def __init__(self, profile: Profile, name: str, target: Target) -> None:
        self.profile = profile
        self.name = name
        self.target = target
        self.sums = Counter[str]()
        self.sample = pl.DataFrame()

    def add(self, wafers: pl.DataFrame) -> None:
        columns = columns_of(self.profile, self.name)
        if not wafers[columns.error].count():
            return
        measured = wafers.lazy().filter(columns.has_error)
        misses = count_misses(measured.filter(~is_doubted()), self.profile, self.name)
        is_outlier = self.target.is_outlier_in(columns.measured)
        draw = pl.struct(KEY).hash()
        rows = measured.select(u=columns.u, error=columns.error, outlier=is_outlier, draw=draw).collect()
        square = pl.col("error") ** 2
        sums = rows.select(
            pl.col("u", "error", "outlier").sum(),
            wafers=pl.len(),
            square=square.sum(),
            sound_square=square.filter(~pl.col("outlier")).sum(),
        )
        self.sums.update(sums.row(0, named=True), trusted=misses.trusted, over=misses.over_tolerance)
        self.sample = pl.concat([self.sample, rows])
        if self.sample.height > _MOST_RANKED:
            self.sample = self.sample.bottom_k(_MOST_RANKED, by="draw")

    def metrics(self) -> Metrics | None:
        sums = self.sums
        if not sums["wafers"]:
            return None
        exponent = kind_of(self.profile.measurements[self.name]).error_exponent
        sound = sums["wafers"] - sums["outlier"]
        u, error = self.sample[:, ["u", "error"]].to_numpy().T
        misses = Misses(sums["trusted"], sums["over"])
        return Metrics(
            wafers=sums["wafers"],
            error=defined((sums["square"] / sums["wafers"]) ** exponent),
            wild=sums["outlier"],
            error_without_wild=defined((sums["sound_square"] / sound) ** exponent) if sound else None,
            mean_u=defined(sums["u"] / sums["wafers"]),
            mean_error=defined(sums["error"] / sums["wafers"]),
            spearman=defined(metrics.spearman(u, error)),
            pearson=defined(metrics.pearson(u, error)),
            unflagged_over_tolerance=misses.share,
            misses=misses,
        )


@contextmanager
def opened(folder: RunFolder) -> Iterator[RunFolder]:
    """Give the folder itself, or an upgraded copy that lasts until the end of the block."""
    if read_unmigrated(folder.summary, "run")[1] > 1:
        yield folder
        return
    with TemporaryDirectory() as scratch:
        _upgrade(folder, RunFolder(Path(scratch)))
        yield RunFolder(Path(scratch))


def _upgrade(old: RunFolder, new: RunFolder) -> None:
    summary = read_summary(old)
    profile = summary.calibration.profile
    unknown = [pl.lit(None, pl.Float64).alias(name) for name in risk_columns(profile)]
    added = (rows.with_columns(out_as_measured(rows, profile), *unknown) for rows in read_batches(old.wafers))
    write_frames(new.wafers, added)
    wafers = scan_parquet(new.wafers)

    actions = wafers.group_by("lot").agg(of_specs(profile)).collect()
    lots = pl.concat(read_batches(old.lots)).join(actions, "lot", how="left", maintain_order="left")
    is_flagged_earlier = (pl.col("status") == "flagged") & (pl.col("action") == "none")
    lots = lots.with_columns(action=pl.when(is_flagged_earlier).then(pl.lit("review")).otherwise("action"))
    lots.sort(lot_urgency(), descending=True, maintain_order=True).write_parquet(new.lots)
    if old.measure_next.exists():
        shutil.copyfile(old.measure_next, new.measure_next)

    trusted = wafers.filter(~pl.col("updated"), ~is_doubted())
    metrics = {
        name: found and replace(found, misses=count_misses(trusted, profile, name))
        for name, found in summary.metrics.items()
    }
    summary = replace(summary, metrics=metrics, blind_spots=list(_blind_spots(summary.logs)))
    write_summary(new, replace(summary, lots_by_action=lots_by_action(lots)))


def _blind_spots(account: Account) -> Iterator[BlindSpot]:
    if account.incomplete:
        yield BlindSpot("incomplete_file", f"Empty or still being written: {some_paths(account.incomplete)}.")
    if account.absent:
        yield BlindSpot("absent_column", absent_note(account.absent), tuple(account.absent))

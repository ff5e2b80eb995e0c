"""summary.json: all that a report needs beside the run's tables. The fields' names are its keys."""

from dataclasses import dataclass, field, replace
from typing import Literal

from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.evidence import Evidence
from hcm_monitor.alerts.health import Health, RiskCheck
from hcm_monitor.alerts.records import BlindSpot, Incident
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.disposition.records import ClosedLots
from hcm_monitor.disposition.words import total_in_words
from hcm_monitor.errors import HcmError
from hcm_monitor.model.saved import Period
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.storage.documents import JsonObject, read_record, read_unmigrated, to_json, write_json
from hcm_monitor.table.quality import Misses
from hcm_monitor.wafers import Account
from hcm_monitor.wording import but_for, could_not_score, counted, expected, what_to_do

Outcome = Literal["unflagged", "flagged", "failed", "empty"]


@dataclass(frozen=True, kw_only=True)
class Counts:
    wafers: int  # new in this run: those scored and those unscored
    scored: int
    unscored: int
    flagged: int  # of the scored
    waiting: int  # for their last step, from this run or an earlier one
    measured: int  # scored wafers whose measurement came with this run
    measured_late: int  # those of them that an earlier run scored
    updated: int  # earlier wafers whose verdict changed
    lots: int
    flagged_lots: int
    doubted_lots: int  # with a warning


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """How many of this run's new wafers are expected to be out of spec."""

    expected_out: float  # the measured ones included
    measured_out: int
    unflagged_wafers: int
    expected_unflagged: float
    check: RiskCheck

    @property
    def lines(self) -> list[str]:
        lines = []
        if self.unflagged_wafers:
            wafers = counted(self.unflagged_wafers, "unflagged wafer")
            lines.append(f"Expected out of spec among the {wafers}: {expected(self.expected_unflagged)}.")
        if self.check.wafers:
            lines.append(self.check.in_words)
        return lines


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """One measurement, on the wafers whose result came with this run."""

    wafers: int
    error: float | None
    wild: int = 0  # outliers among those wafers: too far from all that training saw to be believed
    error_without_wild: float | None = None
    mean_u: float | None
    mean_error: float | None
    spearman: float | None
    pearson: float | None
    unflagged_over_tolerance: float | None
    misses: Misses | None  # the counts behind that share


@dataclass(frozen=True, kw_only=True)
class ModelUsed:
    id: str
    folder: str
    trained_at: str
    period: Period


@dataclass(frozen=True, kw_only=True)
class EarlierReport:
    """The night that last flagged some of this run's lots, or else first scored them."""

    run: int
    day: str
    report: str | None  # from this run's folder; None if it is gone
    lots: list[str]


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    version: str
    created_at: str
    outcome: Outcome
    counts: Counts
    incidents: list[Incident] = field(default_factory=list)  # new, continuing, and just ended
    evidence: dict[str, Evidence] = field(default_factory=dict)  # by id; a gap in the data has none
    blind_spots: list[BlindSpot]
    lots_by_reason: dict[str, int]
    lots_by_action: dict[str, int]
    open_lots: dict[str, int] | None = None  # by action, from any night; None without a history
    held_lots: list[str] = field(default_factory=list)  # all of those on hold
    held_again: list[str] = field(default_factory=list)  # by this run, just after a person released them
    closed_lots: ClosedLots = field(default_factory=ClosedLots)  # since the last run folder
    expected_by_chance: float  # lots with a warning
    period: Period
    model: ModelUsed
    history_run: int | None
    history: str | None = None  # its folder
    first_history_run: int | None = None  # the earliest whose alerts this folder shows
    earlier_reports: list[EarlierReport] = field(default_factory=list)
    context_columns: dict[str, str]
    unchecked: list[str]  # what no spec was applied to
    risk: Outlook | None = None  # None without a spec
    sampling: SamplingSummary | None = None  # None without an escape target
    metrics: dict[str, Metrics | None]
    health: Health
    logs: Account
    calibration: Calibration

    @property
    def verdict(self) -> str:
        """In one line: what is new, and what stands from any night."""
        return " ".join(filter(None, [self.own_verdict, self.standing_total]))

    @property
    def standing_total(self) -> str:
        """The lots that are open or were just closed, in words. Empty if there are none."""
        texts = []
        if total := total_in_words(self.open_lots or {}):
            texts.append(f"Open in all: {total}.")
        if self.closed_lots.total:
            texts.append(f"Since the last report: {self.closed_lots.total}.")
        return " ".join(texts)

    @property
    def nothing_flagged(self) -> str:
        """The words for a run with no flag, which must not read as all clear while a lot is open."""
        return "No new flag" if any((self.open_lots or {}).values()) else "Nothing flagged"

    @property
    def what_may_move(self) -> str:
        """How many of this run's lots may leave under an escape target, in words."""
        waiting = self.lots_by_action["measure"]
        rest = f", and {waiting:,} {'waits' if waiting == 1 else 'wait'} for results" if waiting else ""
        return f"{self.lots_by_action['none']:,} of {counted(self.counts.lots, 'lot')} may move on{rest}"

    @property
    def own_verdict(self) -> str:
        """The verdict on this run's lots."""
        counts = self.counts
        match self.outcome:
            case "empty":
                return "No new wafers: nothing was checked."
            case "failed":
                held = self.lots_by_action.get("hold", 0)
                return f"{could_not_score(counts.unscored, counts.wafers, held)}."
            case "flagged":
                return f"{what_to_do(self.lots_by_action, counts.lots)}."
            case "unflagged" if self.blind_spots or self.ongoing_shifts:
                return f"{self.nothing_flagged}, {but_for(len(self.ongoing_shifts), len(self.blind_spots))}."
            case "unflagged" if self.sampling:
                return f"{self.nothing_flagged}. {self.what_may_move}."
            case "unflagged":
                lots = counted(counts.lots, "lot")
                return f"{self.nothing_flagged} in {lots}. That is not proof that every wafer is good."

    @property
    def other_notes(self) -> list[str]:
        """The notes from reading the logs that no blind spot repeats."""
        return [note for note in self.logs.notes if not any(note in spot.text for spot in self.blind_spots)]

    @property
    def needs_attention(self) -> bool:
        """Whether `--strict` fails."""
        accepted = {incident.id for incident in self.incidents if incident.state == "fine"}
        is_blind = any(spot.incident not in accepted for spot in self.blind_spots)
        is_unanswered = any(incident.state == "open" for incident in self.incidents)
        return is_blind or is_unanswered or self.health.verdict in ("retrain", "recalibrate")

    @property
    def ongoing_shifts(self) -> list[Incident]:
        """The incidents that keep a night from being all clear, beside its blind spots."""
        return [each for each in self.incidents if each.kind != "data_gap" and each.state in ("open", "real")]

    @property
    def warnings(self) -> list[str]:
        """The warnings about the model, beside the findings of its health check."""
        return self.calibration.warnings

    def as_json(self) -> JsonObject:
        content = to_json(replace(self, calibration=replace(self.calibration, odds=None)))
        del content["calibration"]["base_profile"]
        del content["calibration"]["odds"]
        del content["calibration"]["revisions"]
        return content


def write_summary(folder: RunFolder, summary: RunSummary) -> None:
    write_json(folder.summary, "run", summary.as_json())


def read_summary(folder: RunFolder) -> RunSummary:
    return read_record(folder.summary, "run", RunSummary, "Restore it, or score the wafers again.")


def summary_in(folder: RunFolder) -> RunSummary | None:
    """Read a folder's summary, or give None if it has none that can be read."""
    try:
        return read_summary(folder)
    except (OSError, HcmError):
        return None


def history_run_of(folder: RunFolder) -> int | None:
    try:
        return read_unmigrated(folder.summary, "run")[0].get("history_run")
    except (OSError, HcmError):
        return None

"""summary.json: all that a report needs beside the run's tables. The fields' names are its keys."""

from dataclasses import dataclass, field, replace
from typing import Literal

from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.evidence import Evidence
from hcm_monitor.alerts.health import Health, RiskCheck
from hcm_monitor.alerts.records import BlindSpot, Incident
from hcm_monitor.calibration.record import Calibration
from hcm_monitor.disposition.records import ClosedLots
from hcm_monitor.errors import HcmError
from hcm_monitor.model.saved import Period
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.run_folder.verdict import Headline, RunFindings
from hcm_monitor.storage.documents import JsonObject, read_record, read_unmigrated, to_json, write_json
from hcm_monitor.table.quality import Misses
from hcm_monitor.wafers import Account
from hcm_monitor.wording import could_not_score, counted, expected, what_to_do

Outcome = Literal["unflagged", "flagged", "failed", "empty"]
_MOST_WARNINGS = 12  # that a history keeps of a run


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
    """An earlier night that had news of some of this run's lots, or of those that are open."""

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
    past_incidents: list[Incident] = field(default_factory=list)  # ended earlier, of this run's or open lots
    evidence: dict[str, Evidence] = field(default_factory=dict)  # by id; a gap in the data has none
    blind_spots: list[BlindSpot]
    old_specs: str = ""  # in words: those that have changed since the last run folder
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
    def findings(self) -> RunFindings:
        verdicts = {name: each.quality.verdict for name, each in self.calibration.measurements.items()}
        return RunFindings(
            outcome=self.outcome,
            verdict=self._own_verdict,
            health=self.health.verdict,
            blind_spots=len(self.blind_spots),
            unpredicted=[name for name, verdict in verdicts.items() if verdict and verdict.use == "none"],
            warnings=[*self.health.findings, *self.new_blind_spots][:_MOST_WARNINGS],
            sampling=self.sampling,
        )

    @property
    def headline(self) -> Headline:
        return self.findings.headline(self.open_lots, self.incidents)

    @property
    def verdict(self) -> str:
        """In one line: the lots that are open, and what this run found."""
        return self.headline.line

    @property
    def _own_verdict(self) -> str:
        counts = self.counts
        lots = counted(counts.lots, "lot")
        match self.outcome:
            case "empty" if counts.measured:
                return "No new wafers, and late results changed no verdict."
            case "empty":
                return "No new wafers: nothing was checked."
            case "failed":
                held = self.lots_by_action.get("hold", 0)
                return f"{could_not_score(counts.unscored, counts.wafers, held)}."
            case "flagged":
                return f"{what_to_do(self.lots_by_action, counts.lots) or 'Every flagged lot was released'}."
            case "unflagged" if self.sampling:
                return f"No flag, and {self.lots_by_action['none']:,} of {lots} may move on."
            case "unflagged" if any((self.open_lots or {}).values()):
                return f"No new flag in {lots}."
            case "unflagged":
                return f"Nothing flagged in {lots}."

    @property
    def new_blind_spots(self) -> list[str]:
        """The texts of the blind spots that no earlier run has told as an incident."""
        told = {each.id for each in self.incidents if each.change == "continuing"}
        return [spot.text for spot in self.blind_spots if spot.incident not in told]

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

"""The report's list of flagged lots: what to do with each, and which inputs to look at."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NotRequired, TypedDict

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.reports.display import rounded
from hcm_monitor.reports.excerpt import Excerpt
from hcm_monitor.reports.lot_detail import LotDetail
from hcm_monitor.scoring.sampling import HOLD_RISK, is_open, is_surely_out
from hcm_monitor.table.columns import OUT_AS_MEASURED, each_measurement
from hcm_monitor.table.reasons import Reason, has_reason
from hcm_monitor.wording import listed

_MOST_SUGGESTED = 3  # wafers of a lot
_MOST_PICKS = 6  # of those that are on the list to measure
_MOST_HINTS = 3
_IN_RANGE = "in range, but at odds with other inputs"


def flagged_lots(run: Excerpt) -> list["FlaggedLot"]:
    """List the worst flagged lots, the first of them in detail."""
    # Many measurements take the room, in a page that must stay small.
    most_detailed = min(max(80 // len(run.profile.measurements), 8), 20)
    slots = run.wafers.select(
        pl.col("lot", "wafer", "status", "reasons", "severity", "updated", "note", OUT_AS_MEASURED),
        pl.col("unusual_inputs", "raises_u"),
        is_flagged=pl.col("reasons").list.len() > 0,
        is_measured=pl.any_horizontal(columns.is_measured for columns in each_measurement(run.profile)),
        is_measured_out=pl.col(OUT_AS_MEASURED).list.len() > 0,
        is_surely_out=is_surely_out(run.profile),
        is_shifted=has_reason(Reason.SHIFTED),
        is_open=is_open(run.profile),  # whether a measurement could still settle one of its flags
    )
    return [
        FlaggedLot(
            run, line, slots.filter(slots["lot"].eq_missing(line["lot"])), is_detailed=place < most_detailed
        )
        for place, line in enumerate(run.flagged_lots.iter_rows(named=True))
    ]


class FlaggedLot:
    """`line` is the lot's row of lots.parquet, and `slots` has its worst wafers of this run."""

    def __init__(self, run: Excerpt, line: dict[str, Any], slots: pl.DataFrame, is_detailed: bool) -> None:
        self.run = run
        self.line = line
        self.slots = slots
        self.flagged = slots.filter(slots["is_flagged"])
        self.wafers_in_run = run.wafers_in_run[line["lot"]]
        lacks_flags = self.flagged.height < line["flagged_wafers"] + line["unscored_wafers"]
        self.is_flagged_earlier = lacks_flags and line["wafers"] > self.wafers_in_run
        self.unusual = _commonest_hints(self.flagged["unusual_inputs"], run.profile)
        self.chosen = [] if run.chosen is None else run.chosen.filter(lot=line["lot"])["wafer"].to_list()
        self.detail: LotDetail | None = None
        if is_detailed and slots.height:
            self.detail = LotDetail(
                run.wafers.filter(run.wafers["lot"] == line["lot"]),
                run.calibration,
                reasons=line["reasons"],
                out_as_measured=line[OUT_AS_MEASURED],
                preferred=self._first_in_advice(),
            )

    @cached_property
    def advice(self) -> str:
        action = self.line["action"]
        steps = []
        if action == "hold":
            steps.append(f"Hold the lot{self._why_held()}.")
        elif action == "review" and self.flagged.height:
            steps.append(f"Review {_named(self._wafers('is_flagged'))}, already measured.")

        if self.chosen:
            verb = "On the list to measure:" if action == "review" else "Measure"
            steps.append(f"{verb} {_named(self._lead_first(self.chosen), _MOST_PICKS)}.")
        elif still_open := self._wafers("is_open"):
            condition = "" if self.run.chosen is None else " if capacity allows"
            if self.run.summary.sampling and not self.run.summary.sampling.did_not_fit:
                condition = " to settle it now; the escape target does not need that yet"
            steps.append(f"Measure {_named(still_open[:_MOST_SUGGESTED])}{condition}.")

        if "unscored" in self.flagged["status"].to_list():
            steps.append("Check its logs.")
        return " ".join(steps)

    @cached_property
    def raising_u(self) -> list["Hint"]:
        return _commonest_hints(self.flagged["raises_u"], self.run.profile)

    @property
    def hint(self) -> str:
        """The one hint that fits on the lot's line."""
        note = next(filter(None, self.flagged["note"]), "")
        if not self.unusual:
            return note
        first = self.unusual[0]
        if note and not note.startswith(first.input):  # the note is about something else, and comes first
            return note
        if first.remark == _IN_RANGE:
            return f"{listed([hint.input for hint in self.unusual])}: at odds with other inputs"
        return f"{first.input} at {first.value}, usually {first.usual}"

    def _first_in_advice(self) -> list[str]:
        if self.line["action"] == "review" or self._wafers("is_surely_out"):
            return self._wafers("is_measured_out") or self._wafers("is_surely_out")
        return self.chosen or self._wafers("is_open")

    def _why_held(self) -> str:
        """Give the cause, or nothing if the wafers that hold the lot are in an earlier report."""
        if measured := self._wafers("is_measured_out"):
            return f": {_named(measured)} measured out of spec"
        if predicted := self._wafers("is_surely_out"):
            return f": {_named(predicted)} predicted out of spec, at a risk of {HOLD_RISK:.0%} or more"
        return ": it ran during a shift" if self._wafers("is_shifted") else ""

    def _wafers(self, condition: str) -> list[str]:
        """Name the flagged wafers for which a column is true: the lead wafer, and then the worst."""
        wafers = self.flagged["wafer", "severity"].filter(self.flagged[condition])
        worst_first = wafers.sort("severity", descending=True, maintain_order=True)
        return self._lead_first(worst_first["wafer"].to_list())

    def _lead_first(self, wafers: list[str]) -> list[str]:
        lead = self.detail.lead if self.detail else None
        return sorted(wafers, key=lambda wafer: wafer != lead)


def _named(wafers: list[str], most: int = _MOST_SUGGESTED) -> str:
    return f"{'wafers' if len(wafers) > 1 else 'wafer'} {listed(wafers, most)}"


class Reading(TypedDict):
    """An entry of a wafer's `unusual_inputs` or `raises_u`, as polars gives it."""

    input: str
    value: float | None
    low: float | None
    high: float | None
    sigmas: NotRequired[float | None]  # in `unusual_inputs`
    measurement: NotRequired[str]  # these two in `raises_u`
    factor: NotRequired[float]


class Hint:
    """An input that some wafers of a lot name, in words, with its value on the median one of them."""

    def __init__(self, readings: list[Reading], unit: str) -> None:
        by_size = sorted(readings, key=lambda reading: reading.get("factor") or reading.get("sigmas") or 0)
        median = by_size[len(by_size) // 2]
        value, low, high = median["value"], median["low"], median["high"]
        noise = 0 if low is None or high is None else (high - low) / 5  # the range is about five sigmas
        self.input = median["input"]
        self.wafers = len(readings)
        self.value = "no reading" if value is None else rounded(value, noise, unit)
        self.usual = rounded(high, noise, "" if low is None else unit)
        if rounded(low, noise) != rounded(high, noise):
            self.usual = f"{rounded(low, noise)} to {self.usual}"
        if "factor" in median:
            self.remark = f"u(x) of {median['measurement']} × {median['factor']:.1f}"
        elif value is None or low is None or high is None or median["sigmas"] is None:
            self.remark = "never changed in training"
        elif value > high or value < low:
            self.remark = f"{'above' if value > high else 'below'} its usual range"
        else:
            self.remark = _IN_RANGE


def _commonest_hints(by_wafer: pl.Series, profile: Profile) -> list[Hint]:
    """Find the inputs that a lot's wafers name most often and earliest."""
    readings = defaultdict(list)
    votes = defaultdict[str, float](float)
    for named in by_wafer.to_list():
        for place, reading in enumerate(named or [], start=1):
            readings[reading["input"]].append(reading)
            votes[reading["input"]] += 1 / place
    commonest = sorted(votes, key=lambda name: -votes[name])
    return [Hint(readings[name], unit_of_input(profile, name)) for name in commonest[:_MOST_HINTS]]

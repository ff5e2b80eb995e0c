"""What is wrong with a lot, in words: each reason with its worst wafer, and the readings that stand out."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.disposition.words import named
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.reports.display import spec_between
from hcm_monitor.scoring.tracking import QUALIFIED
from hcm_monitor.stats import Floats
from hcm_monitor.table.columns import OUT_AS_MEASURED, columns_of
from hcm_monitor.table.limits import sites_by_zone
from hcm_monitor.table.quality import defined
from hcm_monitor.table.reasons import Reason, in_words, is_measured_out, measurement_of, reason_of
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wording import amount, chance, counted, listed, rounded

_MOST_READINGS = 3
_WIDENED = 1.25  # from here on, recent results are a cause worth naming
_ADVICE = {
    Reason.SHIFTED: "They have no result yet, and ran after the last good measurement.",
    Reason.SUSPECT_READING: "The gauge has an offset or is stuck. Measure them again on another.",
    Reason.FOLLOWS_BAD_LOT: "Measuring this lot will show whether the tool has moved.",
}


@dataclass(frozen=True)
class Finding:
    title: str
    measurement: str  # empty if it is about the whole wafer
    wafers: int
    text: str
    example: int  # the row of the wafer that shows it best


class Findings:
    """The sentences about a table of wafers, whose lots are asked for by their rows."""

    def __init__(self, wafers: pl.DataFrame, line: KnownLine) -> None:
        self.profile = line.profile
        self.wafers = wafers.select(
            "wafer", "reasons", OUT_AS_MEASURED, "note", "unusual_inputs", "raises_u"
        ).to_dicts()
        views = (MeasurementView(wafers, line.profile, name) for name in line.profile.measurements)
        self.sentences = {view.name: _Sentences(view, line.noise[view.name]) for view in views}

    def of(self, rows: list[int]) -> list[Finding]:
        """List a lot's reasons, the worst first. Measured out of spec is apart from predicted so."""
        groups = defaultdict(list)
        for row in rows:
            wafer = self.wafers[row]
            for label in wafer["reasons"] or []:
                groups[
                    is_measured_out(label, wafer[OUT_AS_MEASURED]), reason_of(label).severity, label
                ].append(row)
        worst_first = sorted(groups, key=lambda key: (*key[:2], len(groups[key])), reverse=True)
        return [self._finding(key[2], groups[key]) for key in worst_first]

    def _finding(self, label: str, rows: list[int]) -> Finding:
        name = measurement_of(label)
        reason = reason_of(label)
        found_out = self.wafers[rows[0]][OUT_AS_MEASURED]
        sentences = self.sentences.get(name)
        example = rows[0]
        if name and not sentences:
            text = "An earlier model raised this, and the present one does not have that measurement."
        elif sentences and reason in (Reason.OUT_OF_SPEC, Reason.NEAR_SPEC):
            example, text = sentences.against_spec(rows, reason, is_found_out=name in found_out)
        elif sentences and reason is Reason.MISPREDICTED:
            example, text = sentences.mispredicted(rows)
        elif sentences and reason is Reason.UNCERTAIN:
            example, text = sentences.uncertain(rows)
            if raising := self.wafers[example]["raises_u"]:
                text += f" Look first at this reading: {self._reading(raising[0])}."
        else:
            text = _ADVICE.get(reason) or self.notes(rows)
        return Finding(in_words(label, found_out), name, len(rows), text, example)

    def uncleared(self, rows: list[int], why: str) -> Finding:
        """Describe the wafers that hold a lot for `why`, though their present verdicts would not."""
        name = min((name for name in self.sentences if f"{name} " in why), key=why.index, default="")
        text = f"No good result has come since for {named(self.wafers[row]['wafer'] for row in rows)}."
        text += " A rework or a lower risk does not end a hold. The earlier values are under “What happened”."
        return Finding("Still held for an earlier verdict", name, len(rows), text, rows[0])

    def notes(self, rows: list[int]) -> str:
        """Say why some wafers could not be scored, or what about them training never saw."""
        notes = Counter(self.wafers[row]["note"] for row in rows).most_common()
        told = [note for note, _ in notes if note not in (None, QUALIFIED)]
        return f"Note: {listed(told, 2)}." if told else ""

    def unusual_readings(self, rows: list[int]) -> list[str]:
        """Name the inputs that a lot's wafers name most often and earliest, each with its median reading."""
        readings = defaultdict(list)
        votes = defaultdict[str, float](float)
        for row in rows:
            for place, reading in enumerate(self.wafers[row]["unusual_inputs"] or [], start=1):
                readings[reading["input"]].append(reading)
                votes[reading["input"]] += 1 / place
        texts = []
        for name in sorted(votes, key=lambda name: -votes[name])[:_MOST_READINGS]:
            own = sorted(readings[name], key=lambda reading: reading["value"] or 0)
            texts.append(
                f"On {len(own):,} of {counted(len(rows), 'wafer')}, {self._reading(own[len(own) // 2])}"
            )
        return texts

    def _reading(self, reading: dict[str, Any]) -> str:
        name, value, low, high = (reading[key] for key in ("input", "value", "low", "high"))
        if value is None or low is None or high is None:
            return f"{name} {'has no reading' if value is None else 'had no reading in training'}"
        unit = unit_of_input(self.profile, name)
        noise = (high - low) / 5  # the range is about five sigmas
        usual = " to ".join(dict.fromkeys([rounded(low, noise), rounded(high, noise)]))
        if low <= value <= high:
            return f"{name} is {rounded(value, noise, unit)}, which does not fit the other readings"
        return f"{name} is {rounded(value, noise, unit)}, against its usual {usual}"


def _without_suspect_readings(view: MeasurementView) -> MeasurementView:
    """Blank the readings of wafers that have all their sites, and yet are only predicted to fail.

    Those were read on a gauge that has shifted, and the verdict did not use them.
    """
    if view.kind.is_class:
        return view
    is_found_out = view.table[OUT_AS_MEASURED].list.contains(view.name).to_numpy()
    is_suspect = pl.Series(~is_found_out & (view.is_out_as_measured | ~np.isnan(view.measured).any(1)))
    names = [view.name, *view.profile.sources(view.name)]
    columns = [column for name in names for column in columns_of(view.profile, name).measured]
    blanked = (view.table[column].set(is_suspect, None) for column in columns)
    return replace(view, table=view.table.with_columns(blanked))


def _highest(values: Floats, rows: list[int]) -> tuple[int, int]:
    """Find the row and the site of the highest value among some rows."""
    row, site = divmod(int(np.nan_to_num(values[rows], nan=-np.inf).argmax()), values.shape[1])
    return rows[row], site


class _Sentences:
    """Of one measurement. Each public method finds the worst wafer among some rows, and describes it."""

    def __init__(self, view: MeasurementView, noise: float) -> None:
        self.view = view
        self.noise = noise
        self.unit = view.settings.unit

    @cached_property
    def _judged(self) -> MeasurementView:
        return _without_suspect_readings(self.view)

    @cached_property
    def _past_spec(self) -> dict[Reason | None, Floats]:
        """How far each site is out: as measured, or by reason for the sites that were not."""
        view = self._judged
        is_open = np.isnan(view.measured)
        ends = np.maximum(view.past_spec(view.lower), view.past_spec(view.upper))
        return {
            None: view.past_spec(view.as_judged),
            Reason.OUT_OF_SPEC: np.where(is_open, view.past_spec(view.best_known), -np.inf),
            Reason.NEAR_SPEC: np.where(is_open, ends, -np.inf),
        }

    def against_spec(self, rows: list[int], reason: Reason, is_found_out: bool) -> tuple[int, str]:
        view = self._judged
        if is_found_out:
            row, site = _highest(self._past_spec[None], rows)
            if view.kind.is_class:
                return row, f"{self._wafer(row)} was {view.measured_class[row]}, which the spec rejects."
            verb = "measured at least" if view.lacks_some_sites[row] else "measured"
            return row, self._distance_to_limit(verb, view.as_judged, row, site)

        risks = np.nan_to_num(view.risk[rows]).round(2)
        row, site = _highest(
            self._past_spec[reason],
            [each for each, risk in zip(rows, risks, strict=True) if risk == risks.max()],
        )
        risk = (
            "" if np.isnan(view.risk[row]) else f" Its risk of being out of spec is {chance(view.risk[row])}."
        )
        if view.kind.is_class:
            return row, f"{self._wafer(row)} is predicted to be {view.predicted_class[row]}.{risk}"
        text = self._distance_to_limit("is predicted at", view.best_known, row, site)
        if view.lacks_some_sites[row]:
            return row, f"{text} That draws on the sites which were measured.{risk}"
        return row, f"{text} It probably lies within {self._interval(row, site)}.{risk}"

    @cached_property
    def _surprise(self) -> Floats:
        """Each site's error, as a share of what its interval allows."""
        return np.asarray(np.abs(self.view.residual) / np.fmax(self.view.half_width, 1e-30))

    def mispredicted(self, rows: list[int]) -> tuple[int, str]:
        view = self.view
        row, site = _highest(self._surprise, rows)
        wafer = self._wafer(row)
        if view.kind.is_class:
            return (
                row,
                f"{wafer} was {view.measured_class[row]}, and {view.predicted_class[row]} was predicted.",
            )
        if self._surprise[row, site] > 1:
            measured = rounded(view.measured[row, site], self.noise, self.unit)
            expected = self._interval(row, site)
            return row, f"{wafer} measured {measured}{self._at(site)}. The model expected {expected}."
        # These wafers are near their predictions only because each has moved the others'.
        distance = f"{amount(abs(view.shift[row]), self.unit)} {'above' if view.shift[row] > 0 else 'below'}"
        text = "Measurements show a change that begins in this lot, and that no input explains."
        return row, f"{text} {wafer} is {distance} what its logs suggest."

    def uncertain(self, rows: list[int]) -> tuple[int, str]:
        view = self.view
        row, _ = _highest((view.u / view.threshold)[:, None], rows)
        text = f"{self._wafer(row)} has an expected error, u, of {amount(view.u[row], self.unit)}."
        text += f" The limit is {amount(view.threshold[row], self.unit)}."
        if view.widen[row] > _WIDENED:
            text += " Recent results of other wafers have raised it."
        return row, text

    def _distance_to_limit(self, verb: str, values: Floats, row: int, site: int) -> str:
        value = float(values[row, site])
        lower, upper = (float(ends[row, site]) for ends in self.view.spec_at_every_site)
        can_be_low = lower > self.view.minimum or value < lower
        is_lower_nearer = np.isnan(upper) or (can_be_low and value - lower < upper - value)
        beyond = value - (lower if is_lower_nearer else upper)
        if np.isnan(beyond):
            return f"The figures of wafer {self.view.table['wafer'][row]} are in its night's wafers.csv."
        noise = min(self.noise, 10 * abs(beyond)) if beyond else self.noise  # never round it across the limit
        text = f"{self._wafer(row)} {verb} {rounded(value, noise, self.unit)}{self._at(site)}"
        distance = f"{rounded(abs(beyond), noise, self.unit)} {'above' if beyond > 0 else 'below'}"
        spec = spec_between(defined(lower), defined(upper), self.unit)
        return f"{text}, {distance} the {'lower' if is_lower_nearer else 'upper'} limit. The spec is {spec}."

    def _wafer(self, row: int) -> str:
        return f"Wafer {self.view.table['wafer'][row]}"

    def _at(self, site: int) -> str:
        if len(self.view.sites) == 1:
            return ""
        zone = next(name for name, sites in sites_by_zone(self.view.settings).items() if sites[site])
        return f" at {self.view.sites[site]}" + (f" ({zone})" if zone else "")

    def _interval(self, row: int, site: int) -> str:
        lower = rounded(self.view.lower[row, site], self.noise)
        return f"{lower} to {rounded(self.view.upper[row, site], self.noise, self.unit)}"

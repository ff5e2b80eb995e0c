"""From two models' predictions of the same wafers to a comparison."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.evaluation.comparison import (
    LEAST_DIFFERENCE,
    ComparedModel,
    Comparison,
    GroupFigures,
    MeasurementFigures,
    Paired,
    Verdict,
    verdict_of,
)
from hcm_monitor.method import Bools, Floats, Ints
from hcm_monitor.method.jackknife import margin_of
from hcm_monitor.method.metrics import aurc, site_mean
from hcm_monitor.model.facts import Period
from hcm_monitor.scoring.verdicts import out_of_spec
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.kinds import kind_of
from hcm_monitor.table.quality import defined
from hcm_monitor.table.reasons import Reason, has_reason
from hcm_monitor.table.views import MeasurementView

Figure = Callable[[Ints], float]  # of some rows
_MOST_VALUES = 12  # of one context column: the commonest
_TINY = 1e-12  # so that two perfect models are equal


@dataclass(frozen=True)
class Side:
    name: str
    model: CalibratedModel
    table: pl.DataFrame  # as `reissue` gives it; both sides' are row for row

    def view(self, name: str) -> MeasurementView:
        return MeasurementView(self.table, self.model.profile, name)

    def without_offsets(self) -> "Side":
        """With each site's mean error taken out of its predictions."""
        moved = [
            pl.col(predicted) + (pl.col(measured) - pl.col(predicted)).mean().fill_null(0)
            for view in map(self.view, self.model.profile.measurements)
            if not view.kind.is_class
            for predicted, measured in zip(view.columns.pred, view.columns.measured, strict=True)
        ]
        return replace(self, table=self.table.with_columns(moved))


def shared_measurements(first: CalibratedModel, second: CalibratedModel) -> list[str]:
    ours, theirs = first.profile, second.profile
    return [
        name
        for name, measurement in ours.measurements.items()
        if name in theirs.measurements
        and set(ours.targets(name)) == set(theirs.targets(name))
        and measurement.kind == theirs.measurements[name].kind
    ]


def comparison_of(first: Side, second: Side, notes: list[str]) -> Comparison:
    pair = _Pair(first, second)
    overall = pair.group("", "", np.ones(first.table.height, dtype=bool))
    verdict, sentence = _verdict(overall, first.name, second.name)
    settings = {name: first.model.profile.measurements[name] for name in overall.measurements}
    return Comparison(
        verdict=verdict,
        sentence=sentence,
        line=first.model.profile.name,
        first=_described(first),
        second=_described(second),
        period=Period.of(first.table.lazy()),
        units={name: each.unit for name, each in settings.items()},
        classes=[name for name, each in settings.items() if kind_of(each).is_class],
        overall=overall,
        by_context=pair.by_context(),
        notes=[*notes, *_unscored_notes(first, second), *_unscored_notes(second, first)],
    )


def _described(side: Side) -> ComparedModel:
    saved = side.model.saved
    return ComparedModel(id=saved.id, name=side.name, period=saved.training.period)


def _unscored_notes(side: Side, other: Side) -> list[str]:
    count = (side.table["novelty"].is_null() & other.table["novelty"].is_not_null()).sum()
    return (
        [f"Wafers that only {other.name} could score, and that are in no error: {count:,}."] if count else []
    )


def _verdict(overall: GroupFigures, first: str, second: str) -> tuple[Verdict, str]:
    """A gain in one measurement does not make up for a loss in another."""
    better, worse = (
        ", ".join(name for name, each in overall.measurements.items() if each.verdict == verdict)
        for verdict in ("better", "worse")
    )
    if better and worse:
        return "cannot tell", f"Against {first}, {second} errs less in {better}, but more in {worse}."
    if worse:
        return "worse", f"Against {first}, {second} errs more in {worse}."
    if better:
        return "better", f"Against {first}, {second} errs less in {better}."
    between = f"between {first} and {second}"
    return (
        "cannot tell",
        f"These lots show no clear difference in error, of {LEAST_DIFFERENCE:.0%} or more, {between}.",
    )


@dataclass(frozen=True)
class _Pair:
    first: Side
    second: Side

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.first, self.second

    @cached_property
    def lot(self) -> Ints:
        """Rising with time."""
        return self.first.table.select(pl.col("row").min().over("lot")).to_series().to_numpy()

    @cached_property
    def views(self) -> dict[str, list[MeasurementView]]:
        names = shared_measurements(self.first.model, self.second.model)
        return {name: [side.view(name) for side in self.sides] for name in names}

    def by_context(self) -> list[GroupFigures]:
        columns = {
            name: side.table[column].fill_null("").alias("value")
            for side in self.sides
            for name, column in context_columns(side.model.profile).items()
        }
        groups = []
        for name, values in columns.items():
            commonest = (
                values.value_counts().sort("count", "value", descending=[True, False]).head(_MOST_VALUES)
            )
            groups += [
                self.group(name, each, (values == each).to_numpy()) for each in commonest["value"].sort()
            ]
        return groups

    def group(self, column: str, value: str, rows: Bools) -> GroupFigures:
        measurements = {name: found for name in self.views if (found := self._measurement(name, rows))}
        is_flagged = [(side.table["reasons"].list.len() > 0).to_numpy() for side in self.sides]
        is_unfamiliar = [
            side.table.select(has_reason(Reason.UNFAMILIAR)).to_series().to_numpy() for side in self.sides
        ]
        is_out = out_of_spec(self.first.table, self.first.model.profile)
        bad = rows & (False if is_out is None else is_out)
        return GroupFigures(
            column=column,
            value=value,
            wafers=int(rows.sum()),
            lots=len(np.unique(self.lot[rows])),
            measurements=measurements,
            lots_flagged=self._paired([self._share_of_lots(each) for each in is_flagged], rows),
            lots_unfamiliar=self._paired([self._share_of_lots(each) for each in is_unfamiliar], rows),
            out_of_spec=int(bad.sum()),
            escapes=self._paired([_mean_of(~each) for each in is_flagged], bad) if bad.any() else None,
        )

    def _share_of_lots(self, marks: Bools) -> Figure:
        return lambda rows: len(np.unique(self.lot[rows][marks[rows]])) / len(np.unique(self.lot[rows]))

    def _measurement(self, name: str, rows: Bools) -> MeasurementFigures | None:
        """A value is wild only if it is so to both, since one may not know its product."""
        views = self.views[name]
        targets = [side.model.saved.model.targets[name] for side in self.sides]
        is_wild = np.all([target.wild(view.measured) for target, view in zip(targets, views, strict=True)], 0)
        rows = rows & ~is_wild & ~np.isnan(views[0].error) & ~np.isnan(views[1].error)
        if not rows.any():
            return None
        errors = [_error_of(view) for view in views]
        is_class = views[0].kind.is_class
        if is_class:
            error = self._paired([_per_right_class(view) for view in views], rows, is_ratio=True)
            error = replace(
                error, first=errors[0](np.flatnonzero(rows)), second=errors[1](np.flatnonzero(rows))
            )
        else:
            error = self._paired(errors, rows, is_ratio=True)
        return MeasurementFigures(
            wafers=int(rows.sum()),
            lots=len(np.unique(self.lot[rows])),
            error=error,
            aurc=None if is_class else self._paired([_aurc_of(view) for view in views], rows, is_ratio=True),
            coverage=None
            if is_class
            else self._paired([_mean_of(site_mean(view.covered)) for view in views], rows),
            verdict=verdict_of(error),
        )

    def _paired(self, figures: list[Figure], among: Bools, is_ratio: bool = False) -> Paired:
        rows = np.flatnonzero(among)

        def gap(kept: Bools | slice) -> float:
            first, second = (figure(rows[kept]) for figure in figures)
            return float(np.log((second + _TINY) / (first + _TINY))) if is_ratio else second - first

        ends = gap(slice(None)) + np.array([-1, 0, 1]) * margin_of(gap, self.lot[rows])
        ends[1] = gap(slice(None))  # even with no margin
        low, change, high = np.exp(ends) if is_ratio else ends.clip(-1, 1)
        first, second = (figure(rows) for figure in figures)
        return Paired(first=first, second=second, change=float(change), low=defined(low), high=defined(high))


def _mean_of(values: Floats | Bools) -> Figure:
    return lambda rows: float(values[rows].astype(float).mean())


def _error_of(view: MeasurementView) -> Figure:
    return lambda rows: view.kind.overall_error(view.error[rows])


def _per_right_class(view: MeasurementView) -> Figure:
    """Mistakes may be too few for their ratio to mean anything."""
    return lambda rows: (len(rows) + 1) / (len(rows) + 1 - float(view.error[rows].sum()))


def _aurc_of(view: MeasurementView) -> Figure:
    u = view.u
    return lambda rows: aurc(u[rows], view.error[rows])

"""`compare`: the lots that both models can be judged on, and each one's replay of them.

The wafers that logs and a history hold.

From two models' predictions of the same wafers to a comparison.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property

import numpy as np
import polars as pl

from hcm_monitor.alerts.screening import Screen
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.errors import HcmError, NoWafersError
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
from hcm_monitor.evaluation.replay import Arrival, reissue, tables_in
from hcm_monitor.history.facts import recall_wafers
from hcm_monitor.history.line_state import alerts_on_record
from hcm_monitor.history.runs import History
from hcm_monitor.model.saved import Period, SavedModel
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.ledger import PREDICTION_IDS
from hcm_monitor.scoring.state import PASS
from hcm_monitor.scoring.verdicts import out_of_spec
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.capability import margin_of
from hcm_monitor.stats.metrics import aurc, site_mean
from hcm_monitor.table.columns import context_columns, kind_of
from hcm_monitor.table.quality import defined
from hcm_monitor.table.reasons import Reason, has_reason
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Wafers, empty_part
from hcm_monitor.wafers.repeats import wafer_numbers
from hcm_monitor.wording import counted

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


_MOST_WAFERS = 150_000  # the latest of a history: as many as training takes


def on_hand(profile: Profile, history: History | None, logged: Wafers | None) -> Wafers:
    """The usable ones, oldest first. The logs' word stands, where they have the wafer and its results."""
    wafers = empty_part(profile).load()
    if history:
        scored = history.every("predictions", PREDICTION_IDS)
        wafers = recall_wafers(history, profile, scored.select(KEY).tail(_MOST_WAFERS).collect())
        runs = scored.group_by(PASS).agg(pl.col("run").min()).collect()
        runs = wafers.ids.join(runs, PASS, how="left", nulls_equal=True, maintain_order="left")
        wafers = _in_order(wafers, runs.select(pl.arg_sort_by("run", "row")).to_series())
    if logged:
        wafers = merged(logged, wafers, profile)
    return oldest_first(wafers.where(pl.col("problem").is_null()))


def merged(preferred: Wafers, others: Wafers, profile: Profile) -> Wafers:
    """Of a wafer that both have, the preferred version, unless the other has more results."""
    both = Wafers.stacked([preferred, others])
    which = wafer_numbers(both.ids, profile.columns.identity, profile.route.ids_reused_after)
    results = sum(both.column(site).is_not_null().cast(pl.Int64) for site in profile.all_targets())
    ranked = pl.DataFrame({"which": which, "results": results})
    is_best = pl.int_range(pl.len()).over("which") == pl.col("results").arg_max().over("which")
    return both.where(ranked.select(is_best).to_series())


def oldest_first(wafers: Wafers) -> Wafers:
    """Without times, they stay in their order. `row` counts them."""
    ids = wafers.ids.with_columns(row=pl.int_range(pl.len()))
    order = ids.select(pl.arg_sort_by("time", "row")).to_series()
    wafers = _in_order(wafers, order)
    return Wafers(wafers.ids.with_columns(row=pl.int_range(pl.len())), wafers.values)


def _in_order(wafers: Wafers, order: pl.Series) -> Wafers:
    return wafers.take(order.cast(pl.Int64).to_numpy())


def is_seen_by(saved: SavedModel, wafers: Wafers) -> pl.Series:
    """Whether it was trained on each wafer's lot, and not on an older one that had the same id."""
    trained = saved.unseen(["lot", "time"]).unique()
    both = pl.concat([trained, wafers.ids.select("lot", "time")])
    lot = wafer_numbers(both, ["lot"], saved.model.profile.route.ids_reused_after)
    return lot.slice(trained.height).is_in(lot.head(trained.height).implode())


def ask_for_logs(history: History | None) -> HcmError | None:
    """If the history has runs without inputs."""
    if history is None or not history.runs_without_inputs:
        return None
    cause = "The nights of format 1 in this history hold no inputs."
    return HcmError(cause, "Name their logs too, with --metrology if the results are apart.", history.folder)


@dataclass(frozen=True)
class Contestant:
    name: str
    model: CalibratedModel
    wafers: Wafers  # as its own profile reads them


def compare_models(
    contestants: list[Contestant], history: History | None, since: datetime | None, notes: list[str]
) -> Comparison:
    first, second = contestants
    if not shared_measurements(first.model, second.model):
        raise HcmError("These models have no measurement in common.", "Compare two models of one line.")
    ids = _in_both(first.wafers.where(pl.col("time") >= since) if since else first.wafers, second.wafers)
    contestants = [replace(each, wafers=_taken(each.wafers, ids)) for each in contestants]
    is_seen = pl.select(
        pl.any_horizontal(is_seen_by(each.model.saved, each.wafers) for each in contestants)
    ).to_series()
    seen = ids.filter(is_seen)
    if seen.height and (history is None or seen.height == ids.height):
        raise _refusal(seen, ids)
    if seen.height:
        notes = [
            *notes,
            f"Left out, since a model was trained on them: {counted(seen['lot'].n_unique(), 'lot')}.",
        ]
    if since and ids.is_empty():
        raise NoWafersError(f"There is no wafer from {since:%Y-%m-%d %H:%M} on.", "Give an earlier --since.")
    if ids.is_empty():
        raise NoWafersError("There is no wafer that both models can read.", "Check the paths.")

    alerts = alerts_on_record(history) if history else []
    sides = []
    arrival = None
    for each in contestants:
        _require_inputs(each, history)
        profile = each.model.profile
        screen = Screen(each.model.saved.id, profile, alerts)
        wafers, misread = screen.without_misreadings(
            screen.with_gauges_corrected(each.wafers.where(~is_seen))
        )
        arrival = arrival or Arrival.of(wafers, profile, tables_in(history))
        everything = pl.repeat(True, len(wafers), eager=True)
        table = reissue(each.model, wafers, arrival, everything, screen.accepted)
        sides.append(Side(each.name, each.model, table))
    notes = [*notes, *(f"Left out {counted(len(each.lots), 'lot')}: {each.why}." for each in misread)]
    comparison = comparison_of(sides[0], sides[1], notes)
    if not comparison.overall.measurements:
        raise HcmError(
            "None of these wafers is measured.", "Add --metrology, or give lots that have results."
        )
    return comparison


def _in_both(first: Wafers, second: Wafers) -> pl.DataFrame:
    ids = first.ids.select(PASS).unique(maintain_order=True)
    return ids.join(second.ids, PASS, how="semi", nulls_equal=True, maintain_order="left")


def _taken(wafers: Wafers, ids: pl.DataFrame) -> Wafers:
    """In the order of `ids`, which `row` then counts."""
    places = wafers.ids.with_row_index().unique(PASS)
    rows = ids.join(places, PASS, nulls_equal=True, maintain_order="left")["index"]
    taken = wafers.take(rows.cast(pl.Int64).to_numpy())
    return Wafers(taken.ids.with_columns(row=pl.int_range(pl.len())), taken.values)


def _refusal(seen: pl.DataFrame, ids: pl.DataFrame) -> HcmError:
    lots = seen["lot"].unique(maintain_order=True)
    remedy = "Give only later lots."
    last = seen.select(pl.col("time").max()).item()
    if last and (ids["time"] > last).any():
        remedy = f"Give only later lots, or add --since '{last + timedelta(seconds=1):%Y-%m-%d %H:%M:%S}'."
    return HcmError(f"A model was trained on {len(lots):,} of these lots, such as {lots[0]}.", remedy)


def _require_inputs(contestant: Contestant, history: History | None) -> None:
    """A history has only the columns that its own models read."""
    for name in contestant.model.profile.inputs if history else ():
        if history and name not in history.state.inputs and not contestant.wafers.column(name).count():
            cause = f"The history lacks {name!r}, which {contestant.name} uses."
            raise HcmError(cause, "Name the logs too.", history.folder)

"""Comparing two models: the wafers on which to judge them, each one's replay of them, and the figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TypeVar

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
)
from hcm_monitor.evaluation.replay import Arrival, replay_predictions
from hcm_monitor.history.line_state import alerts_on_record
from hcm_monitor.history.runs import History
from hcm_monitor.model.saved import Period, SavedModel
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.state import PASS, PREDICTION_IDS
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

Data = TypeVar("Data")

_MOST_WAFERS = 150_000  # the latest of a history: as many as training takes
_MOST_VALUES = 12  # of one context column: the commonest
_TINY = 1e-12  # so that two perfect models are equal


# The wafers


def gather_wafers(profile: Profile, history: History | None, logged: Wafers | None) -> Wafers:
    """Gather the usable wafers of a history and of logs, oldest first."""
    wafers = empty_part(profile).load()
    if history:
        scored = history.every("predictions", PREDICTION_IDS)
        wafers = history.recall(scored.select(KEY).tail(_MOST_WAFERS).collect(), profile)
        runs = scored.group_by(PASS).agg(pl.col("run").min()).collect()
        runs = wafers.ids.join(runs, PASS, how="left", nulls_equal=True, maintain_order="left")
        wafers = _in_order(wafers, runs.select(pl.arg_sort_by("run", "row")).to_series())
    if logged:
        wafers = merged(logged, wafers, profile)
    return oldest_first(wafers.where(pl.col("problem").is_null()))


def merged(preferred: Wafers, others: Wafers, profile: Profile) -> Wafers:
    """Stack two sets. Of a wafer that is in both, the preferred one stays, unless it has fewer results."""
    both = Wafers.stacked([preferred, others])
    which = wafer_numbers(both.ids, profile.columns.identity, profile.route.ids_reused_after)
    results = sum(both.column(site).is_not_null().cast(pl.Int64) for site in profile.all_targets())
    ranked = pl.DataFrame({"which": which, "results": results})
    is_best = pl.int_range(pl.len()).over("which") == pl.col("results").arg_max().over("which")
    return both.where(ranked.select(is_best).to_series())


def oldest_first(wafers: Wafers) -> Wafers:
    """Sort by time. Wafers without times stay in their order."""
    return _in_order(wafers, wafers.ids.select(pl.arg_sort_by("time", pl.int_range(pl.len()))).to_series())


def _in_order(wafers: Wafers, order: pl.Series) -> Wafers:
    """Take these rows, and number them anew."""
    taken = wafers.take(order.cast(pl.Int64).to_numpy())
    return Wafers(taken.ids.with_columns(row=pl.int_range(pl.len())), taken.values)


def is_seen_by(saved: SavedModel, wafers: Wafers) -> pl.Series:
    """Mark the wafers on whose lots a model was trained. An older lot with the same id does not count."""
    trained = saved.unseen(["lot", "time"]).unique()
    both = pl.concat([trained, wafers.ids.select("lot", "time")])
    lot = wafer_numbers(both, ["lot"], saved.model.profile.route.ids_reused_after)
    return lot.slice(trained.height).is_in(lot.head(trained.height).implode())


def ask_for_logs(history: History | None) -> HcmError | None:
    """Return a request for the logs, if the history has runs without inputs."""
    if history is None or not history.runs_without_inputs:
        return None
    cause = "The nights of format 1 in this history hold no inputs."
    return HcmError(cause, "Name their logs too, with --metrology if the results are apart.", history.folder)


# The replays


@dataclass(frozen=True)
class ModelWithWafers:
    name: str
    model: CalibratedModel
    wafers: Wafers  # as its own profile reads them


@dataclass(frozen=True)
class Side:
    """One model's predictions in a comparison."""

    name: str
    model: CalibratedModel
    table: pl.DataFrame  # as `replay_predictions` gives it; both sides' are row for row

    def view(self, name: str) -> MeasurementView:
        return MeasurementView(self.table, self.model.profile, name)


def compare_models(
    models: list[ModelWithWafers], history: History | None, since: datetime | None, notes: list[str]
) -> Comparison:
    """Replay two models on the wafers that both can read and neither was trained on, and compare them."""
    first, second = models
    if not _shared_measurements(first.model.profile, second.model.profile):
        raise HcmError("These models have no measurement in common.", "Compare two models of one line.")
    ids = first.wafers.ids.filter(pl.col("time") >= since if since else True)[:, PASS].unique(
        maintain_order=True
    )
    ids = ids.join(second.wafers.ids, PASS, how="semi", nulls_equal=True, maintain_order="left")
    if since and ids.is_empty():
        raise NoWafersError(f"There is no wafer from {since:%Y-%m-%d %H:%M} on.", "Give an earlier --since.")
    if ids.is_empty():
        raise NoWafersError("There is no wafer that both models can read.", "Check the paths.")
    first, second = (replace(each, wafers=_with_ids(each.wafers, ids)) for each in models)
    is_seen = is_seen_by(first.model.saved, first.wafers) | is_seen_by(second.model.saved, second.wafers)
    if is_seen.all() or (is_seen.any() and history is None):
        raise _refusal(ids.filter(is_seen), ids)
    if seen_lots := ids["lot"].filter(is_seen).n_unique():
        notes = [*notes, f"Left out, since a model was trained on them: {counted(seen_lots, 'lot')}."]

    alerts = alerts_on_record(history) if history else []
    sides = []
    arrival = None
    for each in (first, second):
        _require_inputs(each, history)
        screen = Screen(each.model.saved.id, each.model.profile, alerts)
        wafers, misread = screen.without_misreadings(
            screen.with_gauges_corrected(each.wafers.where(~is_seen))
        )
        arrival = arrival or Arrival.of(wafers, each.model.profile, history)
        table = replay_predictions(each.model, wafers, arrival, np.ones(len(wafers), bool), screen.accepted)
        sides.append(Side(each.name, each.model, table))
    notes = [*notes, *(f"Left out {counted(len(each.lots), 'lot')}: {each.why}." for each in misread)]
    comparison = comparison_of(sides[0], sides[1], notes)
    if not comparison.overall.measurements:
        remedy = "Add --metrology, or give lots that have results."
        raise HcmError("None of these wafers is measured.", remedy)
    return comparison


def _with_ids(wafers: Wafers, ids: pl.DataFrame) -> Wafers:
    places = wafers.ids.with_row_index().unique(PASS)
    return _in_order(wafers, ids.join(places, PASS, nulls_equal=True, maintain_order="left")["index"])


def _refusal(seen: pl.DataFrame, ids: pl.DataFrame) -> HcmError:
    lots = seen["lot"].unique(maintain_order=True)
    remedy = "Give only later lots."
    last = seen.select(pl.col("time").max()).item()
    if last and (ids["time"] > last).any():
        remedy = f"Give only later lots, or add --since '{last + timedelta(seconds=1):%Y-%m-%d %H:%M:%S}'."
    return HcmError(f"A model was trained on {len(lots):,} of these lots, such as {lots[0]}.", remedy)


def _require_inputs(compared: ModelWithWafers, history: History | None) -> None:
    """Refuse a history that lacks an input, since it has only the columns that its own models read."""
    for name in compared.model.profile.inputs:
        if history and name not in history.state.inputs and not compared.wafers.column(name).count():
            cause = f"The history lacks {name!r}, which {compared.name} uses."
            raise HcmError(cause, "Name the logs too.", history.folder)


def _shared_measurements(ours: Profile, theirs: Profile) -> list[str]:
    return [
        name
        for name, measurement in ours.measurements.items()
        if name in theirs.measurements
        and set(ours.targets(name)) == set(theirs.targets(name))
        and measurement.kind == theirs.measurements[name].kind
    ]


# The figures


def comparison_of(first: Side, second: Side, notes: Sequence[str] = ()) -> Comparison:
    """Compare two models' predictions of the same wafers."""
    figures = _Figures(first, second)
    overall = figures.of_group("", "", np.ones(first.table.height, dtype=bool))
    verdict, sentence = _overall_verdict(overall, first.name, second.name)
    settings = {name: first.model.profile.measurements[name] for name in overall.measurements}
    notes = list(notes)
    for side, other in ((first, second), (second, first)):
        if count := (side.table["novelty"].is_null() & other.table["novelty"].is_not_null()).sum():
            notes.append(f"Wafers that only {other.name} could score, and that are in no error: {count:,}.")
    ours, theirs = _specs(first.model.profile), _specs(second.model.profile)
    if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        notes.append(
            f"The models have different specs for {', '.join(differing)}. Each flags by its own, and bad "
            f"wafers are those that fail {first.name}'s. `calibrate` can give both one spec."
        )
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
        by_context=figures.by_context(),
        notes=notes,
    )


def _specs(profile: Profile) -> dict[str, object]:
    return {
        name: (each.spec, [zone for zone in each.zones.values() if zone.spec])
        for name, each in profile.measurements.items()
        if each.has_spec
    }


def _described(side: Side) -> ComparedModel:
    return ComparedModel(id=side.model.saved.id, name=side.name, period=side.model.saved.training.period)


def _verdict(error: Paired) -> Verdict:
    if error.high is not None and error.high < 1 - LEAST_DIFFERENCE:
        return "better"
    if error.low is not None and 1 / error.low < 1 - LEAST_DIFFERENCE:
        return "worse"
    return "cannot tell"


def _overall_verdict(overall: GroupFigures, first: str, second: str) -> tuple[Verdict, str]:
    """Judge all measurements together. A gain in one does not make up for a loss in another."""
    better = ", ".join(name for name, each in overall.measurements.items() if each.verdict == "better")
    worse = ", ".join(name for name, each in overall.measurements.items() if each.verdict == "worse")
    against = f"Compared with {first}, {second} has"
    if better and worse:
        return "cannot tell", f"{against} smaller errors in {better}, but larger ones in {worse}."
    if worse:
        return "worse", f"{against} larger errors in {worse}."
    if better:
        return "better", f"{against} smaller errors in {better}."
    difference = f"difference in error ({LEAST_DIFFERENCE:.0%} or more)"
    return "cannot tell", f"These lots show no clear {difference} between {first} and {second}."


class _Figures:
    """Works out both sides' figures on any group of their wafers. Each list has an entry for each side."""

    def __init__(self, first: Side, second: Side) -> None:
        self.sides = [first, second]
        self.lot = (
            first.table.select(pl.col("row").min().over("lot")).to_series().to_numpy()
        )  # rises with time
        names = _shared_measurements(first.model.profile, second.model.profile)
        self.views = {name: [side.view(name) for side in self.sides] for name in names}
        self.is_flagged = self._marks(pl.col("reasons").list.len() > 0)
        self.is_unfamiliar = self._marks(has_reason(Reason.UNFAMILIAR))
        self.is_out = out_of_spec(first.table, first.model.profile)

    def _marks(self, condition: pl.Expr) -> list[Bools]:
        return [side.table.select(condition).to_series().to_numpy() for side in self.sides]

    def by_context(self) -> list[GroupFigures]:
        columns = {}
        for side in self.sides:
            for name, column in context_columns(side.model.profile).items():
                columns[name] = side.table[column].fill_null("").alias("value")
        groups = []
        for name, values in columns.items():
            counts = values.value_counts().sort("count", "value", descending=[True, False])
            for value in counts["value"].head(_MOST_VALUES).sort():
                groups.append(self.of_group(name, value, (values == value).to_numpy()))
        return groups

    def of_group(self, column: str, value: str, rows: Bools) -> GroupFigures:
        bad = rows & (False if self.is_out is None else self.is_out)
        is_unflagged = [~each for each in self.is_flagged]
        return GroupFigures(
            column=column,
            value=value,
            wafers=int(rows.sum()),
            lots=self._lots(rows),
            measurements={name: found for name in self.views if (found := self._of_measurement(name, rows))},
            lots_flagged=self._paired(self._share_of_lots, self.is_flagged, rows),
            lots_unfamiliar=self._paired(self._share_of_lots, self.is_unfamiliar, rows),
            out_of_spec=int(bad.sum()),
            escapes=self._paired(_mean, is_unflagged, bad) if bad.any() else None,
        )

    def _of_measurement(self, name: str, rows: Bools) -> MeasurementFigures | None:
        views = self.views[name]
        targets = [side.model.saved.model.targets[name] for side in self.sides]
        # A value is an outlier only if it is one to both models, since one may not know its product.
        is_outlier = targets[0].wild(views[0].measured) & targets[1].wild(views[1].measured)
        rows = rows & ~is_outlier & ~np.isnan(views[0].error) & ~np.isnan(views[1].error)
        if not rows.any():
            return None
        ranking = coverage = None
        if views[0].kind.is_class:
            error = self._paired(_per_right_class, views, rows, is_ratio=True)
            error = replace(error, first=_error(views[0], rows), second=_error(views[1], rows))
        else:
            error = self._paired(_error, views, rows, is_ratio=True)
            ranking = self._paired(_aurc, views, rows, is_ratio=True)
            coverage = self._paired(_mean, [site_mean(view.covered) for view in views], rows)
        return MeasurementFigures(
            wafers=int(rows.sum()),
            lots=self._lots(rows),
            error=error,
            aurc=ranking,
            coverage=coverage,
            verdict=_verdict(error),
        )

    def _paired(
        self, figure: Callable[[Data, Ints], float], data: list[Data], among: Bools, is_ratio: bool = False
    ) -> Paired:
        """Work out a figure of each side's data, and its change with a range from a jackknife over lots."""

        def gap(rows: Ints) -> float:
            first, second = (figure(each, rows) for each in data)
            return float(np.log((second + _TINY) / (first + _TINY))) if is_ratio else second - first

        rows = np.flatnonzero(among)
        middle = gap(rows)
        margin = margin_of(lambda kept: gap(rows[kept]), self.lot[rows])
        gaps = np.array([middle - margin, middle, middle + margin])
        low, change, high = np.exp(gaps) if is_ratio else gaps.clip(-1, 1)
        first, second = (figure(each, rows) for each in data)
        return Paired(first=first, second=second, change=float(change), low=defined(low), high=defined(high))

    def _lots(self, rows: Bools | Ints) -> int:
        return len(np.unique(self.lot[rows]))

    def _share_of_lots(self, marks: Bools, rows: Ints) -> float:
        return self._lots(rows[marks[rows]]) / self._lots(rows)


def _mean(values: Floats | Bools, rows: Ints) -> float:
    return float(values[rows].astype(float).mean())


def _error(view: MeasurementView, rows: Bools | Ints) -> float:
    return view.kind.overall_error(view.error[rows])


def _per_right_class(view: MeasurementView, rows: Ints) -> float:
    """Return 1 ÷ the share right, since mistakes may be too few for their own ratio to mean anything."""
    return (len(rows) + 1) / (len(rows) + 1 - float(view.error[rows].sum()))


def _aurc(view: MeasurementView, rows: Ints) -> float:
    return aurc(view.u[rows], view.error[rows])

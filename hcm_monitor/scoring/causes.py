"""Why wafers are predicted as they are: every cause for each wafer, or the main causes for each lot."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.model.explaining import MEAN_OF_SITES, Explainer
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.stats.metrics import site_mean
from hcm_monitor.table.causes import CAUSES, RECENT, REST, UNEXPLAINED
from hcm_monitor.table.reasons import Reason
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Wafers

_MOST_GROUPS = 12  # whose effect on a lot is worked out. The others take one step together
_MOST_SHOWN = 4
_LEAST_SHOWN = 0.05  # standard deviations of the measurement
_TEXTS = [*KEY, "measurement", "cause", "group", "label", "usual_label"]
_NUMBERS = ["value", "usual", "effect", "usual_prediction", "prediction"]
_OF_WAFERS = pl.Schema(dict.fromkeys(_TEXTS, pl.String()) | dict.fromkeys(_NUMBERS, pl.Float64()))


@dataclass(frozen=True)
class _Readings:
    """What each cause was, in some wafers or in the means of some. The contexts come first."""

    explainer: Explainer
    labels: list[list[str]]  # by context, and then by wafer
    values: Floats  # (wafers, other causes)
    usual: Floats

    def table(self, wafer: Ints, cause: Ints) -> pl.DataFrame:
        """Describe each pair of a wafer and a cause."""
        explainer = self.explainer
        contexts = explainer.usual_context
        names: list[dict[str, Any]] = [
            {"cause": name, "group": name, "usual_label": usual} for name, usual in contexts.items()
        ]
        summaries = Counter(explainer.signals)
        for name, signal, group in zip(explainer.causes, explainer.signals, explainer.groups, strict=True):
            members = explainer.members[group]
            others = [f"the other summaries of {signal}"] if summaries[signal] > 1 else []
            others += [each for each in members if each != signal]
            names.append({"cause": name, "group": ", ".join(members), "together_with": others})
        schema = {
            name: (CAUSES | _OF_WAFERS)[name] for name in ("cause", "group", "usual_label", "together_with")
        }
        labels = pl.Series([label for own in self.labels for label in own] + [None], dtype=pl.String)
        other = np.where(cause < len(contexts), -1, cause - len(contexts))  # the last, RECENT, has no value
        return pl.from_dicts(names, schema)[cause, :].with_columns(
            label=labels.gather(np.minimum(cause * len(self.values) + wafer, len(labels) - 1)),
            value=pl.Series(self.values[wafer, other], nan_to_null=True),
            usual=pl.Series(self.usual[wafer, other], nan_to_null=True),
        )


def _readings(explainer: Explainer, wafers: Wafers) -> _Readings:
    labels = [wafers.column(name).fill_null("").to_list() for name in explainer.usual_context]
    return _Readings(explainer, labels, *explainer.readings(wafers))


def causes_of_wafers(explainer: Explainer, wafers: Wafers, table: pl.DataFrame) -> pl.DataFrame:
    """Make a row for each wafer, numeric measurement and cause. `table` has their predictions."""
    names = explainer.measurements
    if not names or not len(wafers):
        return _OF_WAFERS.to_frame()
    readings = _readings(explainer, wafers)
    turns = explainer.groups.argsort(kind="stable").argsort()  # a group's members follow each other
    steps = np.tile(turns, (len(wafers), 1))
    found = explainer.effects(
        explainer.encode(wafers, readings.values), steps, np.full(len(wafers), MEAN_OF_SITES)
    )
    effects = np.hstack([found.of_contexts, found.of_steps[:, turns]])
    views = [MeasurementView(table, explainer.profile, name) for name in names]
    predictions = np.column_stack([view.predicted.mean(1) for view in views])
    effects[:, -1] += predictions - found.usual - effects.sum(1)  # the drift correction

    wafer, name, cause = np.indices((len(wafers), len(names), effects.shape[1])).reshape(3, -1)
    rows = readings.table(wafer, cause).with_columns(
        *table[wafer, KEY],
        measurement=pl.Series(names).gather(name),
        effect=effects[wafer, cause, name],
        usual_prediction=found.usual[wafer, name],
        prediction=predictions[wafer, name],
    )
    return rows[:, _OF_WAFERS.names()]


@dataclass(frozen=True)
class _Case:
    """The wafers of one lot that are explained in one measurement."""

    view: MeasurementView
    lot: Ints  # all of its rows
    rows: Ints
    selection: str
    site: int

    @property
    def sites(self) -> slice:
        return slice(None) if self.site == MEAN_OF_SITES else slice(self.site, self.site + 1)

    def about(self, ids: list[str]) -> dict[str, Any]:
        view = self.view
        prediction = float(view.predicted[self.rows, self.sites].mean())
        return {
            "measurement": view.name,
            "site": None if self.site == MEAN_OF_SITES else view.sites[self.site],
            "selection": self.selection,
            "wafers": [ids[row] for row in self.rows.tolist()],
            "measured_out": int(view.is_out_as_measured[self.rows].sum()),
            "prediction": prediction,
            "effect": prediction - float(view.raw_predicted[self.rows, self.sites].mean()),  # of RECENT
        }

    def unexplained(self, ids: list[str]) -> dict[str, Any]:
        """Compare results with predictions: of the chosen wafers, or else of the lot's other ones."""
        for rows in (self.rows, self.lot):
            measured = self.view.measured[rows, self.sites]
            predicted = self.view.predicted[rows, self.sites]
            is_read = ~np.isnan(measured - predicted)
            if is_read.any():
                value = float(measured[is_read].mean())
                usual = float(predicted[is_read].mean())
                wafers = [ids[row] for row in rows[is_read.any(1)].tolist()]
                return {"wafers": wafers, "value": value, "usual": usual, "effect": value - usual}
        return {}


def _cases(view: MeasurementView, lots: list[Ints]) -> Iterator[_Case]:
    """Choose each lot's wafers that are out of spec, or else those that are flagged, or else all."""
    reasons = view.table["reasons"]
    is_out = reasons.list.contains(Reason.OUT_OF_SPEC.label(view.name)).to_numpy()
    is_near = reasons.list.contains(Reason.NEAR_SPEC.label(view.name)).to_numpy()
    labels = [Reason.UNFAMILIAR.label(), *(reason.label(view.name) for reason in Reason)]
    is_flagged = reasons.list.eval(pl.element().is_in(labels)).list.any().to_numpy()
    is_predicted = ~np.isnan(view.predicted[:, 0])  # an earlier model may have lacked this measurement
    past_spec = view.past_spec(view.best_known)
    is_high = (past_spec == view.best_known - view.upper_spec)[np.arange(len(view)), past_spec.argmax(1)]
    for lot in lots:
        for selection, is_chosen in [("out of spec", is_out), ("flagged", is_flagged), ("all", is_predicted)]:
            rows = lot[is_chosen[lot] & is_predicted[lot]]
            if not len(rows):
                continue
            site = MEAN_OF_SITES
            if selection == "out of spec" or is_near[rows].any():
                worst = rows[past_spec[rows].max(1).argmax()]
                rows = rows[is_high[rows] == is_high[worst]]  # thick and thin ones would cancel out
                site = int(past_spec[rows].sum(0).argmax()) if len(view.sites) > 1 else site
            yield _Case(view, lot, rows, selection, site)
            break


def causes_of_lots(explainer: Explainer, wafers: Wafers, table: pl.DataFrame) -> pl.DataFrame:
    """Make the rows of CAUSES, without `run`. `table` has the wafers' predictions and verdicts."""
    by_lot = table[:, ["lot"]].with_row_index().group_by("lot", maintain_order=True).agg("index")
    lots = [np.array(rows) for rows in by_lot["index"].to_list()]
    views = [MeasurementView(table, explainer.profile, name) for name in explainer.measurements]
    cases = sorted((case for view in views for case in _cases(view, lots)), key=lambda case: case.lot[0])
    if not cases:
        return CAUSES.to_frame()
    usual, main = _main_causes(explainer, wafers, cases)
    ids = table["wafer"].to_list()
    starts = table.select("lot", pl.col("time").min().over("lot"))[[int(case.lot[0]) for case in cases], :]
    about = pl.from_dicts([case.about(ids) for case in cases], CAUSES).with_row_index("case")
    about = about.with_columns(*starts, usual_prediction=usual)
    results = pl.from_dicts([case.unexplained(ids) for case in cases], CAUSES).with_row_index("case")

    recent = about.select("case", "effect", cause=pl.lit(RECENT))
    rows = pl.concat([main, recent], how="diagonal_relaxed")
    rows = rows.with_columns(pl.col("effect").sum().over("case", "cause")).unique(["case", "cause"])
    rows = rows.sort(-pl.col("effect").abs(), "cause")
    listed = np.bincount(rows["case"], rows["effect"])
    rest = about.select("case", cause=pl.lit(REST), effect=pl.col("prediction") - usual - listed)
    results = results.drop_nulls("effect").with_columns(cause=pl.lit(UNEXPLAINED))
    rows = pl.concat([rows, rest, results], how="diagonal_relaxed").sort("case", maintain_order=True)
    of_case = about.drop("case")[rows["case"], :]
    return rows.select(pl.coalesce(column.name, column) for column in of_case)


def _main_causes(explainer: Explainer, wafers: Wafers, cases: list[_Case]) -> tuple[Floats, pl.DataFrame]:
    """Give each case's usual prediction, and rows for its largest contexts and groups.

    What is explained is the mean of a case's wafers, which costs no more than one wafer.
    """
    distinct = {(case.rows.tobytes(), case.site): case for case in cases}
    places = {key: place for place, key in enumerate(distinct)}
    own = np.array([places[case.rows.tobytes(), case.site] for case in cases])
    name = np.array([explainer.measurements.index(case.view.name) for case in cases])
    sets = [case.rows for case in distinct.values()]
    each = _readings(explainer, wafers)
    labels = [
        [", ".join(sorted({of_wafers[row] for row in rows.tolist()})) for rows in sets]
        for of_wafers in each.labels
    ]
    readings = _Readings(explainer, labels, _means(each.values, sets), _means(each.usual, sets))
    encoded = _means(explainer.encode(wafers, each.values), sets).astype(np.float32)

    # The groups that seem to matter most take a step each.
    rough = explainer.rough_effects(encoded)
    by_group = np.zeros((len(explainer.causes), len(sets)))
    np.add.at(by_group, explainer.groups, rough.max(2).T)
    ranks = (-by_group.T).argsort(1, kind="stable").argsort(1)
    steps = ranks[:, explainer.groups].clip(max=_MOST_GROUPS)
    found = explainer.effects(encoded, steps, np.array([case.site for case in distinct.values()]))

    effects = np.hstack([found.of_contexts, found.of_steps[:, :_MOST_GROUPS]])[own, :, name]
    least = _LEAST_SHOWN * np.array([[explainer.model.targets[case.view.name].scale] for case in cases])
    is_among_largest = (-np.abs(effects)).argsort(1).argsort(1) < _MOST_SHOWN
    case, step = np.nonzero(is_among_largest & (np.abs(effects) > least))
    is_member = steps[own[case]] == step[:, None] - len(labels)
    leader = np.where(is_member, rough[own[case], :, name[case]], -1).argmax(1)
    cause = np.where(step < len(labels), step, len(labels) + leader)
    rows = readings.table(own[case], cause).with_columns(case=case, effect=effects[case, step])
    return found.usual[own, name], rows


def _means(values: Floats, sets: list[Ints]) -> Floats:
    """Take the mean of each set of rows, leaving out gaps."""
    return np.array([site_mean(values[rows].T) for rows in sets])

"""Why wafers are predicted as they are: every cause for each wafer, or the main causes for each lot."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hcm_monitor.model.explaining import MEAN_OF_SITES, Explainer
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.table.causes import CAUSES, RECENT, REST, UNEXPLAINED
from hcm_monitor.table.reasons import Reason
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import KEY, Wafers

_MOST_GROUPS = 12  # whose effect on a lot is worked out. The others take one step together
_MOST_SHOWN = 4
_LEAST_SHOWN = 0.05  # standard deviations of the measurement
_OF_WAFERS = ["measurement", "cause", "value", "usual", "effect", "label", "usual_label"]
_OF_WAFERS += ["usual_prediction", "prediction"]
WAFER_CAUSES = pl.Schema({**dict.fromkeys(KEY, pl.String()), **{name: CAUSES[name] for name in _OF_WAFERS}})
WAFER_CAUSES["group"] = pl.String()


def causes_of_wafers(explainer: Explainer, wafers: Wafers, table: pl.DataFrame) -> pl.DataFrame:
    """Make a row for each wafer, numeric measurement and cause. `table` has their predictions."""
    names = explainer.measurements
    if not names or not len(wafers):
        return WAFER_CAUSES.to_frame()
    in_groups = explainer.groups.argsort(kind="stable").argsort()  # members follow each other
    steps = np.tile(in_groups, (len(wafers), 1))
    found = explainer.effects(explainer.encode(wafers), steps, np.full(len(wafers), MEAN_OF_SITES))
    effects = np.hstack([found.of_contexts, found.of_steps[:, in_groups]])
    views = [MeasurementView(table, explainer.profile, name) for name in names]
    predictions = np.column_stack([view.predicted.mean(1) for view in views])
    effects[:, -1] += predictions - found.usual - effects.sum(1)  # the drift correction

    contexts = explainer.usual_context
    blank = np.full((len(wafers), len(contexts)), np.nan)
    values, usual = (np.hstack([blank, each]) for each in explainer.readings(wafers))
    groups = [", ".join(_signals_with(explainer, cause)) for cause in range(len(explainer.causes))]
    wafer, name, cause = np.indices((len(wafers), len(names), effects.shape[1])).reshape(3, -1)
    labels = pl.concat([*map(wafers.column, contexts), pl.Series([None] * len(wafers), dtype=pl.String)])
    context = cause.clip(max=len(contexts))
    columns = {
        "measurement": pl.Series(names).gather(name),
        "cause": pl.Series([*contexts, *explainer.causes]).gather(cause),
        "value": values[wafer, cause],
        "usual": usual[wafer, cause],
        "effect": effects[wafer, cause, name],
        "label": labels.gather(context * len(wafers) + wafer),
        "usual_label": pl.Series([*contexts.values(), None], dtype=pl.String).gather(context),
        "usual_prediction": found.usual[wafer, name],
        "prediction": predictions[wafer, name],
        "group": pl.Series([*contexts, *groups]).gather(cause),
    }
    return table[wafer, KEY].hstack(pl.DataFrame(columns, nan_to_null=True))


def _signals_with(explainer: Explainer, cause: int) -> list[str]:
    members = np.flatnonzero(explainer.groups == explainer.groups[cause])
    return list(dict.fromkeys(explainer.signals[member] for member in members))


@dataclass(frozen=True)
class _Case:
    """The wafers of one lot that are explained in one measurement."""

    view: MeasurementView
    lot: Ints  # all of its rows
    rows: Ints
    selection: str
    site: int

    def at_site(self, values: Floats) -> Floats:
        return values if self.site == MEAN_OF_SITES else values[:, [self.site]]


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
    """Make the rows of CAUSES, without `run`. `table` has the wafers' predictions and verdicts.

    What is explained is the mean of a lot's chosen wafers, which costs no more than one wafer.
    """
    lots = [
        np.array(rows) for rows in table[:, ["lot"]].with_row_index().group_by("lot").agg("index")["index"]
    ]
    views = [MeasurementView(table, explainer.profile, name) for name in explainer.measurements]
    cases = [case for view in views for case in _cases(view, sorted(lots, key=min))]
    if not cases:
        return CAUSES.to_frame()
    distinct = {(case.rows.tobytes(), case.site): case for case in cases}
    encoded = explainer.encode(wafers)
    means = np.array([encoded[case.rows].mean(0) for case in distinct.values()])

    rough = explainer.rough_effects(means)
    by_group = np.zeros((len(explainer.causes), len(means)))
    np.add.at(by_group, explainer.groups, rough.max(2).T)
    ranks = (-by_group.T).argsort(1, kind="stable").argsort(1)
    steps = ranks[:, explainer.groups].clip(max=_MOST_GROUPS)
    found = explainer.effects(means, steps, np.array([case.site for case in distinct.values()]))

    values, usual = explainer.readings(wafers)
    ids = table["wafer"].to_numpy()
    labels = {name: wafers.column(name).fill_null("").to_numpy() for name in explainer.usual_context}
    place_of = {key: place for place, key in enumerate(distinct)}
    rows: list[dict[str, Any]] = []
    for case in cases:
        view = case.view
        own = place_of[case.rows.tobytes(), case.site]
        name = explainer.measurements.index(view.name)
        prediction = case.at_site(view.predicted[case.rows]).mean()
        recent = prediction - case.at_site(view.raw_predicted[case.rows]).mean()
        effects = np.concatenate([found.of_contexts[own, :, name], found.of_steps[own, :_MOST_GROUPS, name]])
        least = _LEAST_SHOWN * explainer.model.targets[view.name].scale
        causes = []
        for place in np.argsort(-np.abs(effects))[:_MOST_SHOWN]:
            if abs(effects[place]) < least:
                break
            if place < len(labels):
                context = list(labels)[place]
                label = ", ".join(sorted(set(labels[context][case.rows])))
                cause = {"cause": context, "label": label, "usual_label": explainer.usual_context[context]}
            else:
                members = np.flatnonzero(steps[own] == place - len(labels))
                leader = members[rough[own, members, name].argmax()]
                if explainer.causes[leader] == RECENT:
                    recent += effects[place]
                    continue
                readings = values[case.rows, leader]
                readings = readings[~np.isnan(readings)]
                cause = {
                    "cause": explainer.causes[leader],
                    "together_with": _others(explainer, leader),
                    "value": readings.mean() if len(readings) else None,
                    "usual": usual[case.rows, leader].mean(),
                }
            causes.append(cause | {"effect": effects[place]})
        causes.append({"cause": RECENT, "effect": recent})
        causes.sort(key=lambda cause: -abs(cause["effect"]))
        rest = prediction - found.usual[own, name] - sum(cause["effect"] for cause in causes)
        causes += [{"cause": REST, "effect": rest}, *_unexplained(case, ids)]
        about = {
            "row": case.lot[0],
            "measurement": view.name,
            "site": None if case.site == MEAN_OF_SITES else view.sites[case.site],
            "selection": case.selection,
            "wafers": ids[case.rows].tolist(),
            "measured_out": view.is_out_as_measured[case.rows].sum(),
            "usual_prediction": found.usual[own, name],
            "prediction": prediction,
        }
        rows += [about | cause for cause in causes]
    listed = pl.DataFrame(rows, schema={"row": pl.Int64, **CAUSES}).sort("row", maintain_order=True)
    starts = table.select("lot", pl.col("time").min().over("lot"))[listed["row"], :]
    return listed.drop("row").with_columns(starts)


def _others(explainer: Explainer, leader: int) -> list[str]:
    own = explainer.signals[leader]
    summaries = [f"the other summaries of {own}"] if explainer.signals.count(own) > 1 else []
    return summaries + [signal for signal in _signals_with(explainer, leader) if signal != own]


def _unexplained(case: _Case, ids: Any) -> Iterator[dict[str, Any]]:
    """Compare results with predictions: of the chosen wafers, or else of the lot's other ones."""
    for rows in (case.rows, case.lot):
        measured = case.at_site(case.view.measured[rows])
        residual = measured - case.at_site(case.view.predicted[rows])
        is_read = ~np.isnan(residual)
        if is_read.any():
            value = measured[is_read].mean()
            effect = residual[is_read].mean()
            wafers = ids[rows[is_read.any(1)]].tolist()
            yield {
                "cause": UNEXPLAINED,
                "wafers": wafers,
                "value": value,
                "usual": value - effect,
                "effect": effect,
            }
            return

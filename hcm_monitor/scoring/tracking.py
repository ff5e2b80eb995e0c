"""What measured wafers do to the predictions of others.

They correct them for drift. And an unfamiliar state of the line is trusted once the wafers measured in it
were fine and well predicted.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.alerts.effects import AlertEffects, Waiver
from hcm_monitor.alerts.sensors import SensorFault
from hcm_monitor.calibration.record import CalibratedModel, Calibration, thresholds
from hcm_monitor.model import outputs
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.model import DriftCorrection, Model, Tracker, usual_tracker
from hcm_monitor.profile import ColumnOrigin
from hcm_monitor.readers.frames import places_in, with_series
from hcm_monitor.scoring.state import PASS, rows_for
from hcm_monitor.scoring.verdicts import judge
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.covariance import NeighbourFinder, Places, horizon
from hcm_monitor.stats.drift import Evidence
from hcm_monitor.stats.novelty import Novelty
from hcm_monitor.table.columns import (
    NEW_CONDITIONS,
    REGION,
    SHARED,
    STATE,
    batch_columns,
    columns_of,
    context_columns,
    site_series,
)
from hcm_monitor.table.reasons import Reason, reason_codes
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers

_ROUNDING = 1e-6  # must not flag the very wafer that set a limit

QUALIFIED = "unlike the training wafers, but measured wafers like it were fine and well predicted"
MOST_QUALIFYING = 400
_LATEST = 20  # measured wafers of a state that count
_FEWEST_WAFERS = 5
FEWEST_LOTS = 2
_MOST_MISPREDICTED = 0.2
_MOST_OFF = 0.5  # by over half the limit for that: a steady bias may never cross it
_NEARLY_ALL = 0.8  # of the sites
_LARGEST = 1e38  # that float32 holds
_NEARER = 0.7  # of a wafer's novelty; a measured one that is odd in some other way is further off than this

_CONDITION = pl.Struct({"what": pl.String, "size": pl.Float32})
NO_CONDITIONS = pl.Series(NEW_CONDITIONS, [[]], dtype=pl.List(_CONDITION))


def trackers_in_use(calibrated: CalibratedModel, has_history: bool) -> dict[str, Tracker]:
    """Pick the trackers. Those of a wrapped prediction, or of a model that learned none, need a history."""
    model = calibrated.saved.model
    if model.tracking is None:
        return _default_trackers(calibrated) if has_history else {}
    trackers = {}
    for name, tracker in model.tracking.trackers.items():
        is_wrapped = isinstance(model.profile.measurements[model.head_behind(name)].origin, ColumnOrigin)
        if has_history or not is_wrapped:
            trackers[name] = tracker
    return trackers


def _default_trackers(calibrated: CalibratedModel) -> dict[str, Tracker]:
    profile = calibrated.saved.model.profile
    held_out = calibrated.saved.unseen()
    trackers = {}
    for name, limits in calibrated.calibration.measurements.items():
        view = MeasurementView(held_out, profile, name).with_sound_labels()
        if not view.kind.is_class:
            errors = outputs.scaled_errors(view.residual, limits.intervals)
            trackers[name] = usual_tracker(errors, outputs.site_positions(view), len(profile.columns.context))
    return trackers


@dataclass(frozen=True)
class DriftCorrector:
    """Turns raw scores into reported ones, by a calibration and the trackers."""

    model: Model
    calibration: Calibration
    trackers: dict[str, Tracker]
    evidence: pl.DataFrame  # see `evidence_table`; with the shifts of gauges, and accepted ones, taken out
    effects: AlertEffects

    def correct(self, table: pl.DataFrame) -> pl.DataFrame:
        """Add every reported score and limit to a `network_table` of wafers that can all be scored."""
        profile = self.calibration.profile
        followed = self._followed(table)
        accepted = self.effects.with_accepted_shifts(table)
        views = {name: MeasurementView(table, profile, name) for name in profile.measurements}
        moved = {name: followed.get(name) or DriftCorrection.untouched(table.height) for name in views}
        if accepted is not table:
            for name, view in views.items():
                shift = MeasurementView(accepted, profile, name).raw_predicted - view.raw_predicted
                in_sigmas = np.nan_to_num(shift) / self.calibration.measurements[name].intervals.typical_sigma
                moved[name] = replace(moved[name], shift=moved[name].shift + in_sigmas)
        for name, figure in self.model.figures.items():
            sites = {source: self._prediction(views[source], moved[source]) for source in figure.sources}
            moved[name] = self._in_line_with(figure.of(sites), views[name], moved[name])
        series = [column for name, view in views.items() for column in self._reported(view, moved[name])]
        shared = np.mean([each.shared for each in followed.values()] or [np.zeros(table.height)], axis=0)
        return with_series(table, [*series, pl.Series(SHARED, shared)])

    def _followed(self, table: pl.DataFrame) -> dict[str, DriftCorrection]:
        if not self.trackers or table.is_empty():
            return {}
        profile = self.calibration.profile
        ids = [
            "lot",
            "wafer",
            "time",
            REGION,
            *context_columns(profile).values(),
            *batch_columns(profile).values(),
        ]
        both = self.evidence[:, ids].vstack(table[:, ids])
        places = outputs.places_of(both, profile, self.effects.last_maintenance(both))
        measured = places.take(np.arange(self.evidence.height))
        asking = places.take(np.arange(self.evidence.height, len(places)))
        finder = NeighbourFinder(asking, horizon(asking, measured))
        followed = {}
        for name, tracker in self.trackers.items():
            intervals = self.calibration.measurements[name].intervals
            wafers = outputs.with_scores(asking, MeasurementView(table, profile, name), intervals)
            followed[name] = tracker.follow(wafers, self._evidence_of(name, measured), finder)
        return followed

    def _evidence_of(self, name: str, measured: Places) -> Evidence:
        known = MeasurementView(self.evidence, self.calibration.profile, name)
        if not len(known):
            return Evidence(measured, np.empty((0, len(known.sites))), np.empty(0, dtype=bool))
        intervals = self.calibration.measurements[name].intervals
        # The copy of the view lets its cached arrays go.
        residual = outputs.sound_residuals(replace(known), self.model, intervals)
        return outputs.evidence_of(measured, known, intervals, residual)

    def _prediction(self, view: MeasurementView, followed: DriftCorrection) -> Floats:
        intervals = self.calibration.measurements[view.name].intervals
        return view.bounded(view.raw_predicted + intervals.typical_sigma * followed.shift)

    def _in_line_with(
        self, of_sites: Floats, view: MeasurementView, followed: DriftCorrection
    ) -> DriftCorrection:
        """Make a derived figure agree with its sites. If its tracker differs, the interval covers both."""
        intervals = self.calibration.measurements[view.name].intervals
        prediction = self._prediction(view, followed)
        gap = view.bounded(of_sites) - prediction
        if not self.model.figures[view.name].is_linear:
            gap = gap.clip(0)  # a real wafer is rougher than its prediction
        widen = np.hypot(followed.widen, gap[:, 0] / intervals.sigma(view.raw_sigma))
        shift = (prediction + gap - view.raw_predicted) / intervals.typical_sigma
        return replace(followed, shift=shift, widen=widen)

    def _reported(self, view: MeasurementView, followed: DriftCorrection) -> list[pl.Series]:
        columns = view.columns
        limits = self.calibration.measurements[view.name]
        shift = limits.intervals.typical_sigma * followed.shift
        u = view.raw_u * followed.u_factor
        sigma = limits.intervals.sigma(view.raw_sigma) * followed.widen
        # Errors have heavier tails about a tracked prediction, so a lower u does not tighten this limit.
        max_error = limits.error_ratio * np.maximum(u, view.raw_u).clip(limits.u_floor) * (1 + _ROUNDING)
        # Wafers that share a step change predict each other well, which must not hide it.
        max_raw_error = limits.error_ratio * view.raw_u.clip(limits.u_floor)
        has_stepped = limits.intervals.typical_sigma * followed.jump > max_raw_error / 2
        limit = limits.threshold * followed.headroom if limits.threshold else None
        if view.kind.is_class:
            sigma[:] = np.nan
            label = view.table[columns.raw_pred[0]]
            nothing = label.clear(len(label))
            ends = [nothing.alias(columns.lower[0]), nothing.alias(columns.upper[0])]
            by_site = [label.alias(columns.pred[0]), *ends]
        else:
            prediction = self._prediction(view, followed)
            half_width = np.outer(limits.intervals.site_factors, sigma).T  # by columns, as the prediction is
            shift = np.maximum(shift, view.minimum - view.raw_predicted)
            by_site = site_series(columns.pred, prediction)
            by_site += site_series(columns.lower, view.bounded(prediction - half_width))
            by_site += site_series(columns.upper, view.bounded(prediction + half_width))
        by_wafer = {
            columns.u: u,
            columns.sigma: sigma,
            columns.threshold: thresholds(view, limit),
            columns.max_error: max_error,
            columns.max_raw_error: np.where(has_stepped, max_raw_error, np.nan),
            columns.widen: followed.widen,
            columns.shift: shift.mean(1),
        }
        return site_series(list(by_wafer), np.array(list(by_wafer.values())).T) + by_site


_Text = pl.Series | str


def new_conditions(
    encoder: Encoder,
    wafers: Wafers,
    x: Floats,
    faults: list[tuple[SensorFault, Bools]],
    waivers: Iterable[Waiver],
) -> tuple[pl.Series, pl.Series]:
    """List for each wafer the conditions that training never saw, unless people have accepted them.

    The second series has its first such condition in words, accepted or not.
    """
    tables = []

    def add(rows: Ints, what: _Text, note: _Text, column: _Text = "", size: Floats | None = None) -> None:
        """`column` is that for which a waiver would cover the condition."""
        sizes = np.ones(len(rows)) if size is None else size
        table = pl.DataFrame({"row": rows, "size": sizes.astype(np.float32)})
        tables.append(table.with_columns(what=pl.lit(what), note=pl.lit(note), column=pl.lit(column)))

    for name, is_new in encoder.new_context(wafers).items():
        values = wafers.column(name).filter(is_new)
        note = f"{name} " + values.fill_null("(none)") + " is new to the model"
        add(np.flatnonzero(is_new), f"{name} is " + values.fill_null(""), note, column=name)
    rows, inputs = np.nonzero(encoder.changed_constants(x))
    names = pl.Series(encoder.inputs).gather(inputs)
    change = x[rows, inputs] - encoder.median[inputs]
    direction = pl.Series(np.where(change > 0, " has risen", " has fallen"), dtype=pl.String)
    size = np.abs(change).clip(max=_LARGEST)
    add(rows, names + direction, names + " changed, and was constant in training", size=size)
    rows, inputs = np.nonzero(encoder.new_gaps(x))
    names = pl.Series(encoder.inputs).gather(inputs)
    add(rows, names + " is blank", names + " has no reading, and always had one in training", column=names)
    for fault, applies in faults:
        column = "" if fault.kind == "implausible_sensor" else fault.input
        add(np.flatnonzero(applies), f"{fault.input}: {fault.kind}", fault.note, column=column)

    found = pl.concat(tables)
    every_row = pl.DataFrame({"row": np.arange(len(wafers))})
    notes = rows_for(every_row, found.unique("row", keep="first"), "row")["note"]
    found = found.drop("note").unique()
    for waiver in waivers:
        is_waived = (found["column"] == waiver.name).to_numpy() & waiver.rows[found["row"].to_numpy()]
        found = found.filter(~is_waived)
    lists = found.sort("what").group_by("row").agg(pl.struct("what", "size").alias(NEW_CONDITIONS))
    return rows_for(every_row, lists, "row")[NEW_CONDITIONS].fill_null([]), notes


@dataclass(frozen=True)
class Qualification:
    """Measured wafers that were unfamiliar when they were predicted, newest first."""

    conditions: list[dict[str, float]]  # the size of each
    states: Floats  # (measured wafers, inputs)
    time: NDArray[np.datetime64]
    lots: list[str]
    lot: Ints  # a place among those
    is_measured: Bools  # (measurements that a gauge gives, measured wafers)
    is_out_of_spec: Bools
    is_mispredicted: Bools
    is_off: Bools  # as `is_measured`

    def is_qualified(self, wafers: pl.DataFrame, z: Floats, novelty: Novelty, limit: float) -> Bools:
        """Say which unfamiliar wafers have been shown to be fine, in each way in which they are unfamiliar.

        `wafers` has their `lot`, `time` and NEW_CONDITIONS. Only other lots that ran before a wafer count,
        so it does not matter how many later ones are known.
        """
        is_later = self.time > wafers["time"].to_numpy()[:, None]
        is_earlier = ~is_later & (places_in(wafers["lot"], self.lots)[:, None] != self.lot)
        found = wafers.select(NEW_CONDITIONS).with_row_index().explode(NEW_CONDITIONS).drop_nulls()
        qualified = np.ones(wafers.height, dtype=bool)
        by_condition = found.unnest(NEW_CONDITIONS).group_by("what").agg("index", "size")
        for what, rows, sizes in by_condition.iter_rows():
            # A constant that has moved further also qualifies every value on the way there.
            is_alike = np.array([own.get(what, 0) for own in self.conditions]) >= np.array(sizes)[:, None]
            qualified[rows] &= self._qualifies(is_alike & is_earlier[rows])

        index = novelty.index(z)
        novel = qualified & (index > limit)
        reach = np.minimum(limit, _NEARER * index[novel])
        is_near = novelty.between(z[novel], self.states) <= reach[:, None]
        qualified[novel] = self._qualifies(is_near & is_earlier[novel])
        return qualified

    def _qualifies(self, is_alike: Bools) -> Bools:
        """Check each state in every measurement. `is_alike` is (states, measured wafers)."""
        pairs = zip(self.is_measured, self.is_off, strict=True)
        by_measurement = [self._were_fine(is_alike & measured, is_off) for measured, is_off in pairs]
        return np.asarray(np.all(by_measurement, axis=0))

    def _were_fine(self, is_alike: Bools, is_off: Bools) -> Bools:
        is_in_lot = self.lot[:, None] == np.unique(self.lot)  # (measured wafers, lots)
        lots = (is_alike @ is_in_lot.astype(np.float32) > 0).sum(1)
        latest = is_alike & (is_alike.cumsum(1) <= _LATEST)
        wafers = latest.sum(1)
        are_enough = (wafers >= _FEWEST_WAFERS) & (lots >= FEWEST_LOTS)
        are_fine = ~(latest & self.is_out_of_spec).any(1)
        are_predicted = (latest & self.is_mispredicted).sum(1) <= _MOST_MISPREDICTED * wafers
        are_predicted &= (latest & is_off).sum(1) <= _MOST_OFF * wafers
        return np.asarray(are_enough & are_fine & are_predicted)


def qualification_from(
    tables: list[pl.DataFrame], model: CalibratedModel, effects: AlertEffects
) -> Qualification | None:
    """Gather the unfamiliar wafers in tables of reported predictions with their results."""
    unfamiliar = [table.drop_nulls(STATE) for table in tables if table[STATE].count()]
    if not unfamiliar:
        return None
    rows = pl.concat(unfamiliar, how="diagonal").unique(PASS, keep="last", maintain_order=True)
    rows = rows.sort("time", maintain_order=True).tail(MOST_QUALIFYING).reverse()
    verdicts = judge(rows, model.calibration, model.saved.model.targets, effects)
    codes = verdicts.select(reason_codes()).to_series()
    trusted = effects.trusted(rows)
    gauged = [name for name, each in model.profile.measurements.items() if each.columns]
    corrected = effects.corrected(trusted)
    views = [MeasurementView(corrected, model.profile, name) for name in gauged]
    lots = rows["lot"].unique().sort().to_list()
    return Qualification(
        conditions=[{each["what"]: each["size"] for each in own} for own in rows[NEW_CONDITIONS].to_list()],
        states=np.array(rows[STATE].to_list()),
        time=rows["time"].to_numpy(),
        lots=lots,
        lot=places_in(rows["lot"], lots),
        is_measured=np.array([_has_usual_sites(trusted, name, model) for name in gauged]),
        is_out_of_spec=codes.list.contains(Reason.OUT_OF_SPEC.label()).to_numpy(),
        is_mispredicted=codes.list.contains(Reason.MISPREDICTED.label()).to_numpy(),
        is_off=np.array([view.error > view.max_error / 2 for view in views]),
    )


def _has_usual_sites(table: pl.DataFrame, name: str, model: CalibratedModel) -> Bools:
    """Say whether each wafer is measured at nearly as many sites as those of training were."""
    columns = columns_of(model.profile, name)
    sites = pl.sum_horizontal(pl.col(columns.measured).is_not_null())
    usual = model.once(
        f"usual sites of {name}",
        lambda: (
            model.saved.unseen(columns.measured).filter(columns.is_measured).select(sites.median()).item()
        ),
    )
    return table.select(sites >= _NEARLY_ALL * (usual or 1)).to_series().to_numpy()

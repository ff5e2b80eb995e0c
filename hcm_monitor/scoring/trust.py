"""An unfamiliar state of the line is trusted once wafers measured in it were fine and well predicted."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.alerts.effects import AlertEffects, Waiver
from hcm_monitor.alerts.faults.sensors import SensorFault
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.readers.frames import places_in
from hcm_monitor.scoring.state import PASS
from hcm_monitor.scoring.verdicts import judge
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.novelty import Novelty
from hcm_monitor.table.columns import MARKS, STATE, columns_of
from hcm_monitor.table.reasons import Reason, reason_codes
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers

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
NO_MARKS = pl.Series([[]], dtype=pl.List(pl.Struct({"what": pl.String, "size": pl.Float32})))


def marks_of(
    encoder: Encoder,
    wafers: Wafers,
    x: Floats,
    faults: list[tuple[SensorFault, Bools]],
    waivers: Iterable[Waiver],
) -> pl.Series:
    """For each wafer, a list of the things about it that training never saw: `what`, and its `size`."""
    marks = []

    def mark(
        rows: Ints, what: pl.Series | str, size: Floats | None = None, waivable: pl.Series | str = ""
    ) -> None:
        """`waivable` is the column of which people can accept this."""
        sizes = np.ones(len(rows)) if size is None else size
        table = pl.DataFrame({"row": rows, "size": sizes.astype(np.float32)})
        marks.append(table.with_columns(what=pl.lit(what), waivable=pl.lit(waivable)))

    for name, is_new in encoder.new_context(wafers).items():
        values = wafers.column(name).filter(is_new).fill_null("")
        mark(np.flatnonzero(is_new), f"{name} is " + values, waivable=name)
    names = pl.Series(encoder.inputs)
    rows, inputs = np.nonzero(encoder.changed_constants(x))
    change = x[rows, inputs] - encoder.median[inputs]
    direction = pl.Series(np.where(change > 0, " has risen", " has fallen"), dtype=pl.String)
    mark(rows, names.gather(inputs) + direction, np.abs(change).clip(max=_LARGEST))
    rows, inputs = np.nonzero(encoder.new_gaps(x))
    mark(rows, names.gather(inputs) + " is blank", waivable=names.gather(inputs))
    for fault, applies in faults:
        waivable = "" if fault.kind == "implausible_sensor" else fault.input
        mark(np.flatnonzero(applies), f"{fault.input}: {fault.kind}", waivable=waivable)

    found = pl.concat(marks).unique()
    for waiver in waivers:
        is_waived = (found["waivable"] == waiver.name).to_numpy() & waiver.rows[found["row"].to_numpy()]
        found = found.filter(~is_waived)
    lists = found.sort("what").group_by("row").agg(mark=pl.struct("what", "size"))
    every_row = pl.DataFrame({"row": np.arange(len(wafers))})
    return every_row.join(lists, "row", how="left", maintain_order="left")["mark"].fill_null([])


@dataclass(frozen=True)
class Qualification:
    """Measured wafers that were unfamiliar when they were predicted, newest first."""

    marks: list[dict[str, float]]  # the size of each
    states: Floats  # (measured wafers, inputs)
    time: NDArray[np.datetime64]
    lots: list[str]
    lot: Ints  # a place among those
    is_measured: Bools  # (measurements that a gauge gives, measured wafers)
    is_out_of_spec: Bools
    is_mispredicted: Bools
    is_off: Bools  # as `is_measured`

    def is_qualified(self, wafers: pl.DataFrame, z: Floats, novelty: Novelty, limit: float) -> Bools:
        """Which of some unfamiliar wafers have been shown to be fine in each way in which they are so.

        `wafers` has their `lot`, `time` and MARKS. Only other lots that ran before a wafer speak for it,
        so it does not matter how many later ones are known.
        """
        is_later = self.time > wafers["time"].to_numpy()[:, None]
        is_earlier = ~is_later & (places_in(wafers["lot"], self.lots)[:, None] != self.lot)
        marks = wafers.select(MARKS).with_row_index().explode(MARKS).drop_nulls().unnest(MARKS)
        qualified = np.ones(wafers.height, dtype=bool)
        for what, rows, sizes in marks.group_by("what").agg("index", "size").iter_rows():
            # A constant that has moved further speaks for every value on the way there.
            is_alike = np.array([own.get(what, 0) for own in self.marks]) >= np.array(sizes)[:, None]
            qualified[rows] &= self._qualifies(is_alike & is_earlier[rows])

        index = novelty.index(z)
        novel = qualified & (index > limit)
        reach = np.minimum(limit, _NEARER * index[novel])
        qualified[novel] = self._qualifies(
            (novelty.between(z[novel], self.states) <= reach[:, None]) & is_earlier[novel]
        )
        return qualified

    def _qualifies(self, is_alike: Bools) -> Bools:
        """`is_alike` is (states, measured wafers). Every measurement must speak for a state."""
        pairs = zip(self.is_measured, self.is_off, strict=True)
        by_measurement = [self._were_fine(is_alike & measured, is_off) for measured, is_off in pairs]
        return np.asarray(np.all(by_measurement, axis=0))

    def _were_fine(self, is_alike: Bools, is_off: Bools) -> Bools:
        lots = (is_alike @ (self.lot[:, None] == np.unique(self.lot)).astype(np.float32) > 0).sum(1)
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
    """The tables hold predictions as they were issued, with their results."""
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
        marks=[{mark["what"]: mark["size"] for mark in each} for each in rows[MARKS].to_list()],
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
    """Whether each wafer is measured at nearly as many sites as those of training were."""
    columns = columns_of(model.profile, name)
    sites = pl.sum_horizontal(pl.col(columns.measured).is_not_null())
    usual = model.saved.unseen(columns.measured).filter(columns.is_measured).select(sites.median()).item()
    return table.select(sites >= _NEARLY_ALL * (usual or 1)).to_series().to_numpy()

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
from hcm_monitor.scoring.ledger import rows_for
from hcm_monitor.scoring.state import PASS
from hcm_monitor.scoring.verdicts import judge
from hcm_monitor.stats import Bools, Floats, Ints
from hcm_monitor.stats.novelty import Novelty
from hcm_monitor.table.columns import NEW_CONDITIONS, STATE, columns_of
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
_Text = pl.Series | str
_CONDITION = pl.Struct({"what": pl.String, "size": pl.Float32})
NO_CONDITIONS = pl.Series(NEW_CONDITIONS, [[]], dtype=pl.List(_CONDITION))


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
        for what, rows, sizes in (
            found.unnest(NEW_CONDITIONS).group_by("what").agg("index", "size").iter_rows()
        ):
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
    usual = model.saved.unseen(columns.measured).filter(columns.is_measured).select(sites.median()).item()
    return table.select(sites >= _NEARLY_ALL * (usual or 1)).to_series().to_numpy()

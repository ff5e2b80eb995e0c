"""`compare`: the lots that both models can be judged on, and each one's replay of them."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import polars as pl

from hcm_monitor.alerts.screening import Screen
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.errors import HcmError, NoWafersError
from hcm_monitor.evaluation.comparison import Comparison
from hcm_monitor.evaluation.lots_on_hand import is_seen_by
from hcm_monitor.evaluation.pairing import Side, comparison_of, shared_measurements
from hcm_monitor.evaluation.reissuing import Arrival, reissue, tables_in
from hcm_monitor.history.on_record import alerts_on_record
from hcm_monitor.history.runs import History
from hcm_monitor.logs import Wafers
from hcm_monitor.scoring.state import PASS
from hcm_monitor.wording import counted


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

"""A lot whose results are far off alike. That may be the lot alone, or the first sign of a shift.

The tool's following lots are flagged, until a later one is measured and is not bad.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import compress

import numpy as np
import polars as pl

from hcm_monitor.alerts.lifecycle import AlertLog, LineEvidence
from hcm_monitor.alerts.lot_means import LAST, LOT_TIME, SAME_PASS, is_at, tool_columns
from hcm_monitor.alerts.records import Alert, Place
from hcm_monitor.alerts.signals import usual_error
from hcm_monitor.model.outputs import sound_residuals
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.metrics import site_mean, site_rms
from hcm_monitor.table.columns import gauged_numbers
from hcm_monitor.table.views import MeasurementView

KINDS = ("bad_lot",)
_LEAST = 3  # times the model's usual error, as an RMS over the sites
_MOST = 0.7  # of a lot's results: both of two, all of three, or three of four
_EARLIER_LOTS = 3  # whose median is the level that the tool had drifted to
_FEWEST_LOTS = 5  # measured, to say how many wafers of one usually are
_MOST_WAFERS = 200  # the latest results of a tool that are looked at


@dataclass(frozen=True)
class _Lot:
    name: str
    time: datetime
    residuals: Floats  # (wafers, sites)
    limit: float  # on the RMS of a wafer's

    @cached_property
    def is_far(self) -> Bools:
        return site_rms(self.residuals) > self.limit

    @property
    def mean(self) -> Floats:
        """(sites,), NaN for one that was not measured."""
        return site_mean(self.residuals.T)


def follow(log: AlertLog, line: LineEvidence) -> None:
    """Keep one alert for each measurement and tool that has had no good lot since a bad one."""
    effects = line.effects(log)
    results = effects.unexplained_errors(effects.corrected(line.results))
    known = {(each.subjects[0], each.place): each for each in log.of_kind("bad_lot") if not each.is_over}
    for name in gauged_numbers(line.profile):
        for place, lots in _latest_lots(results, name, line):
            before = known.pop((name, place), None)
            if alert := _first_unrefuted(lots, line.profile.targets(name), before):
                alert = replace(alert, subjects=[name], column=place.column, values=place.values)
                if before:
                    alert = replace(alert, id=before.id, opened_run=before.opened_run, lots=before.lots)
                log.put(_with_lots(alert, line))
            elif before:
                log.end(before)
    for (name, _), alert in known.items():  # whose tool has no result in the window
        if name in line.profile.measurements:
            log.put(_with_lots(alert, line))
        else:
            log.end(alert)


def _latest_lots(results: pl.DataFrame, name: str, line: LineEvidence) -> Iterator[tuple[Place, list[_Lot]]]:
    """Yield each tool with its measured lots, oldest first."""
    view = MeasurementView(results, line.profile, name)
    limits = line.model.calibration.measurements[name]
    residuals = sound_residuals(view, line.model.saved.model, limits.intervals)
    least = _LEAST * usual_error(line.model.calibration, name)
    limit = np.maximum(limits.error_ratio * view.raw_u.clip(limits.u_floor), least)
    has_result = ~np.isnan(residuals).all(1)
    lots, times = results["lot"].to_numpy(), results[LOT_TIME].to_numpy()
    tools = {column: results[ours] for column, ours in tool_columns(line.profile).items()}
    whole_line = {"": pl.repeat("", len(view), eager=True)}
    for column, values in (tools or whole_line).items():
        for value in values.drop_nulls().unique().sort():
            rows = np.flatnonzero(values.eq_missing(value).to_numpy() & has_result)[-_MOST_WAFERS:]
            if rows.size:
                is_next = (lots[rows[1:]] != lots[rows[:-1]]) | (np.diff(times[rows]) > SAME_PASS)
                by_lot = np.split(rows, 1 + np.flatnonzero(is_next))
                found = [
                    _Lot(lots[own[0]], times[own[0]].item(), residuals[own], limit[own].mean())
                    for own in by_lot
                ]
                yield Place(column, value), found


def _first_unrefuted(lots: list[_Lot], sites: tuple[str, ...], known: Alert | None) -> Alert | None:
    """Find the earliest bad lot since which none has been good at its sites."""
    is_older = known and known.since and known.since < lots[0].time
    alert = known if is_older else None
    # One reading alone is taken for a bad reading, unless one wafer a lot is all that the tool gets.
    is_one_usual = len(lots) >= _FEWEST_LOTS and np.median([len(lot.residuals) for lot in lots]) == 1
    for number, lot in enumerate(lots):
        if len(lot.residuals) == 1 and not is_one_usual and lot.is_far.all():
            continue
        earlier = [] if alert else lots[max(number - _EARLIER_LOTS, 0) : number]
        if known and known.since == lot.time and lot.is_far.sum() > 1:  # its further results do not clear it
            alert = alert or known
        elif _is_bad(lot, earlier):
            size = np.nan_to_num(np.abs(lot.mean))
            far = list(compress(sites, 2 * size > size.max()))
            text = f"The results of lot {lot.name} are far off."
            alert = alert or Alert("bad_lot", text, "flag", since=lot.time, last_good=lot.time, sites=far)
        elif alert and 2 * np.sum(np.isin(sites, alert.sites) & ~np.isnan(lot.mean)) > len(alert.sites):
            alert = None
    return alert


def _is_bad(lot: _Lot, earlier: list[_Lot]) -> bool:
    """Tell whether it is far from the predictions, and from where any earlier lots show the tool to be."""
    if lot.is_far.mean() <= _MOST:
        return False
    levels = [np.zeros_like(lot.mean)]
    if earlier:
        levels.append(np.median([np.nan_to_num(each.mean) for each in earlier], axis=0))
    return bool((site_rms(lot.mean - np.array(levels)) > lot.limit).all())


def _with_lots(alert: Alert, line: LineEvidence) -> Alert:
    is_there = is_at(alert.column, alert.values, line.profile)
    rows = line.lot_means.filter(is_there, pl.col("time") > alert.since)
    return replace(alert, lots=line.lots_for(alert, rows), last_wafer=rows.select(pl.col(LAST).max()).item())

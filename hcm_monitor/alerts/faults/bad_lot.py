"""A lot whose results are far off alike. That may be the lot alone, or the first sign of a shift.

Until a later lot of the same tool is measured and is not so, the tool's following lots are in doubt.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress

import numpy as np
import polars as pl

from hcm_monitor.alerts.faults.signals import usual_error
from hcm_monitor.alerts.life import AlertLog, LineEvidence
from hcm_monitor.alerts.lot_means import LAST, LOT_TIME, SAME_PASS, is_at, lots_of, tool_columns
from hcm_monitor.alerts.records import Alert, Place
from hcm_monitor.model.outputs import sound_residuals
from hcm_monitor.stats import Bools, Floats
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table.columns import context_columns, gauged_numbers
from hcm_monitor.table.views import MeasurementView

KINDS = ("bad_lot",)
_LEAST = 3  # times the model's usual error, as an RMS over the sites
_MOST = 0.7  # of a lot's results: both of two, all of three, or three of four
_EARLIER_LOTS = 3  # whose median is the level that the tool had drifted to
_FEWEST_LOTS = 5  # measured, to say how many wafers of one usually are
_MOST_WAFERS = 200  # the latest results of a tool that are looked at


@dataclass(frozen=True)
class _Lot:
    lot: str
    time: datetime
    residuals: Floats  # (wafers, sites)
    limit: float  # on the RMS of a wafer's

    @property
    def is_far(self) -> Bools:
        return site_rms(self.residuals) > self.limit

    @property
    def mean(self) -> Floats:
        count = np.sum(~np.isnan(self.residuals), axis=0)
        return np.asarray(np.nansum(self.residuals, axis=0) / np.where(count, count, np.nan))


def follow(log: AlertLog, line: LineEvidence) -> None:
    effects = line.effects(log)
    results = effects.unexplained_errors(effects.corrected(line.results))
    known = {(each.subjects[0], each.place): each for each in log.of_kind("bad_lot") if not each.is_over}
    for name in gauged_numbers(line.model.profile):
        sites = line.model.profile.targets(name)
        for place, lots in _latest_lots(results, name, line):
            before = known.pop((name, place), None)
            bad = _unrefuted(lots, sites, before)
            if before and not bad:
                log.end(before)
            elif bad:
                log.put(_with_lots(_alert(bad, name, place, before), line))
    for (name, _), alert in known.items():  # whose tool has no result in the window
        if name in line.model.profile.measurements:
            log.put(_with_lots(alert, line))
        else:
            log.end(alert)


def _latest_lots(results: pl.DataFrame, name: str, line: LineEvidence) -> Iterator[tuple[Place, list[_Lot]]]:
    """For each tool, oldest first."""
    profile = line.model.profile
    view = MeasurementView(results, profile, name)
    limits = line.model.calibration.measurements[name]
    residuals = sound_residuals(view, line.model.saved.model, limits.intervals)
    least = _LEAST * usual_error(line.model.calibration, name)
    limit = np.maximum(limits.error_ratio * view.raw_u.clip(limits.u_floor), least)
    has_result = ~np.isnan(residuals).all(1)
    lots, times = results["lot"].to_numpy(), results[LOT_TIME].to_numpy()
    for column in tool_columns(profile):
        values = results[context_columns(profile)[column]] if column else pl.repeat("", len(view), eager=True)
        for value in values.drop_nulls().unique().sort():
            rows = np.flatnonzero(values.eq_missing(value).to_numpy() & has_result)[-_MOST_WAFERS:]
            if rows.size:
                is_next = (lots[rows[1:]] != lots[rows[:-1]]) | (np.diff(times[rows]) > SAME_PASS)
                by_lot = np.split(rows, 1 + np.flatnonzero(is_next))
                yield (
                    Place(column, value),
                    [
                        _Lot(lots[own[0]], times[own[0]].item(), residuals[own], limit[own].mean())
                        for own in by_lot
                    ],
                )


def _unrefuted(lots: list[_Lot], sites: tuple[str, ...], known: Alert | None) -> Alert | None:
    """The earliest bad lot since which none has been fine at its sites: its `since`, `sites` and `text`."""
    is_older = known and known.since and known.since < lots[0].time
    doubt = known if is_older else None
    # One reading alone is taken for a bad reading, unless one wafer a lot is all that the tool gets.
    is_one_usual = len(lots) >= _FEWEST_LOTS and np.median([len(lot.residuals) for lot in lots]) == 1
    for number, lot in enumerate(lots):
        if len(lot.residuals) == 1 and not is_one_usual and lot.is_far.all():
            continue
        if known and known.since == lot.time and lot.is_far.sum() > 1:  # its further results do not clear it
            doubt = doubt or known
        elif _is_bad(lot, lots[max(number - _EARLIER_LOTS, 0) : number], is_in_doubt=doubt is not None):
            size = np.nan_to_num(np.abs(lot.mean))
            far = list(compress(sites, 2 * size > size.max()))
            text = f"The results of lot {lot.lot} are far off."
            doubt = doubt or Alert("bad_lot", text, "flag", since=lot.time, last_good=lot.time, sites=far)
        elif doubt and 2 * np.sum(np.isin(sites, doubt.sites) & ~np.isnan(lot.mean)) > len(doubt.sites):
            doubt = None
    return doubt


def _is_bad(lot: _Lot, earlier: list[_Lot], is_in_doubt: bool) -> bool:
    """Far from the predictions; and from where the tool had drifted, unless it is in doubt already."""
    if lot.is_far.mean() <= _MOST:
        return False
    levels = [np.zeros_like(lot.mean)]
    if earlier and not is_in_doubt:
        levels.append(np.median([np.nan_to_num(each.mean) for each in earlier], axis=0))
    return all(site_rms((lot.mean - level)[None])[0] > lot.limit for level in levels)


def _alert(bad: Alert, name: str, place: Place, known: Alert | None) -> Alert:
    alert = replace(bad, subjects=[name], column=place.column, values=[place.value] if place.column else [])
    return replace(alert, id=known.id, opened_run=known.opened_run, lots=known.lots) if known else alert


def _with_lots(alert: Alert, line: LineEvidence) -> Alert:
    """Those that have left the window stay among them."""
    is_there = is_at(alert.column, alert.values, line.model.profile)
    rows = line.lot_means.filter(is_there, pl.col("time") > alert.since)
    in_window = set(line.lot_means["lot"])
    lots = [*(lot for lot in alert.lots if lot not in in_window), *lots_of(rows)]
    return replace(alert, lots=lots, last_wafer=rows.select(pl.col(LAST).max()).item())

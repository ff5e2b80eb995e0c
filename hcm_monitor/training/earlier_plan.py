"""Decide whether earlier measurements become inputs."""

from dataclasses import replace

import numpy as np
import polars as pl

from hcm_monitor.logs import Wafers
from hcm_monitor.method import Floats
from hcm_monitor.method.metrics import site_mean
from hcm_monitor.model.earlier import EarlierInputs, known_measurements, merge_known
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.training.preparation import FEWEST_WAFERS
from hcm_monitor.training.problem import Problem
from hcm_monitor.training.teachers.linear import held_out_errors

_FADE_GAPS = 100  # a measurement fades over this many usual gaps between those of its context
_FADE_DELAYS = 4  # and this many delays, so that it has not faded when it arrives
_MOST_WAFERS = 20_000  # enough to see a gain of this share of the squared error:
_LEAST_GAIN = 0.01


def plan_earlier(
    wafers: Wafers, profile: Profile, encoder: Encoder, targets: dict[str, Target], problem: Problem
) -> tuple[EarlierInputs | None, pl.DataFrame]:
    """Earlier metrology, for the measurements where it helps a linear model on unseen lots.

    Also returns the record, thinned to the share that production will measure.
    """
    settings = profile.earlier_metrology
    numbers = {name: target for name, target in targets.items() if not target.classes}
    if not numbers:
        return None, pl.DataFrame()
    seen = np.random.default_rng(problem.settings.seed).random(len(wafers)) < settings.share
    record = merge_known([known_measurements(wafers.take(seen), encoder, numbers)])
    if record.height < FEWEST_WAFERS:
        return None, pl.DataFrame()
    times = record["time"].dt.epoch("s").to_numpy()
    gap = max(np.ptp(times), 1) / record.height * record["group"].n_unique()
    delay = settings.delay.total_seconds()
    plan = EarlierInputs([], delay, float(_FADE_GAPS * gap + _FADE_DELAYS * delay))

    def helps(name: str) -> bool:
        target = numbers[name]
        level = site_mean(target.scaled(target.without_wild(target.read(wafers)), encoder.levels(wafers)))
        rows = problem.some_rows(~np.isnan(level), _MOST_WAFERS)
        extra = replace(plan, measurements=[name]).features(wafers, list(encoder.context), record)

        def error(x: Floats) -> float:
            return float(held_out_errors(x, level[rows, None], problem.fold[rows]).min())

        return error(np.hstack([problem.x[rows], extra[rows]])) < (1 - _LEAST_GAIN) * error(problem.x[rows])

    useful = [name for name in numbers if helps(name)]
    return (replace(plan, measurements=useful), record) if useful else (None, pl.DataFrame())

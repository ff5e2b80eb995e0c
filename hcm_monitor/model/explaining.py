"""Split a prediction's distance from the usual wafer's into the effects of its causes.

The usual wafer becomes the real one a step at a time: first in its contexts, and then in its inputs, once
forwards and once backwards. An effect is the mean change of the prediction at that step, so the effects add
up. For inputs that interact only in pairs, they are the Shapley values.

An `encoded` wafer is one row: the network's features, and then its origin columns.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np
import polars as pl

from hcm_monitor.model.model import Block, Model, given_origins, origin_columns
from hcm_monitor.model.network import each_block
from hcm_monitor.profile import Profile, fold
from hcm_monitor.profile.schema import Statistic
from hcm_monitor.readers.frames import places_in
from hcm_monitor.stats import Floats, Ints
from hcm_monitor.stats.metrics import site_rms
from hcm_monitor.table.causes import RECENT
from hcm_monitor.table.columns import context_columns
from hcm_monitor.table.views import MeasurementView
from hcm_monitor.wafers import Wafers

MEAN_OF_SITES = -1  # in place of a site's number
_STATISTIC = re.compile(f"(?<=.)_({'|'.join(get_args(Statistic))})$")
_TOGETHER = 0.7  # the correlation, within a context, from which inputs form a group
_OTHER_NOMINAL = 3  # standard deviations of a measurement, between the means of two products
_OWN_USUAL = 0.5  # standard deviations from the line's median, beyond which a context has its own usual value
_NUDGE = 1.5  # on an encoded input, to see how much it matters


@dataclass(frozen=True)
class Effects:
    """Each array ends in the numeric measurements, and is in their units."""

    usual: Floats  # (wafers, measurements) the prediction for the usual wafer
    of_contexts: Floats  # (wafers, contexts, measurements)
    of_steps: Floats  # (wafers, steps, measurements)


@dataclass(frozen=True)
class Explainer:
    model: Model
    profile: Profile  # with the specs in force
    trained_on: pl.DataFrame  # the training wafers' contexts

    @cached_property
    def measurements(self) -> list[str]:
        """A class has no distance to split."""
        return [name for name, target in self.model.targets.items() if not target.classes]

    @cached_property
    def causes(self) -> list[str]:
        """All but the contexts. RECENT stands for the earlier results that some old models take as inputs."""
        origins = [f"origin of {name}" for name in origin_columns(self.model.profile)]
        return [*self.model.encoder.inputs, *origins, RECENT]

    @cached_property
    def signals(self) -> list[str]:
        """For each cause, the signal that it summarises as SIGNAL[_STEP]_STATISTIC; or else its own name."""
        stems = [_STATISTIC.sub("", name) for name in self.causes]
        traces = self.profile.traces
        known = {*stems, *traces.signals} if traces and traces.step else set()
        splits = [(stem, gap.start()) for stem in sorted(set(stems)) for gap in re.finditer("_", stem)]
        endings = {stem: stem[place:] for stem, place in splits if stem[:place] in known}
        counts = Counter(endings.values())  # a step's name follows several signals
        return [
            stem.removesuffix(endings[stem]) if counts[endings.get(stem, "")] > 1 else stem for stem in stems
        ]

    @cached_property
    def groups(self) -> Ints:
        """For each cause, the place of its group's first member. A signal goes by its first summary."""
        covariance = np.linalg.inv(self.model.encoder.novelty.precision)
        spread = np.sqrt(np.diag(covariance))
        _, firsts, signal = np.unique(self.signals, return_index=True, return_inverse=True)
        groups = np.arange(len(self.causes))
        free = np.sort(firsts[firsts < len(spread)])
        while len(free):
            joins = np.abs(covariance[free[0], free]) >= _TOGETHER * spread[free[0]] * spread[free]
            groups[free[joins]] = free[0]
            free = free[~joins]
        return np.asarray(groups[firsts[signal]])

    @cached_property
    def members(self) -> dict[int, list[str]]:
        """The signals of each group."""
        members = defaultdict(list)
        for group, signal in dict.fromkeys(zip(self.groups.tolist(), self.signals, strict=True)):
            members[group].append(signal)
        return members

    @cached_property
    def usual_context(self) -> dict[str, str]:
        """Of each context's common values, the one nearest the mean. A product is no cause, and is absent."""
        usual = {}
        for context, seen in self.model.encoder.context.items():
            targets = {name: self.model.targets[name] for name in self.measurements}
            offsets = {
                name: own.offsets[self._levels_of(context)] / own.scale for name, own in targets.items()
            }
            if not any(self._sets_nominal(context, name, own) for name, own in offsets.items()):
                column = self.trained_on[context_columns(self.profile)[context]]
                counts = np.bincount(places_in(column, seen), minlength=len(seen))[: len(seen)]
                distance = sum(np.square(own).mean(1) for own in offsets.values())
                usual[context] = seen[np.where(2 * counts >= counts.max(), distance, np.inf).argmin()]
        return usual

    def _sets_nominal(self, context: str, name: str, offsets: Floats) -> bool:
        """Tell whether a context's values lie far apart in a measurement, and share no spec in it."""
        measurement = self.profile.measurements[name]
        by = [fold(spec.by) for key, spec in measurement.by_context.items() if key != "tolerance"]
        shares_spec = measurement.has_spec and fold(context) not in by
        return not shares_spec and bool(np.ptp(offsets.mean(1)) > _OTHER_NOMINAL)

    def _levels_of(self, context: str) -> list[bool]:
        return [name == context for name, seen in self.model.encoder.context.items() for _ in seen]

    def readings(self, wafers: Wafers) -> tuple[Floats, Floats]:
        """Give each cause's value, and its usual value in the wafer's context, as (wafers, causes)."""
        levels = self.model.encoder.levels(wafers)
        origins = origin_columns(self.model.profile)
        given = [wafers.numbers(columns).mean(1) for columns in origins.values()]
        centres = [self.model.targets[name].centre(levels).mean(1) for name in origins]
        nothing = np.full(len(wafers), np.nan)
        values = np.column_stack([wafers.numbers(self.model.encoder.inputs), *given, nothing])
        return values, np.column_stack([self._usual_inputs(levels), *centres, nothing])

    def _usual_inputs(self, levels: Floats) -> Floats:
        novelty = self.model.encoder.novelty
        centre = novelty.centre(levels)
        is_apart = np.abs(centre - novelty.overall) > _OWN_USUAL * novelty.scale
        return np.where(is_apart, centre, novelty.overall)

    def encode(self, wafers: Wafers, values: Floats) -> Floats:
        """Make a row of each wafer. `values` are from `readings`."""

        def encode_block(block: Block) -> Floats:
            origins = [block.given_origins[name] for name in origin_columns(self.model.profile)]
            return np.hstack([block.features, *origins], dtype=np.float32)

        x = values[:, : len(self.model.encoder.inputs)]
        return np.vstack(self.model.on_blocks(encode_block, wafers, x))

    @cached_property
    def _cause_of_column(self) -> Ints:
        """For each column of an encoded wafer, its place in `causes`. The levels never differ in a step."""
        encoder = self.model.encoder
        inputs = np.arange(len(encoder.inputs))
        sites = [len(self.model.targets[name].mean) for name in origin_columns(self.model.profile)]
        others = np.full(
            self.model.network.inputs - len(inputs) - encoder.is_marked.sum(), len(self.causes) - 1
        )
        origins = np.repeat(len(inputs) + np.arange(len(sites)), sites)
        return np.concatenate([inputs, inputs[encoder.is_marked], others, origins]).astype(np.intp)

    def _encode_usual(self, levels: Floats) -> Floats:
        """Encode the usual wafer of each context. It lacks the readings that most wafers lack."""
        encoder = self.model.encoder
        x = np.where((encoder.gap_share > 0.5) & encoder.is_marked, np.nan, self._usual_inputs(levels))
        features = encoder.features(x, levels)
        return np.pad(features, [(0, 0), (0, len(self._cause_of_column) - features.shape[1])])

    def _predict(self, encoded: Floats) -> list[Floats]:
        """Give each measurement's (wafers, sites)."""
        model = self.model
        features = encoded[:, : model.network.inputs]
        levels = model.encoder.levels_in(features)
        origins = given_origins(model.profile, model.targets, None, levels)
        for place, name in enumerate(origin_columns(model.profile), len(model.encoder.inputs)):
            origins[name] = encoded[:, self._cause_of_column == place]
        scores = model.scores_of(Block(slice(None), features, levels, origins))
        views = (MeasurementView(pl.DataFrame(), self.profile, name) for name in self.measurements)
        return [view.bounded(scores[view.name].prediction) for view in views]

    def _predict_at(self, encoded: Floats, sites: Ints) -> Floats:
        """Give (wafers, measurements), at each wafer's site."""
        with_means = (np.column_stack([own, own.mean(1)]) for own in self._predict(encoded))
        return np.column_stack([own[np.arange(len(own)), sites % own.shape[1]] for own in with_means])

    def effects(self, encoded: Floats, steps: Ints, sites: Ints) -> Effects:
        """Find the effects at each wafer's site. `steps` is (wafers, causes), and numbers their turns."""
        own_levels = self.model.encoder.levels_in(encoded)
        levels = [own_levels]
        for context, value in reversed(self.usual_context.items()):
            levels.insert(0, levels[0].copy())
            levels[0][:, self._levels_of(context)] = np.equal(self.model.encoder.context[context], value)
        usual = self._encode_usual(np.vstack(levels))
        by_context = self._predict_at(usual, np.tile(sites, len(levels))).reshape(
            len(levels), len(encoded), -1
        )

        start = usual[-len(encoded) :]
        step_of_column = steps[:, self._cause_of_column]
        shape = (len(encoded), 2, steps.max() + 2)  # forwards and backwards, before and after each step
        wafer, is_backwards, done = np.indices(shape).reshape(3, -1)

        def predict_block(rows: slice) -> Floats:
            own = wafer[rows]
            is_own = (step_of_column[own] < done[rows, None]) != is_backwards[rows, None]
            return self._predict_at(np.where(is_own, encoded[own], start[own]), sites[own])

        trials = np.broadcast_to(0.0, (len(wafer), encoded.shape[1]))
        paths = np.vstack(each_block(predict_block, trials)).reshape(*shape, -1)
        return Effects(
            usual=by_context[0],
            of_contexts=np.diff(by_context, axis=0).swapaxes(0, 1),
            of_steps=np.diff(paths[:, 0] - paths[:, 1], axis=1) / 2,
        )

    def rough_effects(self, encoded: Floats) -> Floats:
        """Estimate cheaply each cause's size, as (wafers, causes, measurements), in standard deviations."""
        usual = self._encode_usual(self.model.encoder.levels_in(encoded))
        apart = encoded - usual
        furthest_side = apart.max(0) + apart.min(0)
        nudges = np.diag(np.copysign(_NUDGE, furthest_side))
        trials = np.vstack([usual[0], usual[0] + nudges], dtype=np.float32)
        moves = [site_rms(own[1:] - own[0]) for own in self._predict(trials)]
        scales = [self.model.targets[name].scale for name in self.measurements]
        slopes = np.column_stack(moves) / _NUDGE / scales
        sizes = np.zeros((len(self.causes), len(encoded), len(scales)))
        np.add.at(sizes, self._cause_of_column, np.abs(apart).T[..., None] * slopes[:, None])
        return sizes.swapaxes(0, 1)

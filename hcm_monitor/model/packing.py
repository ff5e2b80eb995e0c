"""A model's parts as model.json holds them. The keys are spelled out, so any Python name may change.

An array stands in the JSON as its key in weights.safetensors.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from hcm_monitor.model.earlier import EarlierInputs
from hcm_monitor.model.encoding import Encoder, SensorBaseline
from hcm_monitor.model.model import Model, Tracker, Tracking
from hcm_monitor.model.network import Head, Memory, Mlp, Network
from hcm_monitor.model.targets import Baseline, Derivation, Expectation, Roughness, Target
from hcm_monitor.profile import Profile
from hcm_monitor.stats import Floats
from hcm_monitor.stats.covariance import Covariance
from hcm_monitor.stats.drift import Band, TrackedHead
from hcm_monitor.stats.novelty import Novelty
from hcm_monitor.storage.migrations import JsonObject


@dataclass(frozen=True)
class Arrays:
    by_key: dict[str, Floats] = field(default_factory=dict)

    def add(self, array: Floats) -> str:
        """An array that two parts share is stored once."""
        for key, known in self.by_key.items():
            if known is array:
                return key
        key = f"{len(self.by_key):04}"
        self.by_key[key] = np.ascontiguousarray(array)
        return key

    def __getitem__(self, key: str) -> Floats:
        return self.by_key[key]


def pack_model(model: Model, arrays: Arrays) -> JsonObject:
    return {
        "profile": model.profile.model_dump(mode="json"),
        "encoder": _pack_encoder(model.encoder, arrays),
        "targets": {name: _pack_target(target, arrays) for name, target in model.targets.items()},
        "baselines": {name: _pack_baseline(each, arrays) for name, each in model.baselines.items()},
        "tracking": _pack_tracking(model.tracking, arrays) if model.tracking else None,
        "earlier": _pack_earlier(model.earlier) if model.earlier else None,
        "network": _pack_network(model.network, arrays),
        "habits": _pack_habits(model.habits, arrays) if model.habits else None,
        "derivations": {name: _pack_derivation(each, arrays) for name, each in model.derivations.items()},
    }


def tail_of(model: Model) -> pl.DataFrame:
    """The latest measurements of training: for the tracker, or in format 1 for the inputs."""
    if model.earlier:
        return model.earlier.known
    return model.tracking.tail if model.tracking else pl.Schema({"key": pl.String()}).to_frame()


def unpack_model(stored: JsonObject, arrays: Arrays, tail: pl.DataFrame) -> Model:
    return Model(
        profile=Profile.model_validate(stored["profile"]),
        encoder=_unpack_encoder(stored["encoder"], arrays),
        targets={name: _unpack_target(target, arrays) for name, target in stored["targets"].items()},
        baselines={name: _unpack_baseline(each, arrays) for name, each in stored["baselines"].items()},
        earlier=_unpack_earlier(stored["earlier"], tail) if stored["earlier"] else None,
        network=_unpack_network(stored["network"], arrays),
        habits=_unpack_habits(stored["habits"], arrays) if stored["habits"] else None,
        tracking=_unpack_tracking(stored["tracking"], arrays, tail) if stored["tracking"] else None,
        derivations={name: _unpack_derivation(each, arrays) for name, each in stored["derivations"].items()},
    )


def _pack_encoder(encoder: Encoder, arrays: Arrays) -> JsonObject:
    return {
        "inputs": encoder.inputs,
        "context": encoder.context,
        "novelty": {
            "overall": arrays.add(encoder.novelty.overall),
            "offsets": arrays.add(encoder.novelty.offsets),
            "scale": arrays.add(encoder.novelty.scale),
            "precision": arrays.add(encoder.novelty.precision),
        },
        "median": arrays.add(encoder.median),
        "scale": arrays.add(encoder.scale),
        "low": arrays.add(encoder.low),
        "high": arrays.add(encoder.high),
        "gap_share": arrays.add(encoder.gap_share),
    }


def _unpack_encoder(stored: JsonObject, arrays: Arrays) -> Encoder:
    novelty = stored["novelty"]
    return Encoder(
        inputs=stored["inputs"],
        context=stored["context"],
        novelty=Novelty(
            overall=arrays[novelty["overall"]],
            offsets=arrays[novelty["offsets"]],
            scale=arrays[novelty["scale"]],
            precision=arrays[novelty["precision"]],
        ),
        median=arrays[stored["median"]],
        scale=arrays[stored["scale"]],
        low=arrays[stored["low"]],
        high=arrays[stored["high"]],
        gap_share=arrays[stored["gap_share"]],
    )


def _pack_target(target: Target, arrays: Arrays) -> JsonObject:
    return {
        "columns": target.columns,
        "classes": target.classes,
        "mean": arrays.add(target.mean),
        "offsets": arrays.add(target.offsets),
        "scale": target.scale,
        "low": arrays.add(target.low),
        "high": arrays.add(target.high),
    }


def _unpack_target(stored: JsonObject, arrays: Arrays) -> Target:
    return Target(
        columns=stored["columns"],
        classes=stored["classes"],
        mean=arrays[stored["mean"]],
        offsets=arrays[stored["offsets"]],
        scale=stored["scale"],
        low=arrays[stored["low"]],
        high=arrays[stored["high"]],
    )


def _pack_baseline(baseline: Baseline, arrays: Arrays) -> JsonObject:
    return {
        "inputs": baseline.inputs,
        "values": [arrays.add(values) for values in baseline.values],
        "mean": arrays.add(baseline.mean),
        "offsets": arrays.add(baseline.offsets),
    }


def _unpack_baseline(stored: JsonObject, arrays: Arrays) -> Baseline:
    return Baseline(
        inputs=stored["inputs"],
        values=[arrays[key] for key in stored["values"]],
        mean=arrays[stored["mean"]],
        offsets=arrays[stored["offsets"]],
    )


def _pack_derivation(derivation: Derivation, arrays: Arrays) -> JsonObject:
    expectation = derivation.expectation
    return {
        "usual_sigma": derivation.usual_sigma,
        "usual_value": derivation.usual_value,
        "expectation": _pack_expectation(expectation, arrays) if expectation else None,
        "u_slopes": arrays.add(derivation.u_slopes),
    }


def _unpack_derivation(stored: JsonObject, arrays: Arrays) -> Derivation:
    expectation = stored["expectation"]
    return Derivation(
        usual_sigma=stored["usual_sigma"],
        usual_value=stored["usual_value"],
        expectation=_unpack_expectation(expectation, arrays) if expectation else None,
        u_slopes=arrays[stored["u_slopes"]],
    )


def _pack_expectation(expectation: Expectation, arrays: Arrays) -> JsonObject:
    return {
        "errors": arrays.add(expectation.roughness.errors),
        "power": expectation.roughness.power,
        "slopes": arrays.add(expectation.slopes),
        "intercept": expectation.intercept,
    }


def _unpack_expectation(stored: JsonObject, arrays: Arrays) -> Expectation:
    roughness = Roughness(errors=arrays[stored["errors"]], power=stored["power"])
    return Expectation(roughness=roughness, slopes=arrays[stored["slopes"]], intercept=stored["intercept"])


def _pack_habits(habits: SensorBaseline, arrays: Arrays) -> JsonObject:
    return {"narrowest": arrays.add(habits.narrowest), "most_blank": arrays.add(habits.most_blank)}


def _unpack_habits(stored: JsonObject, arrays: Arrays) -> SensorBaseline:
    return SensorBaseline(narrowest=arrays[stored["narrowest"]], most_blank=arrays[stored["most_blank"]])


def _pack_earlier(earlier: EarlierInputs) -> JsonObject:
    return {
        "measurements": earlier.measurements,
        "delay_seconds": earlier.delay_seconds,
        "fade_seconds": earlier.fade_seconds,
    }


def _unpack_earlier(stored: JsonObject, tail: pl.DataFrame) -> EarlierInputs:
    return EarlierInputs(
        measurements=stored["measurements"],
        delay_seconds=stored["delay_seconds"],
        fade_seconds=stored["fade_seconds"],
        known=tail,
    )


def _pack_tracking(tracking: Tracking, arrays: Arrays) -> JsonObject:
    return {
        "trackers": {name: _pack_tracker(tracker, arrays) for name, tracker in tracking.trackers.items()},
        "directions": arrays.add(tracking.directions),
    }


def _unpack_tracking(stored: JsonObject, arrays: Arrays, tail: pl.DataFrame) -> Tracking:
    trackers = {name: _unpack_tracker(tracker, arrays) for name, tracker in stored["trackers"].items()}
    return Tracking(trackers=trackers, directions=arrays[stored["directions"]], tail=tail)


def _pack_tracker(tracker: Tracker, arrays: Arrays) -> JsonObject:
    return {
        "bands": [_pack_band(band, arrays) for band in tracker.bands],
        "rest": tracker.rest,
        "u_slopes": arrays.add(tracker.head.u_slopes),
        "width_slopes": arrays.add(tracker.head.width_slopes),
        "headroom": tracker.head.headroom,
    }


def _unpack_tracker(stored: JsonObject, arrays: Arrays) -> Tracker:
    head = TrackedHead(
        u_slopes=arrays[stored["u_slopes"]],
        width_slopes=arrays[stored["width_slopes"]],
        headroom=stored["headroom"],
    )
    bands = [_unpack_band(band, arrays) for band in stored["bands"]]
    return Tracker(bands=bands, rest=stored["rest"], head=head)


def _pack_band(band: Band, arrays: Arrays) -> JsonObject:
    second = band.without_network
    return {
        "patterns": arrays.add(band.patterns),
        "covariance": _pack_covariance(band.covariance, arrays),
        "without_network": _pack_covariance(second, arrays) if second else None,
    }


def _unpack_band(stored: JsonObject, arrays: Arrays) -> Band:
    second = stored["without_network"]
    return Band(
        patterns=arrays[stored["patterns"]],
        covariance=_unpack_covariance(stored["covariance"], arrays),
        without_network=_unpack_covariance(second, arrays) if second else None,
    )


def _pack_covariance(covariance: Covariance, arrays: Arrays) -> JsonObject:
    return {
        "time_scales": arrays.add(covariance.time_scales),
        "sizes": arrays.add(covariance.sizes),
        "noise": arrays.add(covariance.noise),
    }


def _unpack_covariance(stored: JsonObject, arrays: Arrays) -> Covariance:
    return Covariance(
        time_scales=arrays[stored["time_scales"]],
        sizes=arrays[stored["sizes"]],
        noise=arrays[stored["noise"]],
    )


def _pack_network(network: Network, arrays: Arrays) -> JsonObject:
    return {
        "trunk": _pack_mlp(network.trunk, arrays) if network.trunk else None,
        "heads": {name: _pack_head(head, arrays) for name, head in network.heads.items()},
    }


def _unpack_network(stored: JsonObject, arrays: Arrays) -> Network:
    return Network(
        trunk=_unpack_mlp(stored["trunk"], arrays) if stored["trunk"] else None,
        heads={name: _unpack_head(head, arrays) for name, head in stored["heads"].items()},
    )


def _pack_head(head: Head, arrays: Arrays) -> JsonObject:
    return {
        "layers": _pack_mlp(head.layers, arrays),
        "slopes": arrays.add(head.slopes),
        "scale": head.scale,
        "side_centre": arrays.add(head.side_centre),
        "side_spread": arrays.add(head.side_spread),
        "is_class": head.is_class,
        "published": head.published,
        "mixed_classes": head.mixed_classes,
        "trunk_outputs": head.trunk_outputs,
        "memory": _pack_memory(head.memory, arrays) if head.memory else None,
    }


def _unpack_head(stored: JsonObject, arrays: Arrays) -> Head:
    return Head(
        layers=_unpack_mlp(stored["layers"], arrays),
        slopes=arrays[stored["slopes"]],
        scale=stored["scale"],
        side_centre=arrays[stored["side_centre"]],
        side_spread=arrays[stored["side_spread"]],
        is_class=stored["is_class"],
        published=stored["published"],
        mixed_classes=stored["mixed_classes"],
        trunk_outputs=stored["trunk_outputs"],
        memory=_unpack_memory(stored["memory"], arrays) if stored["memory"] else None,
    )


def _pack_mlp(mlp: Mlp, arrays: Arrays) -> JsonObject:
    return {
        "frequency": arrays.add(mlp.frequency),
        "phase": arrays.add(mlp.phase),
        "weights": [arrays.add(weight) for weight in mlp.weights],
        "biases": [arrays.add(bias) for bias in mlp.biases],
    }


def _unpack_mlp(stored: JsonObject, arrays: Arrays) -> Mlp:
    return Mlp(
        frequency=arrays[stored["frequency"]],
        phase=arrays[stored["phase"]],
        weights=[arrays[key] for key in stored["weights"]],
        biases=[arrays[key] for key in stored["biases"]],
    )


def _pack_memory(memory: Memory, arrays: Arrays) -> JsonObject:
    return {
        "metric": arrays.add(memory.metric),
        "points": arrays.add(memory.points),
        "targets": arrays.add(memory.targets),
        "errors": arrays.add(memory.errors),
    }


def _unpack_memory(stored: JsonObject, arrays: Arrays) -> Memory:
    return Memory(
        metric=arrays[stored["metric"]],
        points=arrays[stored["points"]],
        targets=arrays[stored["targets"]],
        errors=arrays[stored["errors"]],
    )

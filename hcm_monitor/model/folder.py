"""The model folder: JSON for the structure, safetensors for the arrays, Parquet for the tables."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import safetensors
import safetensors.numpy

from hcm_monitor.errors import HcmError
from hcm_monitor.method.novelty import Novelty
from hcm_monitor.model.earlier import Earlier
from hcm_monitor.model.encoding import Encoder
from hcm_monitor.model.memory import Memory
from hcm_monitor.model.model import Model
from hcm_monitor.model.network import Head, Mlp, Network
from hcm_monitor.model.targets import Target
from hcm_monitor.profile import Profile
from hcm_monitor.storage.folders import read_json, write_json

# The names of these classes and of their fields are part of the stored format.
_PARTS = {part.__name__: part for part in (Earlier, Encoder, Head, Memory, Mlp, Network, Novelty, Target)}
_DAMAGED = "Restore the model folder, or train again."


@dataclasses.dataclass(frozen=True)
class Stored:
    folder: Path
    model: Model
    weights_hash: str
    training: dict[str, Any]  # what the model card says of the training

    @property
    def id(self) -> str:
        return self.weights_hash[:12]

    def unseen(self) -> pl.DataFrame:
        """Every training wafer, as scored without its lot."""
        return _read_table(self.folder / "unseen.parquet")


def _pack(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[key := f"{len(arrays):04}"] = np.ascontiguousarray(value)
        return {"array": key}
    if dataclasses.is_dataclass(value):
        return {"part": type(value).__name__, "fields": {k: _pack(v, arrays) for k, v in vars(value).items()}}
    if isinstance(value, dict):
        return {"items": {key: _pack(item, arrays) for key, item in value.items()}}
    return [_pack(item, arrays) for item in value] if isinstance(value, list) else value


def _unpack(value: Any, arrays: dict[str, Any]) -> Any:
    match value:
        case {"array": key}:
            return arrays[key]
        case {"part": name, "fields": fields}:
            return _PARTS[name](**{key: _unpack(item, arrays) for key, item in fields.items()})
        case {"items": items}:
            return {key: _unpack(item, arrays) for key, item in items.items()}
        case list():
            return [_unpack(item, arrays) for item in value]
    return value


def save_model(folder: Path, model: Model, unseen: pl.DataFrame, training: dict[str, Any]) -> Stored:
    arrays: dict[str, Any] = {}
    parts = {
        name: _pack(getattr(model, name), arrays) for name in ("encoder", "targets", "earlier", "network")
    }
    weights = safetensors.numpy.save(arrays)
    (folder / "weights.safetensors").write_bytes(weights)
    unseen.write_parquet(folder / "unseen.parquet")
    model.tail.write_parquet(folder / "tail.parquet")
    weights_hash = hashlib.sha256(weights).hexdigest()
    content = {
        "weights_hash": weights_hash,
        "profile": model.profile.model_dump(mode="json"),
        "training": training,
    }
    write_json(folder / "model.json", "model", content | {"parts": parts})
    return load_model(folder)


def load_model(folder: Path) -> Stored:
    if not (folder / "model.json").is_file():
        raise HcmError("There is no model here.", "Check --model, or run `hcm-monitor train` first.", folder)
    content, weights = read_json(folder / "model.json", "model"), folder / "weights.safetensors"
    data = weights.read_bytes() if weights.is_file() else b""
    if hashlib.sha256(data).hexdigest() != content.get("weights_hash"):
        raise HcmError("These are not the weights that model.json describes.", _DAMAGED, weights)
    try:
        arrays = safetensors.numpy.load(data)
        parts = {name: _unpack(part, arrays) for name, part in content["parts"].items()}
        model = Model(
            Profile.model_validate(content["profile"]), tail=_read_table(folder / "tail.parquet"), **parts
        )
        return Stored(folder, model, content["weights_hash"], content["training"])
    except (KeyError, TypeError, ValueError):
        raise HcmError("This file is damaged.", _DAMAGED, folder / "model.json") from None


def _read_table(path: Path) -> pl.DataFrame:
    try:
        return pl.read_parquet(path, glob=False, hive_partitioning=False)
    except (OSError, pl.exceptions.PolarsError):
        raise HcmError("This file is missing or damaged.", _DAMAGED, path) from None

"""The model folder: JSON for the structure, safetensors for the arrays, Parquet for the tables.

An array stands in model.json as its key in weights.safetensors.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import safetensors.numpy
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from hcm_monitor.errors import HcmError
from hcm_monitor.model.model import Model
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import repeated
from hcm_monitor.stats import Floats
from hcm_monitor.storage.atomic import read_whole
from hcm_monitor.storage.documents import JsonObject, from_json, read_json, to_json, write_json
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.columns import each_measurement
from hcm_monitor.table.quality import Quality
from hcm_monitor.wafers import Account, Wafers, empty_part
from hcm_monitor.wafers.table import ID_SCHEMA

PROMOTIONS = "promotions.json"
LEARNED = "wafers.parquet"  # the latest wafers that it learned from, so that its successor needs no old logs
_MOST_LEARNED_VALUES = 10_000_000  # under 80 MB
_VALUE_PREFIX = "value_"
_REMEDY = "Restore the model folder, or train again."


@dataclass(frozen=True)
class Period:
    """The first and last time of some wafers, as `2026-03-13 02:00:00`; None if they have no times."""

    first: str | None
    last: str | None

    @classmethod
    def of(cls, wafers: pl.LazyFrame) -> Self:
        ends = wafers.select(first=pl.col("time").min(), last=pl.col("time").max())
        first, last = ends.collect(engine="streaming").row(0)
        return cls(None, None) if first is None else cls(str(first), str(last))


class OutlierValue(TypedDict):
    """A measurement that was set aside as an outlier. Users' programs read it as a dict."""

    lot: str
    wafer: str
    measurement: str
    value: float


@dataclass(frozen=True, kw_only=True)
class TrainingFacts:
    """What is kept of a training, for the model card and for `retrain`."""

    device: str
    too_sparse: int  # wafers left out for lacking over half of their inputs
    teachers: dict[str, dict[str, float]]  # by measurement, each teacher's weight
    wild: list[OutlierValue]
    importance: dict[str, dict[str, float]]  # by measurement, the shares of the inputs that matter most
    trained_at: str
    wafers: int
    lots: int
    period: Period
    quality: dict[str, Quality]
    logs: Account
    notes: list[str]
    learned_since: dict[str, datetime] = field(default_factory=dict)  # by measurement; nothing earlier counts
    excluded_lots: list[str] = field(default_factory=list)

    @property
    def speaks_from(self) -> datetime:
        """The time before which wafers may be of a state of the line that it was not meant to learn."""
        return max(self.learned_since.values(), default=datetime.min)


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    model: Model
    weights_hash: str
    training: TrainingFacts
    unseen_file: bytes = field(repr=False)  # held, since the folder may get another model during a run

    @property
    def id(self) -> str:
        return self.weights_hash[:12]

    def unseen(self, columns: list[str] | None = None) -> pl.DataFrame:
        """Read every training wafer, as scored with its lot held out."""
        try:
            return pl.scan_parquet(self.unseen_file).select(columns or pl.all()).collect()
        except (OSError, pl.exceptions.PolarsError):
            raise _lost(self.folder / "unseen.parquet") from None

    def learned_results(self, columns: list[str] | None = None) -> pl.DataFrame:
        """Read those wafers of `unseen` that were measured."""
        measurements = each_measurement(self.model.profile)
        sites = [site for each in measurements for site in each.measured]
        table = self.unseen(columns and [*columns, *sites])
        is_measured = pl.any_horizontal(each.is_measured for each in measurements)
        return table.filter(is_measured).select(columns or pl.all())


def save_model(folder: Path, model: Model, unseen: pl.DataFrame, training: TrainingFacts) -> SavedModel:
    """Write a model into an existing folder, and read it back."""
    parts, arrays = _pack(model)
    weights = safetensors.numpy.save(arrays)
    (folder / "weights.safetensors").write_bytes(weights)
    unseen.write_parquet(folder / "unseen.parquet")
    tail = model.tracking.tail if model.tracking else pl.Schema({"key": pl.String()}).to_frame()
    (model.earlier.known if model.earlier else tail).write_parquet(folder / "tail.parquet")
    content = {"weights_hash": hashlib.sha256(weights).hexdigest(), "training": to_json(training), **parts}
    write_json(folder / "model.json", "model", content)
    return load_model(folder)


def _pack(model: Model) -> tuple[JsonObject, dict[str, Floats]]:
    """Split a model into JSON and the arrays that it names. An array that two parts share is stored once."""
    arrays: dict[str, Floats] = {}

    def key_of(array: Floats) -> str:
        for key, known in arrays.items():
            if known is array:
                return key
        key = f"{len(arrays):04}"
        arrays[key] = np.ascontiguousarray(array)
        return key

    left_out: Any = {"profile": True, "tracking": {"tail"}, "earlier": {"known"}, "habits": {"set_points"}}
    parts = to_jsonable_python(TypeAdapter(Model).dump_python(model, exclude=left_out), fallback=key_of)
    return {"profile": model.profile.model_dump(mode="json"), **parts}, arrays


def load_model(folder: Path) -> SavedModel:
    """Read one whole model, even while it is being replaced."""
    return read_whole(folder, PROMOTIONS, _load)


def _load(folder: Path) -> SavedModel:
    path = folder / "model.json"
    if not path.is_file():
        raise HcmError("There is no model here.", "Check the path, or run `hcm-monitor train` first.", folder)
    content = read_json(path, "model")
    weights_path = folder / "weights.safetensors"
    weights = _bytes_of(weights_path)
    if hashlib.sha256(weights).hexdigest() != content.get("weights_hash"):
        raise HcmError("These are not the weights that model.json describes.", _REMEDY, weights_path)
    arrays = safetensors.numpy.load(weights)
    tail = _read_table(folder / "tail.parquet")
    try:
        return SavedModel(
            folder=folder,
            model=_unpack(content, arrays, tail),
            weights_hash=content["weights_hash"],
            training=from_json(TrainingFacts, content["training"]),
            unseen_file=_bytes_of(folder / "unseen.parquet"),
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise HcmError("This file is damaged.", _REMEDY, path) from None


def _unpack(content: JsonObject, arrays: dict[str, Floats], tail: pl.DataFrame) -> Model:
    def with_arrays(value: Any, names: Collection[str] = ()) -> Any:
        """Put its array in the place of every string, except under the keys that hold `names`."""
        if isinstance(value, dict):
            return {key: inner if key in names else with_arrays(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [with_arrays(inner) for inner in value]
        return arrays[value] if isinstance(value, str) else value

    parts = {"profile": content["profile"], "earlier": content["earlier"], "targets": {}}
    parts["encoder"] = with_arrays(content["encoder"], names=("inputs", "context"))
    for name, target in content["targets"].items():
        parts["targets"][name] = with_arrays(target, names=("columns", "classes"))
    for key in ("baselines", "tracking", "network", "habits", "derivations"):
        parts[key] = with_arrays(content[key])
    if parts["tracking"]:
        parts["tracking"]["tail"] = tail
    if parts["earlier"]:
        parts["earlier"]["known"] = tail
    return from_json(Model, parts)


def save_learned(folder: Path, wafers: Wafers) -> None:
    """Keep the latest whole lots of training."""
    lot_end = pl.struct(pl.col("time").max().over("lot"), pl.col("row").max().over("lot"))
    kept = wafers.where(lot_end.rank("min", descending=True) <= _MOST_LEARNED_VALUES / wafers.values.width)
    values = [column.alias(_VALUE_PREFIX + column.name) for column in kept.values]
    kept.ids.hstack(values).write_parquet(folder / LEARNED)


def load_learned(folder: Path, profile: Profile) -> Wafers:
    """Read them with the columns of `profile`, which may have gained a gauge since. Format 1 kept none."""
    none = empty_part(profile).load()
    if not (folder / LEARNED).exists():
        return none
    table = _read_table(folder / LEARNED)
    stored = table.to_dict()
    values = {}
    for name, dtype in none.values.schema.items():
        values[name] = stored.get(_VALUE_PREFIX + name, repeated(None, dtype, table.height))
    return Wafers(table.select(ID_SCHEMA.names()), pl.DataFrame(values))


def _bytes_of(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _read_table(path: Path) -> pl.DataFrame:
    try:
        return scan_parquet(path).collect()
    except (OSError, pl.exceptions.PolarsError):
        raise _lost(path) from None


def _lost(path: Path) -> HcmError:
    return HcmError("This file is missing or damaged.", _REMEDY, path)

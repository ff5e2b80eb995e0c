"""The model folder: JSON for the structure, safetensors for the arrays, Parquet for the tables.

What is kept of a model's training, for its card.

wafers.parquet: the latest wafers that a model learned from, so that its successor needs no old logs.
"""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Self

import polars as pl
import safetensors.numpy
from typing_extensions import TypedDict

from hcm_monitor.errors import HcmError
from hcm_monitor.model.model import Model
from hcm_monitor.model.packing import Arrays, pack_model, tail_of, unpack_model
from hcm_monitor.profile import Profile
from hcm_monitor.readers.frames import repeated
from hcm_monitor.storage.atomic import read_whole
from hcm_monitor.storage.documents import from_json, read_json, to_json, write_json
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.columns import each_measurement
from hcm_monitor.table.quality import Quality
from hcm_monitor.wafers import Account, Wafers, empty_part
from hcm_monitor.wafers.table import ID_SCHEMA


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


class WildValue(TypedDict):
    """A measurement so far from the rest that it was set aside. Users' programs read it as a dict."""

    lot: str
    wafer: str
    measurement: str
    value: float


@dataclass(frozen=True, kw_only=True)
class TrainingFacts:
    device: str
    too_sparse: int  # wafers left out for lacking over half of their inputs
    teachers: dict[str, dict[str, float]]  # by measurement, each teacher's weight
    wild: list[WildValue]
    importance: dict[str, dict[str, float]]  # by measurement, the shares of the inputs that matter most
    trained_at: str
    wafers: int
    lots: int
    period: Period
    quality: dict[str, Quality]
    logs: Account
    notes: list[str]
    # What `retrain` keeps to as well.
    learned_since: dict[str, datetime] = field(default_factory=dict)  # by measurement; nothing earlier counts
    excluded_lots: list[str] = field(default_factory=list)

    @property
    def speaks_from(self) -> datetime:
        """Earlier wafers may be of a state of the line that it was not meant to learn."""
        return max(self.learned_since.values(), default=datetime.min)


PROMOTIONS = "promotions.json"
_REMEDY = "Restore the model folder, or train again."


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
        """Every training wafer, as scored without its lot."""
        try:
            return pl.scan_parquet(self.unseen_file).select(columns or pl.all()).collect()
        except (OSError, pl.exceptions.PolarsError):
            raise _lost(self.folder / "unseen.parquet") from None

    def learned_results(self, columns: list[str] | None = None) -> pl.DataFrame:
        """Those of `unseen` that were measured."""
        measurements = each_measurement(self.model.profile)
        sites = [site for each in measurements for site in each.measured]
        table = self.unseen(columns and [*columns, *sites])
        return table.filter(pl.any_horizontal(each.is_measured for each in measurements)).select(
            columns or pl.all()
        )


def save_model(folder: Path, model: Model, unseen: pl.DataFrame, training: TrainingFacts) -> SavedModel:
    arrays = Arrays()
    parts = pack_model(model, arrays)
    weights = safetensors.numpy.save(arrays.by_key)
    (folder / "weights.safetensors").write_bytes(weights)
    unseen.write_parquet(folder / "unseen.parquet")
    tail_of(model).write_parquet(folder / "tail.parquet")
    content = {"weights_hash": hashlib.sha256(weights).hexdigest(), "training": to_json(training), **parts}
    write_json(folder / "model.json", "model", content)
    return load_model(folder)


def load_model(folder: Path) -> SavedModel:
    return read_whole(folder, PROMOTIONS, _load)


def _load(folder: Path) -> SavedModel:
    path = folder / "model.json"
    if not path.is_file():
        raise HcmError("There is no model here.", "Check the path, or run `hcm-monitor train` first.", folder)
    content = read_json(path, "model")
    arrays = _read_arrays(folder / "weights.safetensors", content.get("weights_hash"))
    tail = read_table(folder / "tail.parquet")
    try:
        return SavedModel(
            folder=folder,
            model=unpack_model(content, arrays, tail),
            weights_hash=content["weights_hash"],
            training=from_json(TrainingFacts, content["training"]),
            unseen_file=_bytes_of(folder / "unseen.parquet"),
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise HcmError("This file is damaged.", _REMEDY, path) from None


def _read_arrays(path: Path, expected_hash: str | None) -> Arrays:
    weights = _bytes_of(path)
    if hashlib.sha256(weights).hexdigest() != expected_hash:
        raise HcmError("These are not the weights that model.json describes.", _REMEDY, path)
    return Arrays(safetensors.numpy.load(weights))


def _bytes_of(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def read_table(path: Path) -> pl.DataFrame:
    try:
        return scan_parquet(path).collect()
    except (OSError, pl.exceptions.PolarsError):
        raise _lost(path) from None


def _lost(path: Path) -> HcmError:
    return HcmError("This file is missing or damaged.", _REMEDY, path)


LEARNED = "wafers.parquet"
_MOST_CELLS = 10_000_000  # under 80 MB
_VALUE = "value_"


def save_learned(folder: Path, wafers: Wafers) -> None:
    lot_end = pl.struct(pl.col("time").max().over("lot"), pl.col("row").max().over("lot"))
    kept = wafers.where(lot_end.rank("min", descending=True) <= _MOST_CELLS / wafers.values.width)
    values = [column.alias(_VALUE + column.name) for column in kept.values]
    kept.ids.hstack(values).write_parquet(folder / LEARNED)


def load_learned(folder: Path, profile: Profile) -> Wafers:
    """With the columns of `profile`, which may have gained a gauge since. Format 1 kept none."""
    none = empty_part(profile).load()
    if not (folder / LEARNED).exists():
        return none
    table = read_table(folder / LEARNED)
    stored = table.to_dict()
    values = {
        name: stored.get(_VALUE + name, repeated(None, dtype, table.height))
        for name, dtype in none.values.schema.items()
    }
    return Wafers(table.select(ID_SCHEMA.names()), pl.DataFrame(values))

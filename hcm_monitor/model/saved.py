"""The model folder: JSON for the structure, safetensors for the arrays, Parquet for the tables."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
import safetensors.numpy

from hcm_monitor.errors import HcmError
from hcm_monitor.model.facts import TrainingFacts
from hcm_monitor.model.model import Model
from hcm_monitor.model.packing import Arrays, pack_model, tail_of, unpack_model
from hcm_monitor.storage.documents import from_json, read_json, to_json, write_json
from hcm_monitor.storage.switching import read_whole
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.table.columns import each_measurement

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

"""Replacing the model in a folder, with the record in promotions.json and the replaced ones in earlier/."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from hcm_monitor.calibration.record import CalibratedModel, load_calibration
from hcm_monitor.errors import HcmError
from hcm_monitor.evaluation.comparison import GroupFigures
from hcm_monitor.model.saved import LEARNED, PROMOTIONS, SavedModel, load_model
from hcm_monitor.storage.atomic import (
    INCOMING,
    finish_switch,
    flush_folder,
    fresh_folder,
    in_force,
    link_files,
    locked,
    publish,
)
from hcm_monitor.storage.documents import drafting, read_record, to_json, write_json

KEPT_MODELS = 5
COMPARISON_PAGE = "comparison.html"
MODEL_FILES = [
    *("weights.safetensors", "unseen.parquet", "tail.parquet", LEARNED, "card.html", COMPARISON_PAGE),
    *("model.json", "calibration.json"),
]
_EARLIER = "earlier"


@dataclass(frozen=True, kw_only=True)
class Promotion:
    """An entry of promotions.json."""

    number: int  # from 1. The model that it replaced is in earlier/ under this number
    action: Literal["promotion", "rollback"]
    by: str
    at: datetime  # in UTC
    replaced: str  # a model's id
    model: str
    reasons: list[str]
    evidence: GroupFigures | None = None  # the candidate against the replaced model, on the held-out lots


@dataclass(frozen=True)
class Promotions:
    entries: list[Promotion] = field(default_factory=list)

    @property
    def standing(self) -> list[Promotion]:
        """The promotions that no rollback has undone."""
        standing: list[Promotion] = []
        for entry in self.entries:
            standing = [*standing, entry] if entry.action == "promotion" else standing[:-1]
        return standing


def read_promotions(folder: Path) -> Promotions:
    path = in_force(folder) / PROMOTIONS
    remedy = "Restore it, or delete it and lose the record."
    return read_record(path, "promotions", Promotions, remedy) if path.exists() else Promotions()


def earlier_folder(folder: Path, entry: Promotion) -> Path:
    return folder / _EARLIER / f"{entry.number:06}"


@contextmanager
def locked_model(folder: Path) -> Iterator[None]:
    """Lock the folder, and finish a switch that was cut short."""
    with locked(folder / ".lock", folder):
        finish_switch(folder, [*MODEL_FILES, PROMOTIONS])
        yield


@contextmanager
def locked_if_same_weights(folder: Path, loaded: SavedModel) -> Iterator[SavedModel]:
    """Lock the folder, which must still have the weights that were `loaded` from it."""
    with locked_model(folder):
        saved = load_model(folder)
        if saved.id != loaded.id:
            raise HcmError("The model was replaced meanwhile.", "Run this again.", folder)
        yield saved


@contextmanager
def locked_if_same_calibration(folder: Path, loaded: CalibratedModel) -> Iterator[Promotions]:
    """Lock the folder, which must still have both the weights and the calibration that were `loaded`."""
    with locked_if_same_weights(folder, loaded.saved) as saved:
        if to_json(load_calibration(saved)) != to_json(loaded.calibration):
            raise HcmError("The model was calibrated meanwhile.", "Run this again.", folder)
        yield read_promotions(folder)


def put_in_force(folder: Path, source: Path, record: Promotions, entry: Promotion) -> list[str]:
    """Replace the model in a locked folder. Returns a warning if it is in force, but not yet in place."""
    kept = fresh_folder(earlier_folder(folder, entry))
    link_files(MODEL_FILES, folder, kept)
    flush_folder(kept)
    record = Promotions([*record.entries, entry])
    with drafting(folder / ".draft") as draft:
        link_files(MODEL_FILES, source, draft)
        write_json(draft / PROMOTIONS, "promotions", to_json(record))
        publish(draft, folder / INCOMING)
    try:
        finish_switch(folder, [*MODEL_FILES, PROMOTIONS])
    except OSError as error:
        return [
            f"The model is in force, but lies in {in_force(folder)} ({error.strerror}). "
            "The next promotion or rollback tidies that."
        ]
    with suppress(OSError):
        _prune(folder, record)
    return []


def _prune(folder: Path, record: Promotions) -> None:
    """Delete the earlier models, but for those that a rollback could reach and the last that was replaced."""
    kept = [*record.standing[-KEPT_MODELS:], record.entries[-1]]
    wanted = {earlier_folder(folder, entry) for entry in kept}
    for path in (folder / _EARLIER).iterdir():
        if path.name.isdecimal() and path not in wanted:
            shutil.rmtree(path, ignore_errors=True)

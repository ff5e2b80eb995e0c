"""A model held in memory, which predicts as a night would and writes nothing."""

from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path

import polars as pl

from hcm_monitor.calibration.record import Calibration
from hcm_monitor.errors import NoWafersError, UsageError, explains_system_errors
from hcm_monitor.history.runs import looking_at
from hcm_monitor.logs import Logs, Wafers, empty_part, open_logs
from hcm_monitor.logs.shapes.rows import ROW_BITS
from hcm_monitor.model.blocks import blas_on_one_thread
from hcm_monitor.model.saved import SavedModel
from hcm_monitor.nightly.blind_spots.sensors import find_sensor_faults, survey_sensors
from hcm_monitor.nightly.issuing import Issuer
from hcm_monitor.nightly.night import Night
from hcm_monitor.paths import in_home
from hcm_monitor.profile import Profile
from hcm_monitor.table.columns import public_columns


class Predictor:
    """Threads may share one. It keeps the model that it was given, whatever `retrain` does to the folder."""

    def __init__(self, saved: SavedModel, calibration: Calibration) -> None:
        self._night = Night(saved=saved, calibration=calibration)
        self._columns = public_columns(calibration.profile)
        self._no_wafers = empty_part(calibration.profile)
        with open_logs([], calibration.profile, scoring=True) as nothing:
            self._with_no_news = self._informed(nothing, None)

    @property
    def model_id(self) -> str:
        return self._night.saved.id

    @property
    def profile(self) -> Profile:
        return self._night.profile

    @explains_system_errors
    @blas_on_one_thread()
    def predict(
        self,
        frame: pl.DataFrame,
        *,
        recent: pl.DataFrame | None = None,
        history: str | PathLike[str] | None = None,
    ) -> pl.DataFrame:
        """The wafers of `frame`, in the columns of wafers.parquet.

        `recent` has the logs and results of other wafers to draw on, as has a `history`.
        """
        frames = [frame] if recent is None else [frame, recent]
        if not all(isinstance(each, pl.DataFrame) for each in frames):
            raise UsageError("predict takes polars frames.", "Convert one of pandas with polars.from_pandas.")
        with open_logs(frames, self.profile, scoring=True) as logs:
            if frame.height and not logs.parts:
                raise NoWafersError(
                    " ".join(["No wafer of this frame can be scored yet.", *logs.account.notes])
                )
            parts = [part.load() for part in logs.parts or [self._no_wafers]]
            if history is None and self._is_one_unmeasured_lot(parts):
                issuer = self._with_faults_of(parts[0], logs)
            else:
                issuer = self._informed(logs, None if history is None else in_home(history))
        if recent is not None:
            parts = [wafers.where(pl.col("row") < 1 << ROW_BITS) for wafers in parts]
        tables = [issuer.judge_as_new(issuer.predict(wafers), wafers) for wafers in parts]
        table = pl.concat(tables).sort("row") if len(tables) > 1 else tables[0]
        return table[self._columns]

    def _is_one_unmeasured_lot(self, parts: list[Wafers]) -> bool:
        """It can show no shift, and tells the tracker nothing."""
        wafers, *others = parts
        has_results = any(wafers.values.get_column(site).count() for site in self.profile.all_targets())
        return not others and not has_results and wafers.ids["lot"].n_unique() <= 1

    def _with_faults_of(self, wafers: Wafers, logs: Logs) -> Issuer:
        model = self._with_no_news.model
        faults = find_sensor_faults([survey_sensors(wafers, model)], logs.account.absent, model)
        return replace(self._with_no_news, sensor_faults=faults)

    def _informed(self, logs: Logs, folder: Path | None) -> Issuer:
        with looking_at(folder) if folder else nullcontext() as history:
            night = replace(self._night, consulted=history, started=datetime.now(UTC))
            return night.inform(logs, None).issuer

"""A model held in memory, which predicts as `score` would and writes nothing."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path

import polars as pl

from hcm_monitor.alerts.lot_means import lot_means_in
from hcm_monitor.alerts.sensors import faults_in, with_faults
from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.errors import NoWafersError, UsageError, explains_system_errors, local_path
from hcm_monitor.history.line_state import load_state
from hcm_monitor.history.runs import read_history
from hcm_monitor.model.network import blas_on_one_thread
from hcm_monitor.nightly.command import reader_for
from hcm_monitor.profile import Profile
from hcm_monitor.scoring.causes import causes_of_wafers
from hcm_monitor.scoring.scorer import WaferScorer
from hcm_monitor.scoring.step import Assessment, Step
from hcm_monitor.storage.tables import fetch
from hcm_monitor.table.columns import public_columns
from hcm_monitor.wafers import NO_INPUTS, Logs, Wafers, empty_part
from hcm_monitor.wafers.table import in_input_order

Frames = pl.DataFrame | Sequence[pl.DataFrame]  # several, as for a table of each step
_GIVE_LOGS = "Give the logs of every step; and results that have a table of their own as `metrology`."
_GIVE_FRAMES = "Use `collect()` on a lazy one, `polars.from_pandas` on one of pandas, or `score` for files."


class Predictor:
    """Predicts wafers in memory with one calibrated model. Get one from `hcm_monitor.load`.

    Threads may share one. It keeps its model whatever `retrain` or `calibrate` does to the folder.

    Args:
        model: The model and its calibration, as `hcm_monitor.load` reads them.

    Example:
        >>> predictor = hcm_monitor.load("model")
        >>> list(predictor.profile.measurements)
        ['thickness', 'ttv', 'roll_off', 'bow', 'warp']
        >>> predictor.model_id == hcm_monitor.load("model").model_id
        True
    """

    def __init__(self, model: CalibratedModel) -> None:
        self._step = Step(model=model)
        self._open = reader_for(self._step)
        self._columns = public_columns(model.profile)
        self._no_wafers = empty_part(model.profile)
        with self._open([]) as nothing:
            self._plain_scorer = self._assess(nothing, None).scorer

    @property
    def model_id(self) -> str:
        """The model's id. After a promotion, a predictor that is loaded anew has another."""
        return self._step.model.saved.id

    @property
    def profile(self) -> Profile:
        """The profile that the model is calibrated with: its columns, measurements and specs."""
        return self._step.profile

    @explains_system_errors
    @blas_on_one_thread()
    def predict(
        self,
        frame: Frames,
        *,
        recent: Frames = (),
        metrology: Frames = (),
        history: str | PathLike[str] | None = None,
    ) -> pl.DataFrame:
        """Predict and judge some wafers, each as if it were new. Nothing is recorded.

        Args:
            frame: The wafers' logs: one polars frame, or a list with one for each step.
            recent: The logs of other wafers, whose results correct the predictions for drift.
            metrology: Results that the logs lack, of wafers in `frame` or `recent`.
            history: A history's folder, whose recent results and incidents then count too.

        Returns:
            A row for each wafer of `frame`, in the columns of wafers.parquet.

        Raises:
            NoWafersError: No wafer in `frame` has reached its last step.
            UsageError: A table is no polars frame, or no result is of a wafer whose logs were given.

        Example:
            >>> night = pl.read_parquet("night/*.parquet")
            >>> lot = night.filter(lot_id="L00280")
            >>> wafers = hcm_monitor.load("model").predict(lot, recent=night.filter(lot_id="L00276"))
            >>> wafers.select("lot", "wafer", "status", "pred_bow", "lower_bow", "upper_bow").shape
            (25, 6)
        """
        scorer, parts = self._prepare(frame, recent, metrology, history)
        tables = [scorer.judge_as_new(scorer.predict(wafers), wafers) for wafers in parts]
        table = pl.concat(tables).sort("row") if len(tables) > 1 else tables[0]
        return table[self._columns]

    @explains_system_errors
    @blas_on_one_thread()
    def explain(
        self,
        frame: Frames,
        *,
        recent: Frames = (),
        metrology: Frames = (),
        history: str | PathLike[str] | None = None,
    ) -> pl.DataFrame:
        """Split each prediction's distance from the usual wafer's into the effects of its causes.

        These are the model's reasons, and no proof of cause. A measurement with several sites is explained in
        their mean. Classes, and wafers that cannot be scored, have no rows.

        Args:
            frame: The wafers' logs, as for `predict`.
            recent: Likewise.
            metrology: Likewise.
            history: Likewise.

        Returns:
            A row for each wafer, measurement and `cause`: an input, a context, or `recent measurements` for
            the drift correction. Their `effect`s add up to `prediction` less `usual_prediction`. An input has
            its `value` and its `usual` one, and a context its `label` and `usual_label`. Inputs that move
            together share a `group`, whose sum is surer than its parts.

        Example:
            >>> lot = pl.read_parquet("night/*.parquet").filter(lot_id="L00264")
            >>> causes = hcm_monitor.load("model").explain(lot).filter(measurement="roll_off")
            >>> by_group = causes.group_by("group").agg(pl.col("effect").mean())
            >>> "dsp_slurry_flow" in by_group.bottom_k(2, by="effect")["group"]
            True
        """
        scorer, parts = self._prepare(frame, recent, metrology, history)
        wafers = in_input_order(parts)
        table = scorer.predict(wafers)
        is_scored = table["novelty"].is_not_null()
        return causes_of_wafers(
            self._step.explainer(scorer), wafers.where(is_scored), table.filter(is_scored)
        )

    def _prepare(
        self, frame: Frames, recent: Frames, metrology: Frames, history: str | PathLike[str] | None
    ) -> tuple[WaferScorer, list[Wafers]]:
        """Read the wafers, and make a scorer that knows all that bears on them."""
        own, others, results = _listed(frame), _listed(recent), _listed(metrology)
        folder = None if history is None else local_path(history, "history")
        with self._open(own, metrology=results) as logs:
            if not logs.parts and any(each.height for each in own):
                cause = " ".join(["No wafer can be scored yet.", *logs.account.notes])
                raise NoWafersError(cause, _GIVE_LOGS)
            parts = [part.load() for part in logs.parts or [self._no_wafers]]
            if others or results:
                scorer = self._scorer_with_results([*own, *others], results, logs, folder)
            elif folder is None and self._is_one_unmeasured_lot(parts):
                scorer = self._scorer_with_sensor_faults(parts[0], logs)
            else:
                scorer = self._assess(logs, folder).scorer
        return scorer, parts

    def _assess(self, logs: Logs, folder: Path | None) -> Assessment:
        """Take the first half of the step, which is all that a prediction depends on."""
        with read_history(folder) if folder else nullcontext() as history:
            state = load_state(history, self._step) if history else self._step.empty_state
            return self._step.assess(state, logs, None, datetime.now(UTC))

    def _scorer_with_results(
        self, frames: list[pl.DataFrame], results: list[pl.DataFrame], own: Logs, folder: Path | None
    ) -> WaferScorer:
        with self._open(frames, metrology=results) as logs:
            known = self._assess(logs, folder)
        lacks_logs = logs.account.metrology_unmatched or _without_inputs(logs) > _without_inputs(own)
        if lacks_logs and not any(fetch(survey.evidence).height for survey in known.surveys):
            raise UsageError("No result is of a wafer whose logs were given.", _GIVE_LOGS)
        return known.scorer

    def _is_one_unmeasured_lot(self, parts: list[Wafers]) -> bool:
        """Such a lot can show no shift and no drift, so the search for those is skipped, for speed."""
        wafers, *others = parts
        has_results = any(wafers.values.get_column(site).count() for site in self.profile.all_targets())
        return not others and not has_results and wafers.ids["lot"].n_unique() <= 1

    def _scorer_with_sensor_faults(self, wafers: Wafers, logs: Logs) -> WaferScorer:
        model = self._plain_scorer.model
        rows = with_faults(lot_means_in(wafers, model), model, logs.account.absent)
        return replace(self._plain_scorer, sensor_faults=faults_in(rows, self.profile))


def _listed(frames: Frames | None) -> list[pl.DataFrame]:
    listed = frames if isinstance(frames, list | tuple) else [frames]
    for each in listed:
        if each is not None and not isinstance(each, pl.DataFrame):
            raise UsageError(f"predict takes polars frames, not a {type(each).__name__}.", _GIVE_FRAMES)
    return [each for each in listed if isinstance(each, pl.DataFrame)]


def _without_inputs(logs: Logs) -> int:
    return logs.account.set_aside.get(NO_INPUTS, 0) + logs.account.waiting

"""`retrain` as cron would run it within a backtest, with nobody to answer an incident."""

from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import polars as pl

from hcm_monitor.backtesting.record import ReplayedRetraining
from hcm_monitor.calibration.record import CalibratedModel, load_calibrated
from hcm_monitor.evaluation.reissuing import Arrival
from hcm_monitor.evaluation.replay import Replay
from hcm_monitor.logs import Wafers
from hcm_monitor.retraining.attempt import Attempt
from hcm_monitor.scoring.ledger import PREDICTION_IDS
from hcm_monitor.scoring.state import RecordTable


@dataclass(kw_only=True)
class Schedule:
    every: timedelta
    device: str
    folder: Path  # for the models that it promotes
    due: date
    attempts: list[ReplayedRetraining] = field(default_factory=list)

    def before(self, day: date, line: Replay, known: Wafers) -> CalibratedModel:
        """The model that is in force on that day."""

        def table_of(name: RecordTable) -> pl.LazyFrame:
            return line.records.of_lots(name, known.ids["lot"].unique(), PREDICTION_IDS).lazy()

        model = line.step.model
        if day < self.due:
            return model
        self.due = day + self.every
        into = Path(mkdtemp(dir=self.folder))
        with TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as scratch:
            attempt = Attempt(
                model=model,
                alerts=line.state.alerts,
                arrival_of=partial(Arrival.of, profile=model.profile, table_of=table_of),
                device=self.device,
                scratch=Path(scratch),
                progress=None,
            )
            decision = attempt.run(known, into).decision
        self.attempts.append(ReplayedRetraining(str(day), decision.promotes, decision.reasons))
        return load_calibrated(into) if decision.promotes else model

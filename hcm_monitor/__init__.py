"""Predict wafer geometry from process logs, and say how far each prediction can be trusted.

The verbs take paths or polars frames, return typed results, and never print or exit.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hcm_monitor.errors import HcmError, NoWafersError, UsageError

if TYPE_CHECKING:
    from hcm_monitor.api.decisions import DecisionResult, hold, release, scrap
    from hcm_monitor.api.lookup import LotResult, ack, log, lot, maintenance
    from hcm_monitor.api.lots import incidents, lots
    from hcm_monitor.api.onboarding import InitResult, ValidateResult, init, validate
    from hcm_monitor.api.retraining import (
        CompareResult,
        RetrainResult,
        RollbackResult,
        compare,
        retrain,
        rollback,
    )
    from hcm_monitor.api.scoring import ScoreResult, load, report, score
    from hcm_monitor.api.training import CalibrateResult, TrainResult, calibrate, train
    from hcm_monitor.api.trends import trends
    from hcm_monitor.api.trials import BacktestResult, DemoResult, backtest, demo
    from hcm_monitor.nightly.predictor import Predictor
    from hcm_monitor.reports.site import TrendsResult
    from hcm_monitor.serving import serve

__version__ = "0.8.1"
__all__ = [
    "BacktestResult",
    "CalibrateResult",
    "CompareResult",
    "DecisionResult",
    "DemoResult",
    "HcmError",
    "InitResult",
    "LotResult",
    "NoWafersError",
    "Predictor",
    "RetrainResult",
    "RollbackResult",
    "ScoreResult",
    "TrainResult",
    "TrendsResult",
    "UsageError",
    "ValidateResult",
    "ack",
    "backtest",
    "calibrate",
    "compare",
    "demo",
    "hold",
    "incidents",
    "init",
    "load",
    "log",
    "lot",
    "lots",
    "maintenance",
    "release",
    "report",
    "retrain",
    "rollback",
    "score",
    "scrap",
    "serve",
    "train",
    "trends",
    "validate",
]


_MODULES = {
    "api.decisions": ("DecisionResult", "hold", "release", "scrap"),
    "api.lookup": ("LotResult", "ack", "log", "lot", "maintenance"),
    "api.lots": ("incidents", "lots"),
    "api.onboarding": ("InitResult", "ValidateResult", "init", "validate"),
    "api.retraining": ("CompareResult", "RetrainResult", "RollbackResult", "compare", "retrain", "rollback"),
    "api.scoring": ("Predictor", "ScoreResult", "load", "report", "score"),
    "api.training": ("CalibrateResult", "TrainResult", "calibrate", "train"),
    "api.trends": ("TrendsResult", "trends"),
    "api.trials": ("BacktestResult", "DemoResult", "backtest", "demo"),
    "serving": ("serve",),
}


def __getattr__(name: str) -> Any:
    """Import a verb on first use, so that no command waits for what only another needs."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"hcm_monitor.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

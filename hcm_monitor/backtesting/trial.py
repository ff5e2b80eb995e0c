from hcm_monitor.backtesting.replay import BacktestSettings as BacktestSettings
from hcm_monitor.backtesting.replay import run_backtest as run_backtest

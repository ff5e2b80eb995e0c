"""`backtest`: a replay with a budget for measuring, and what it would have caught."""

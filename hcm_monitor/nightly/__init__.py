"""One night: wafers to predictions, verdicts, what to measure, health and the run folder."""

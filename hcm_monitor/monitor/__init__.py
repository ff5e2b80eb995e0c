"""From scores to verdicts: calibration, flags, the history, model health and what to measure."""

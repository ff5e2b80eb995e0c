"""The wafer table that calibration, the run folder and the history share: its columns and their meaning."""

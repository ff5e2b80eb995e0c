"""Fit a tracker to each measurement's errors on unseen lots."""

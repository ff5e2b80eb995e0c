"""A candidate from the latest lots, and whether it may replace the model."""

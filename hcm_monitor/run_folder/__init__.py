"""A run's folder: its tables, and the summary of them."""

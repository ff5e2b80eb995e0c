"""Two models on the same lots."""

"""Each lot's standing action, and what ends it. Start at `book.py`. No polars, so `lots` starts fast."""

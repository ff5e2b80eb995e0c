"""Reading in bounded memory: rows are dealt into buckets by lot, then each bucket is reduced."""

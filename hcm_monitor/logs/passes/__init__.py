"""Reading in bounded memory: rows are dealt into buckets, then each bucket is reduced to wafers."""

"""The standing decision on each lot: what keeps it, and what ends it. Plain records, with no tables."""

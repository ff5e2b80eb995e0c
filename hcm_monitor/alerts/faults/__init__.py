"""The faults that change a wafer's prediction or flags, and so are looked for before scoring."""

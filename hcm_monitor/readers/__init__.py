"""Files of each format to raw tables, and their cells to labels, numbers and times.

Start at `formats.open_table`. What the columns mean for a wafer is left to the package `wafers`.
"""

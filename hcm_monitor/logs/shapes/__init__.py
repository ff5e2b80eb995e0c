"""Wide, long and trace tables to one row per wafer."""

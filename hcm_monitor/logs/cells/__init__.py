"""Raw cells to numbers, times and labels."""

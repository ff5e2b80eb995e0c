"""Files of each format to raw tables."""

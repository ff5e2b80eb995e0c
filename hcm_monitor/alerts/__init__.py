"""What can be wrong with a line: one record, its life, and the checks that raise it."""

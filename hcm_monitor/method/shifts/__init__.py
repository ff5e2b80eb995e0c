"""Lasting steps in a line's results or inputs: where each is, since when, and how large."""

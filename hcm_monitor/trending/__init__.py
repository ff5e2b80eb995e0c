"""The line over weeks, as a static site made from a history."""

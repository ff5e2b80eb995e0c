"""Logs to a first profile, with the reason for each choice."""

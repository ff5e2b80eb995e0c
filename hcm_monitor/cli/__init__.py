"""The command line: options, one API call, printing, and the exit code."""

from hcm_monitor.cli.commands import app, main

__all__ = ["app", "main"]

"""Files to one checked table of wafers."""

from hcm_monitor.readers.listing import Source, Sources, list_files
from hcm_monitor.wafers.account import Account
from hcm_monitor.wafers.reading import Logs, Progress, open_logs, read_logs
from hcm_monitor.wafers.reduce import NO_INPUTS
from hcm_monitor.wafers.table import KEY, Part, Wafers, empty_part

__all__ = [
    "KEY",
    "NO_INPUTS",
    "Account",
    "Logs",
    "Part",
    "Progress",
    "Source",
    "Sources",
    "Wafers",
    "empty_part",
    "list_files",
    "open_logs",
    "read_logs",
]

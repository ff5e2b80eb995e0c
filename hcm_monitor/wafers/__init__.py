"""Files to one checked table of wafers. `reading.py` has the pipeline, and says which module does what."""

from hcm_monitor.readers.listing import Sources, list_files
from hcm_monitor.wafers.account import Account
from hcm_monitor.wafers.reading import Logs, Progress, open_logs, read_logs
from hcm_monitor.wafers.table import KEY, NO_INPUTS, Part, Wafers, empty_part

__all__ = [
    "KEY",
    "NO_INPUTS",
    "Account",
    "Logs",
    "Part",
    "Progress",
    "Sources",
    "Wafers",
    "empty_part",
    "list_files",
    "open_logs",
    "read_logs",
]

"""Files to one checked table of wafers."""

from hcm_monitor.logs.account import Account
from hcm_monitor.logs.listing import Source, Sources, list_files
from hcm_monitor.logs.reading import Logs, Progress, open_logs, read_logs
from hcm_monitor.logs.reduce import Part
from hcm_monitor.logs.table import Wafers

__all__ = [
    "Account",
    "Logs",
    "Part",
    "Progress",
    "Source",
    "Sources",
    "Wafers",
    "list_files",
    "open_logs",
    "read_logs",
]

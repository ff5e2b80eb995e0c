"""Files to one checked table of wafers."""

from hcm_monitor.logs.account import Account
from hcm_monitor.logs.files.listing import Source, Sources, list_files
from hcm_monitor.logs.passes.bundles import Part, empty_part
from hcm_monitor.logs.passes.reduce import NO_INPUTS
from hcm_monitor.logs.reading import Logs, Progress, open_logs, read_logs
from hcm_monitor.logs.wafers import KEY, Wafers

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

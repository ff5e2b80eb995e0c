from hcm_monitor.wafers.findings import WAITING as WAITING
from hcm_monitor.wafers.findings import OrderingWarning as OrderingWarning
from hcm_monitor.wafers.findings import result_sums as result_sums
from hcm_monitor.wafers.table import IDS as IDS

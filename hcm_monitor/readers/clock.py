from hcm_monitor.readers.times import CLOCK_LAG as CLOCK_LAG
from hcm_monitor.readers.times import EARLIEST_LIKELY as EARLIEST_LIKELY
from hcm_monitor.readers.times import JUMP as JUMP
from hcm_monitor.readers.times import NEWEST_ROWS as NEWEST_ROWS
from hcm_monitor.readers.times import PLAUSIBLE as PLAUSIBLE
from hcm_monitor.readers.times import LineClock as LineClock

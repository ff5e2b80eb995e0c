from hcm_monitor.notifying.sending import News as News
from hcm_monitor.notifying.sending import of_failure as of_failure
from hcm_monitor.notifying.sending import of_night as of_night

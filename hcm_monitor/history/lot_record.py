from hcm_monitor.history.lot_lookup import Basis as Basis
from hcm_monitor.history.lot_lookup import LotStory as LotStory
from hcm_monitor.history.lot_lookup import Scale as Scale
from hcm_monitor.history.lot_lookup import Value as Value
from hcm_monitor.history.lot_lookup import WaferStory as WaferStory
from hcm_monitor.history.lot_lookup import mean_of as mean_of

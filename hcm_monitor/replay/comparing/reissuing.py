"""What one model would have issued for some lots, night by night, with the results that were in by then."""

import polars as pl

from hcm_monitor.calibration.record import CalibratedModel
from hcm_monitor.history.runs import RECENT_RUNS
from hcm_monitor.logs import Wafers
from hcm_monitor.model.outputs import evidence_table
from hcm_monitor.nightly.follower import Follower, trackers_in_use
from hcm_monitor.nightly.incidents.effects import Effects
from hcm_monitor.nightly.informing import all_evidence
from hcm_monitor.nightly.issuing import Issuer
from hcm_monitor.nightly.verdicts import as_if_unmeasured
from hcm_monitor.replay.comparing.lots_on_hand import Arrival
from hcm_monitor.table.columns import measured_series


def reissue(
    model: CalibratedModel, wafers: Wafers, arrival: Arrival, is_judged: pl.Series, effects: Effects
) -> pl.DataFrame:
    """The judged wafers, in their order, with their results but the reasons that came before those.

    The other wafers are only evidence. No incident is looked for, and no state earns trust.
    """
    profile = model.profile
    trackers = trackers_in_use(model.saved, model.calibration, has_history=True)
    issued = []
    for night in arrival.night.filter(is_judged).unique().sort():
        known = wafers.where(arrival.result_night.is_between(night - RECENT_RUNS, night))
        network = model.saved.model.knowing([model.saved.model.known_from(known)])
        evidence = effects.with_effect_of_inputs(
            evidence_table(network, effects.with_usual_inputs(known), profile)
        )
        evidence = effects.with_accepted_shifts(
            all_evidence(model.saved, model.calibration, None, [evidence])
        )
        tonight = wafers.where(is_judged & (arrival.night == night))
        table = Issuer(Follower(network, model.calibration, trackers, evidence, effects)).issue(tonight).table
        table = as_if_unmeasured(table, model.calibration)
        issued.append(table.with_columns(measured_series(tonight, profile)))
    return pl.concat(issued).sort("row")

"""More out-of-spec wafers leave unmeasured than the escape target allows."""

from collections.abc import Iterator

from hcm_monitor.alerts.observations import Observations
from hcm_monitor.alerts.records import Alert
from hcm_monitor.wording import ppm

KINDS = ("escapes_found", "escapes_expected")


def check(seen: Observations) -> Iterator[Alert]:
    sampling = seen.sampling
    if sampling is None:
        return
    target = f"the target of {ppm(sampling.target_ppm)}"
    if sampling.is_contradicted:
        text = (
            f"Wafers with a low risk are found out of spec too often for {target}. "
            f"The regular sample puts the escapes at {sampling.estimate_in_words}. "
            "More wafers are now listed to measure. Look for a cause that no input shows."
        )
        yield Alert("escapes_found", text, "blind_spot")
    elif sampling.is_missed:
        text = (
            f"Escapes are expected to be {ppm(sampling.expected_ppm)}, against {target}, because wafers that "
            "needed a result could not get one. Measure the whole list, raise --capacity, or ease the target."
        )
        yield Alert("escapes_expected", text, "blind_spot")

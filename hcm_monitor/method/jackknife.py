"""How far a figure of some lots could be from that of all lots to come."""

from collections.abc import Callable

import numpy as np

from hcm_monitor.method import Bools, Ints

FEWEST_LOTS = 5
_MOST_BLOCKS = 12  # so that lots which follow each other, and go together, are left out together
# Student's t at 95%, by degrees of freedom.
_T = {4: 2.132, 5: 2.015, 6: 1.943, 7: 1.895, 8: 1.860, 9: 1.833, 10: 1.812, 11: 1.796}


def margin_of(figure: Callable[[Bools], float], lot: Ints) -> float:
    """Half the width of its 90% range; NaN with too few lots. `lot` rises with time."""
    names, place = np.unique(lot, return_inverse=True)
    if len(names) < FEWEST_LOTS:
        return float("nan")
    blocks = min(len(names), _MOST_BLOCKS)
    block = place * blocks // len(names)
    without = np.array([figure(block != each) for each in range(blocks)])
    return float(_T[blocks - 1] * np.sqrt((blocks - 1) * without.var()))

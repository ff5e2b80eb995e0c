"""Where wafers stand on the line, which decides how much their errors have in common."""

from dataclasses import dataclass, fields
from typing import Self

from hcm_monitor.method import Bools, Floats, Ints


@dataclass(frozen=True, kw_only=True)
class Places:
    """The first axes are those of the wafers. A code stands for a name, and means nothing else."""

    time: Floats  # in days
    lot: Ints
    wafer: Ints  # the same code only for the same wafer of the same lot
    contexts: Ints  # (..., context columns)
    just_serviced: Bools  # (..., context columns)
    gauge: Ints  # 0 if it is not known
    region: Floats  # (..., directions) in the inputs, where two wafers are about 1 apart
    level: Floats  # the network's prediction less the usual value, in typical sigmas
    noise: Floats  # the network's sigma, over a typical wafer's

    def __len__(self) -> int:
        return len(self.time)

    def take(self, rows: Ints) -> Self:
        """`rows` may have any shape."""
        return type(self)(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})

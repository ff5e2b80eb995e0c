"""Find the few inputs that tell of a quantity: in either direction, past a threshold, or in pairs."""

from statistics import NormalDist

import numpy as np

from hcm_monitor.stats import Floats, Ints

_TAILS = (0.05, 0.25)  # the shares of wafers beyond the thresholds that are tried at each end
_SHAPES = 2 + 2 * len(_TAILS)  # with the straight line and the V
_MOST_FOR_PAIRS = 300  # inputs; the pairs of more are too many to tell from chance
_PAIRS = 12  # the likeliest, which are tested in full
_FINALISTS = 24  # shapes that are tested lot by lot in each round


def chance_z(inputs: int, chance: float) -> float:
    """Give the z that any shape of so many useless inputs passes with this chance."""
    tests = _SHAPES * inputs + (inputs * (inputs - 1) // 2 if inputs <= _MOST_FOR_PAIRS else 0)
    return NormalDist().inv_cdf(1 - chance / (2 * tests))


def telling_inputs(x: Floats, y: Floats, least_z: float, most: int, lot: Ints | None = None) -> list[int]:
    """Pick inputs greedily, each tested on what the earlier ones leave. With `lot`, a lot counts once."""
    y = (y - y.mean()).astype(np.float32)
    shapes, owners = _shapes(x, y)
    squares = np.square(shapes)
    chosen: list[int] = []
    left = y
    while len(chosen) < most:
        z = np.abs(left @ shapes) / np.sqrt(np.square(left) @ squares + 1e-20)
        finalists = np.argsort(-z, kind="stable")[:_FINALISTS]
        z = z[finalists]
        if lot is not None:
            z = np.minimum(z, [abs(lot_z(left * shapes[:, i], lot)) for i in finalists])
        if z.max() < least_z:
            break
        chosen.append(int(finalists[z.argmax()]))
        left = y - shapes[:, chosen] @ np.linalg.lstsq(shapes[:, chosen], y)[0]
    return list(dict.fromkeys(i for shape in chosen for i in owners[shape]))


def lot_z(values: Floats, lot: Ints) -> float:
    """Count the standard errors by which the sum is above zero, where only lots are independent."""
    sums = np.bincount(lot, values)
    return float(sums.sum() / np.sqrt(np.square(sums).sum() + 1e-20))


def _shapes(x: Floats, y: Floats) -> tuple[Floats, list[list[int]]]:
    """Make centred functions of one input or two, as columns, and list the inputs of each."""
    x = x - x.mean(0)
    inputs = x.shape[1]
    columns = [x, np.abs(x - np.median(x, axis=0))]
    columns += [(low - x).clip(0) for low in np.quantile(x, _TAILS, axis=0)]
    columns += [(x - high).clip(0) for high in np.quantile(x, 1 - np.array(_TAILS), axis=0)]
    owners = [[i] for i in range(inputs)] * _SHAPES
    if inputs <= _MOST_FOR_PAIRS:
        weighted = x * y[:, None]
        z = np.abs(weighted.T @ x) / np.sqrt(np.square(weighted).T @ np.square(x) + 1e-20)
        likeliest = np.argsort(-np.triu(z, 1), axis=None, kind="stable")[:_PAIRS]
        first, second = np.unravel_index(likeliest, z.shape)
        columns.append(x[:, first] * x[:, second])
        owners += np.column_stack([first, second]).tolist()
    shapes = np.concatenate(columns, axis=1, dtype=np.float32)
    return shapes - shapes.mean(0), owners

"""Which columns must not be inputs, and which values mean "no reading"."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hcm_monitor.drafting import vocabulary as v
from hcm_monitor.logs import Wafers

Floats = NDArray[np.float64]
SENTINELS = (
    -999999,
    -99999,
    -32768,
    -9999,
    -999.99,
    -999.9,
    -999,
    -99,
    999,
    999.9,
    9999,
    32767,
    65535,
    99999,
    999999,
)
LEAK = 0.9995  # a correlation that rounding alone explains
MIN_PAIRS = 10
FINISHED = "looks like another measurement of the finished wafer"


def find_sentinels(numbers: Mapping[str, pl.Series]) -> dict[str, list[float]]:
    """Customary placeholders that stand far from a column's readings; under "*" if no column reads them."""
    by_column: dict[str, list[float]] = defaultdict(list)
    genuine: set[float] = set()
    for name, column in numbers.items():
        values = column.drop_nulls().to_numpy()
        near = {
            s: np.abs(values - s) < 1e-3
            for s in SENTINELS
            if len(values) and values.min() - 1 < s < values.max() + 1
        }
        rest = values[~np.any(list(near.values()), axis=0)] if near else values
        for sentinel in (s for s in SENTINELS if len(rest)):
            gap = max(rest.min() - sentinel, sentinel - rest.max())
            if gap <= np.subtract(*np.percentile(rest, [75, 25])) * 3 if sentinel in near else gap <= 0:
                genuine.add(sentinel)
            elif sentinel in near and near[sentinel].any():
                by_column[name].append(sentinel)
    everywhere = sorted({s for found in by_column.values() for s in found if s < -99} - genuine)
    own = {name: [s for s in found if s not in everywhere] for name, found in by_column.items()}
    return {name: found for name, found in ({"*": everywhere} | own).items() if found}


def useless(name: str, column: pl.Series) -> str | None:
    values = column.alias("").drop_nulls()  # polars takes a name like ^P$ for a regex
    if values.is_empty():
        return "empty"
    if values.n_unique() == 1 and len(values) > 1:
        return "constant"
    counts = len(values) == len(column) > 2 * MIN_PAIRS and (values.sort().diff().drop_nulls() == 1).all()
    return "an id or a row counter" if counts or v.fits(v.ID_LIKE, name) else None


def find_leaks(wafers: Wafers, inputs: Sequence[str], targets: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Inputs that are a target, or a figure computed from its sites, in other units perhaps."""
    leaks: dict[str, str] = {}
    for measurement, columns in targets.items():
        sites = wafers.numbers(columns)
        measured = np.flatnonzero(np.isfinite(sites).all(axis=1))[:5000]
        if len(measured) < MIN_PAIRS:
            continue
        labels, figures = zip(*_figures(measurement, columns, sites[measured]), strict=True)
        stacked = np.column_stack(figures)
        for name, values in zip(inputs, wafers.take(measured).numbers(inputs).T, strict=True):
            likeness = _correlations(values, stacked)
            if likeness.max() >= (1 - 1e-7 if v.fits(v.UPSTREAM, name) else LEAK):
                leaks.setdefault(name, f"leaks the target: it follows {labels[int(likeness.argmax())]}")
    return leaks


def _figures(measurement: str, columns: Sequence[str], sites: Floats) -> Iterator[tuple[str, Floats]]:
    yield from zip(columns, sites.T, strict=True)
    if len(columns) > 1:
        mean, spread, span = sites.mean(axis=1), sites.std(axis=1), np.ptp(sites, axis=1)
        level = np.where(mean == 0, 1, np.abs(mean))
        figures = {"mean": mean, "median": np.median(sites, axis=1), "range": span, "deviation": spread}
        figures |= {"minimum": sites.min(axis=1), "maximum": sites.max(axis=1)}
        figures |= {"relative range": span / level, "relative deviation": spread / level}
        yield from ((f"the {label} of {measurement}'s sites", figure) for label, figure in figures.items())


def _correlations(values: Floats, figures: Floats) -> Floats:
    """(figures,). Ranks must agree too, since one shared outlier is enough for a high correlation."""
    present = np.isfinite(values)
    if present.sum() < MIN_PAIRS:
        return np.zeros(1)
    both = np.column_stack([values[present], figures[present]])
    linear = _with_first(both)
    if linear.max() < LEAK:
        return linear
    return np.where(_with_first(pl.DataFrame(both).select(pl.all().rank()).to_numpy()) > 0.99, linear, 0)


def _with_first(columns: Floats) -> Floats:
    centred = columns - columns.mean(axis=0)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
    return np.asarray(np.abs(unit[:, 0] @ unit[:, 1:]))


def find_finished(wafers: Wafers, inputs: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Inputs that will not be known before the wafer is measured, going by their names and their gaps."""
    measured = np.any(
        [wafers.values.get_column(name).alias("").is_not_null().to_numpy() for name in targets], axis=0
    )
    stems, places = zip(*map(_site_of, targets), strict=True)

    def with_the_target(name: str) -> bool:
        present = wafers.values.get_column(name).alias("").is_not_null().to_numpy()
        return bool(
            (~measured).sum() >= 5 and present[~measured].mean() < 0.05 and present[measured].mean() > 0.5
        )

    def same_sites(name: str) -> bool:
        stem, place = _site_of(name)
        return bool(place) and (stem in stems or (place in places and not place.isdigit()))

    def by_name(name: str) -> bool:
        return not v.fits(v.UPSTREAM, name) and (same_sites(name) or v.fits(v.FINISHED + v.VERDICT, name))

    return [name for name in inputs if by_name(name) or with_the_target(name)]


def _site_of(name: str) -> tuple[str, str]:
    """`thk_07` gives `thk` and `07`; a name with no site gives itself and nothing."""
    site = r"x-?[\d.]+_y-?[\d.]+|\d+|cent(?:er|re)|edge|left|right|top|bottom"
    found = re.fullmatch(rf"(.{{2,}}?)[_ ]({site})", name.lower())
    return (found[1], found[2]) if found else (name.lower(), "")

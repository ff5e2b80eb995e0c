"""Between the two passes: complete the profile from what the files turned out to have.

Patterns become columns, a long table's points are gathered into sites, and the last step is found.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.profile import ColumnOrigin, Measurement, Profile, fold
from hcm_monitor.profile.forms import plainly_spaced
from hcm_monitor.readers.cells import Spellings, by_plain_spelling
from hcm_monitor.readers.names import (
    Point,
    derived_measurements,
    is_pattern,
    map_columns,
    matches,
    max_offset_for,
    measurement_columns,
    name_at,
    natural_order,
    nearest_sites,
    origin_columns,
    per_wafer_columns,
    per_wafer_name,
    site_centres,
    split_name,
    suggest,
    value_types,
    without_prefix,
)
from hcm_monitor.storage.tables import fetch
from hcm_monitor.wafers.account import Findings, WaferCounts
from hcm_monitor.wafers.batches import Batches
from hcm_monitor.wafers.buckets import Buckets, Fragment, Table, find_tables, load_bucket
from hcm_monitor.wafers.geometry import with_geometry
from hcm_monitor.wafers.layout import RowSchema
from hcm_monitor.wafers.long import NUMBER, TEXT
from hcm_monitor.wafers.recall import as_all_new
from hcm_monitor.wafers.repeats import summary_names
from hcm_monitor.wording import some

_SPACING_WAFERS = 25  # by which the spacing of a table's sites is judged
_CLEARLY_LAST = 0.8  # of the wafers that are in several tables
_LAST_STEP_COLUMNS = 10  # enough for the table to be known when some are dropped


def resolve_profile(profile: Profile, findings: Findings, buckets: Buckets, *, allow_absent: bool) -> Profile:
    """Replace each pattern with the columns that it matches, and place the sites.

    Names keep their order, and a pattern's matches are sorted. A column named exactly is in no pattern.
    """
    if profile.traces and findings.signals:
        findings.add_available(summary_names(profile.traces, findings.signals, findings.steps))
    if findings.sites:
        if profile.long.max_offset is None:
            long = profile.long.model_copy(update={"max_offset": _max_offset(profile, buckets)})
            profile = profile.model_copy(update={"long": long})
        if profile.long.max_offset is not None:
            _gather_points(findings, profile, profile.long.max_offset)

    patterns = _Patterns(profile, findings, allow_absent)
    for name in (*profile.columns.time_columns, *profile.columns.context, *profile.columns.batch):
        if fold(name) not in findings.available and not allow_absent:
            raise patterns.absent_error(name, "columns")
    for name, settings in profile.maps.items():
        is_absent = any(fold(column) not in findings.available for column in map_columns(profile, name))
        if is_absent and not allow_absent:
            cause = f"No table has all of the columns {some(settings.columns)} (maps.{name})."
            hint = suggest(settings.value, sorted(findings.seen_names, key=natural_order))
            raise HcmError(f"{cause} {hint}", "Correct the profile, or pass the scans with --metrology.")
    worst_sites = [column for name in profile.measurements for column in profile.worst_site(name)]
    reserved = {fold(name) for name in (*profile.labels(), *derived_measurements(profile), *worst_sites)}
    targets = patterns.targets(reserved)
    taken = reserved | {fold(column) for columns in targets.values() for column in columns}
    inputs = patterns.expand(profile.inputs, "inputs", taken)
    measurements = {name: patterns.measurement(name, targets[name], taken) for name in profile.measurements}
    resolved = profile.model_copy(update={"inputs": inputs, "measurements": measurements})
    has_no_columns = allow_absent and not findings.available  # so a pattern may still stand for the sites
    return resolved if has_no_columns else with_geometry(resolved)


@dataclass(frozen=True)
class _Patterns:
    """Matches the profile's patterns. `taken` is always the folded names that a pattern may not match."""

    profile: Profile
    findings: Findings
    allow_absent: bool

    def expand(self, names: Sequence[str], profile_key: str, taken: Collection[str]) -> tuple[str, ...]:
        available = self.findings.available
        chosen: dict[str, str] = {}
        for name in names:
            columns = [name] if fold(name) in available else []
            if not columns and is_pattern(name):
                free = (column for folded, column in available.items() if folded not in taken)
                columns = sorted((column for column in free if matches(name, column)), key=natural_order)
            if not columns and not self.allow_absent:
                raise self.absent_error(name, profile_key)
            for column in columns or [name]:
                chosen.setdefault(fold(column), column)
        return tuple(chosen.values())

    def targets(self, reserved: set[str]) -> dict[str, tuple[str, ...]]:
        """Find each measurement's columns."""
        profile = self.profile
        named = [*measurement_columns(profile), *profile.inputs, *origin_columns(profile)]
        taken = reserved | {fold(name) for name in named}
        owners: dict[str, str] = {}
        targets = {}
        for name, measurement in profile.measurements.items():
            targets[name] = self.expand(measurement.columns, f"measurements.{name}.columns", taken)
            for column in targets[name]:
                owner = owners.setdefault(fold(column), name)
                if owner != name:
                    cause = f"Column {column!r} matches the measurements {owner} and {name}."
                    raise HcmError(cause, "Narrow their patterns.")
            if measurement.kind == "class" and len(targets[name]) > 1:
                raise HcmError(f"The class {name} matches {some(targets[name])}.", "Name one column.")
        return targets

    def measurement(self, name: str, targets: tuple[str, ...], taken: Collection[str]) -> Measurement:
        """Fill in its columns and origin, and its sites' positions: as stated, or else as in the logs."""
        stated = self.profile.measurements[name]
        known = {fold(target) for target in targets}
        unknown = [site for site in stated.sites if fold(site) not in known]
        if unknown and not self.allow_absent:
            cause = f"measurements.{name}.sites places {some(unknown)}, but its columns are {some(targets)}."
            raise HcmError(cause, "Correct or remove those sites. A column that is an input is not a site.")
        positions = self.findings.sites | {fold(site): position for site, position in stated.sites.items()}
        sites = {target: positions[fold(target)] for target in targets if fold(target) in positions}

        origin = stated.origin
        if isinstance(origin, ColumnOrigin):
            columns = self.expand(origin.column, f"measurements.{name}.origin", taken)
            if any(fold(column) in taken for column in columns) or len(columns) not in (1, len(targets)):
                remedy = "Give one column, or one for each site, and none that is a target or an id."
                raise HcmError(f"The origin of {name} is {some(columns)}.", remedy)
            origin = ColumnOrigin(column=columns)
        resolved = stated.model_copy(update={"columns": targets, "sites": sites, "origin": origin})
        return resolved.with_context_spelt_as(self.profile.columns.context)

    def absent_error(self, name: str, profile_key: str) -> HcmError:
        available = sorted(self.findings.available.values(), key=natural_order)
        seen = sorted({*available, *self.findings.seen_names}, key=natural_order)
        if sites := [column for column in available if matches(f"{name}_*", column)]:
            hint = f'For {some(sites, most=2)}, write "{name}_*".'
        elif any(matches(name, other) for other in seen):
            hint = "A column with another role doesn't count, and a metrology table gives measurements only."
        else:
            hint = suggest(name, seen)
        remedy = "Correct the profile."
        if profile_key.endswith(".columns"):  # of a measurement
            remedy = "Correct the profile, or pass the measurements with --metrology."
        return HcmError(f"Nothing in the logs matches {name!r} ({profile_key}). {hint}", remedy)


def _max_offset(profile: Profile, buckets: Buckets) -> float | None:
    """Choose `long.max_offset` by the spacing of the points on some wafers of the first bucket with any."""
    in_order = (buckets[number] for number in sorted(buckets))
    bucket = next((each for each in in_order if any(schema.kind == "long" for schema, _ in each)), [])
    labels: dict[RowSchema, list[list[str]]] = defaultdict(list)  # of each wafer
    for schema, rows in bucket:
        if schema.kind == "long" and len(labels[schema]) < _SPACING_WAFERS:
            by_wafer = fetch(rows).group_by(profile.columns.identity, maintain_order=True)
            distinct = by_wafer.agg(pl.col("label").drop_nulls().unique())["label"]
            labels[schema] += distinct.head(_SPACING_WAFERS).to_list()
    points: dict[tuple[RowSchema, str], dict[int, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for schema, wafers in labels.items():
        for wafer, of_wafer in enumerate(wafers):
            for parameter, point in filter(None, map(split_name, of_wafer)):
                points[schema, parameter][wafer].append(point)
    return min((max_offset_for(each.values()) for each in points.values()), default=None)


def _gather_points(findings: Findings, profile: Profile, max_offset: float) -> None:
    """Rename each column found after the nearest site: one that the profile names, or one of its points."""
    placed = {name: parts for name in findings.sites if (parts := split_name(name))}
    named = {fold(name) for name in value_types(profile)}
    site_of = nearest_sites(placed, named, max_offset) | {name: name for name in named & placed.keys()}
    others = {name: placed[name] for name in placed.keys() - site_of.keys()}
    centres = site_centres({point: findings.readings_at[point] for _, point in others.values()}, max_offset)
    prefixes = {prefix for prefix, _ in others.values()}
    found = {name_at(prefix, centre) for prefix in prefixes for centre in centres}
    site_of |= nearest_sites(others, found, max_offset) | {name: name for name in found & others.keys()}

    findings.stray_points = placed.keys() - site_of.keys()
    spellings = {name: findings.available.pop(name) for name in placed}
    findings.sites = {name: point for name, point in findings.sites.items() if name not in placed}
    for name, site in site_of.items():
        as_written = split_name(spellings[name])
        as_placed = split_name(site)
        if as_written and as_placed:
            findings.add_available([name_at(as_written[0], as_placed[1])])
            findings.add_site(site, as_placed[1])


def with_last_step(
    profile: Profile,
    schemas: Collection[RowSchema],
    bucket: Sequence[Fragment],
    of_batches: Sequence[Fragment],
) -> Profile:
    """Fill in `route.last_step` if, in one bucket, one table's times are clearly the latest."""
    tables = find_tables(schemas, profile)
    timed = [table for table in tables if table.is_last_step]
    if profile.route.last_step or len(timed) < 2:
        return profile
    identity = profile.columns.identity
    rows, _ = load_bucket(
        bucket, [table for table in tables if not table.schema.metrology], profile, Counter()
    )
    batches = Batches.read(of_batches, tables, profile, None, WaferCounts())
    if batches.tables and rows:
        wafers = pl.concat(rows.values(), how="diagonal").group_by(identity).agg(pl.all().drop_nulls().last())
        rows |= batches.rows_for(as_all_new(wafers).with_row_index("index"))
    rows = {table: each for table, each in rows.items() if table in timed}
    if len(rows) < 2:
        return profile
    starts = pl.concat(
        each.group_by(identity).agg(pl.col("time").min(), table=timed.index(table))
        for table, each in rows.items()
    )
    shared = starts.drop_nulls("time").filter(pl.len().over(identity) > 1)
    is_alone_last = pl.col("time").rank("max", descending=True).over(identity) == 1
    times_last = Counter(shared.filter(is_alone_last)["table"])
    last = max(range(len(timed)), key=times_last.__getitem__)
    if not times_last or times_last[last] < _CLEARLY_LAST * shared.n_unique(identity):
        return profile

    elsewhere = {name for table in timed if table != timed[last] for name in table.schema.columns}
    targets = {per_wafer_name(name) for name in profile.all_targets()}
    columns = timed[last].value_columns - elsewhere - targets - {NUMBER, TEXT}
    names = tuple(sorted(map(without_prefix, columns))[:_LAST_STEP_COLUMNS])
    return profile.model_copy(update={"route": profile.route.model_copy(update={"last_step": names})})


def may_wait(profile: Profile, tables: Sequence[Table], findings: Findings) -> bool:
    """Say whether a last step is to be expected. With every input at hand, the time is merely missing."""
    if profile.columns.time is None:
        return False
    if any(table.is_last_step for table in tables):
        return True
    present = {without_prefix(name) for table in tables for name in per_wafer_columns(table.schema.columns)}
    present.update(findings.available)
    return any(fold(name) not in present for name in profile.inputs)


def context_spellings(profile: Profile, findings: Findings, trained_on: Spellings) -> Spellings:
    """List each context's values: the model's, then one spelling of each in a spec or the training logs."""
    stated: dict[str, list[str]] = defaultdict(list)
    for measurement in profile.measurements.values():
        for setting in measurement.by_context.values():
            stated[fold(setting.by)] += setting.values
    found: dict[str, list[str]] = defaultdict(list)
    for column, values in findings.categories.items():
        found[fold(column)] += values
    spellings = {}
    for column in profile.columns.context:
        plainest_first = sorted(
            found[fold(column)], key=lambda value: (value != plainly_spaced(value), value)
        )
        first = by_plain_spelling([*stated[fold(column)], *plainest_first])
        spellings[column] = [*trained_on.get(column, ()), *first.values()]
    return spellings

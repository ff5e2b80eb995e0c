"""The second pass: one bucket's rows to its wafers, with the metrology joined on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from hcm_monitor.logs.names import slot
from hcm_monitor.logs.passes.buckets import Shape
from hcm_monitor.logs.shapes import repeats
from hcm_monitor.logs.shapes.resolve import origin_columns
from hcm_monitor.logs.wafers import ID_SCHEMA, KEY, Wafers
from hcm_monitor.profile import Profile
from hcm_monitor.storage.scratch import ParkedFrame, fetch, park

PART_WAFERS = 40_000
NO_INPUTS = "no input has a reading"
UNMATCHED = "metrology with no log row"
_BARE = pl.Schema({name: ID_SCHEMA[name] for name in ("row", "lot", "wafer", "time")} | {"rows": pl.Int64})


@dataclass(frozen=True)
class Part:
    """Whole lots, in input order."""

    ids: ParkedFrame
    values: ParkedFrame

    def load(self) -> Wafers:
        return Wafers(fetch(self.ids), fetch(self.values))


@dataclass
class Tally:
    """What became of a bucket's rows."""

    set_aside: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)  # rows_used, wafers, matched, unmatched, ...
    unmatched: list[str] = field(default_factory=list)  # a few examples

    def absorb(self, other: "Tally") -> None:
        self.set_aside.update(other.set_aside)
        self.missing.update(other.missing)
        self.counts.update(other.counts)
        self.unmatched = sorted(self.unmatched + other.unmatched)[:3]


def value_types(profile: Profile) -> dict[str, pl.DataType]:
    """The columns of `Wafers.values`, in order."""
    types: dict[str, pl.DataType] = dict.fromkeys(profile.columns.context, pl.String())
    types |= dict.fromkeys([*profile.inputs, *origin_columns(profile)], pl.Float64())
    for name, measurement in profile.measurements.items():
        types |= dict.fromkeys(
            profile.targets(name), pl.String() if measurement.kind == "class" else pl.Float64()
        )
    return types


def empty_part(profile: Profile) -> Part:
    """No wafers, and every column."""
    return Part(ID_SCHEMA.to_frame(), pl.Schema(value_types(profile)).to_frame())


def find_tables(shapes: Iterable[Shape], profile: Profile) -> dict[Shape, int]:
    """Files that share an input or a measurement continue one table; the others are joined side by side."""
    context = {slot(name) for name in profile.columns.context}
    tables: list[tuple[set[Shape], set[object]]] = []
    for shape in sorted(shapes):
        mark = "=" if shape.kind == "wide" else "~"
        names = [name for name in shape.columns if name.startswith(mark) and name not in context] or [""]
        members, keys = {shape}, set[object]((shape.metrology, shape.kind, name) for name in names)
        for other in [table for table in tables if table[1] & keys]:
            tables.remove(other)
            members, keys = members | other[0], keys | other[1]
        tables.append((members, keys))
    return {shape: number for number, (members, _) in enumerate(tables) for shape in members}


@dataclass(frozen=True)
class Reduce:
    """What every bucket of one reading shares. `profile` has no patterns left."""

    profile: Profile
    tables: Mapping[Shape, int]
    keep_unmatched: bool
    folder: Path | None

    def __call__(self, bucket: Sequence[tuple[Shape, ParkedFrame]]) -> tuple[list[Part], Tally]:
        tally = Tally()
        logs: list[pl.DataFrame] = []
        metrology: list[pl.DataFrame] = []
        faulty: list[pl.DataFrame] = []
        for number in sorted({self.tables[shape] for shape, _ in bucket}):
            shape = next(shape for shape, _ in bucket if self.tables[shape] == number)
            rows = self._gather(number, [held for other, held in bucket if self.tables[other] == number])
            rows = _without_faults(rows, shape, faulty, tally)
            if rows.height:
                (metrology if shape.metrology else logs).append(self._per_wafer(rows, shape, tally))
        wafers = self._joined(_side_by_side(logs), _side_by_side(metrology), tally)
        wafers = pl.concat([wafers, *faulty], how="diagonal") if faulty else wafers
        return [self._part(some, tally) for some in _in_whole_lots(wafers)], tally

    def _gather(self, number: int, fragments: Sequence[ParkedFrame]) -> pl.DataFrame:
        """With every column that any file of the table has, so that all buckets compare rows alike."""
        rows = pl.concat(map(fetch, fragments), how="diagonal", rechunk=True)
        names = {name for shape, table in self.tables.items() if table == number for name in shape.columns}
        types = {slot(name): kind for name, kind in value_types(self.profile).items()}
        absent = sorted(names - set(rows.columns))
        return rows.with_columns(pl.lit(None, types.get(name, pl.Float64)).alias(name) for name in absent)

    def _per_wafer(self, rows: pl.DataFrame, shape: Shape, tally: Tally) -> pl.DataFrame:
        profile = self.profile
        slots = {slot(name): kind for name, kind in value_types(profile).items()}
        if shape.kind == "wide":
            return repeats.from_wide(rows, shape.metrology, tally.set_aside)
        if shape.kind == "trace" and profile.traces:
            return repeats.from_trace(rows, profile.traces, slots, tally.set_aside)
        if shape.metrology:
            targets = {
                slot(name) for measurement in profile.measurements.values() for name in measurement.columns
            }
            slots = {name: kind for name, kind in slots.items() if name in targets}
        return repeats.from_long(rows, profile.long.repeats == "mean", slots, tally.set_aside)

    def _joined(self, logs: pl.DataFrame, metrology: pl.DataFrame, tally: Tally) -> pl.DataFrame:
        logs = logs.with_columns(logged=True, problem=self._unusable(logs))
        if metrology.is_empty():
            return logs
        unmatched = metrology.join(logs.select(KEY), on=KEY, how="anti")
        tally.counts.update(matched=metrology.height - unmatched.height, unmatched=unmatched.height)
        examples = unmatched.select(
            pl.format("{} {}", *KEY) if self.profile.columns.lot else "wafer"
        ).to_series()
        tally.unmatched = examples.sort().head(3).to_list()
        measured = logs.select(KEY).join(metrology, on=KEY, how="left", maintain_order="left")
        columns = logs.to_dict() | {"rows": logs["rows"] + measured["rows"].fill_null(0)}
        for new in (column for column in measured if column.name.startswith("=")):
            columns[new.name] = new.fill_null(columns[new.name]) if new.name in columns else new
        if not self.keep_unmatched:
            tally.set_aside[UNMATCHED] += int(unmatched["rows"].sum())
            return pl.DataFrame(columns)
        time = pl.col("time") if self.profile.columns.time else pl.lit(None, ID_SCHEMA["time"])
        return pl.concat(
            [pl.DataFrame(columns), unmatched.with_columns(logged=False, time=time)], how="diagonal"
        )

    def _unusable(self, logs: pl.DataFrame) -> pl.Expr:
        present = set(logs.columns)
        inputs = [logs.get_column(slot(name)) for name in self.profile.inputs if slot(name) in present]
        if any(column.null_count() == 0 for column in inputs):
            return pl.lit(None, pl.String)
        empty = pl.all_horizontal(pl.lit(True), *(pl.col(column.name).is_null() for column in inputs))
        return pl.when(empty).then(pl.lit(NO_INPUTS))

    def _part(self, wafers: pl.DataFrame, tally: Tally) -> Part:
        if not wafers["row"].is_sorted():
            wafers = wafers.sort("row")
        for problem, rows in wafers.group_by("problem").agg(pl.col("rows").sum()).iter_rows():
            (tally.set_aside if problem else tally.counts)[problem or "rows_used"] += rows
        values = self._values(wafers)
        sound = wafers["problem"].is_null() & wafers["logged"]
        tally.counts.update(wafers=wafers.height, sound=int(sound.sum()))
        tally.missing.update(
            {c.name: c.null_count() for c in (values if sound.all() else values.filter(sound))}
        )
        ids, held = park([wafers.select(ID_SCHEMA.names()), values], self.folder)
        return Part(ids, held)

    def _values(self, wafers: pl.DataFrame) -> pl.DataFrame:
        have = wafers.to_dict()
        columns = {
            name: have[slot(name)]
            if slot(name) in have
            else pl.repeat(None, wafers.height, dtype=kind, eager=True)
            for name, kind in value_types(self.profile).items()
        }
        for name, measurement in self.profile.measurements.items():
            if measurement.range_of:
                sites = pl.DataFrame(
                    [columns[site].alias(slot(site)) for site in self.profile.targets(measurement.range_of)]
                )
                values = sites.to_numpy()  # (wafers, sites), NaN if a site has no reading
                columns[name] = pl.Series(values.max(axis=1) - values.min(axis=1), nan_to_null=True)
        return pl.DataFrame(columns)


def _in_whole_lots(wafers: pl.DataFrame) -> Iterator[pl.DataFrame]:
    if wafers.height <= PART_WAFERS:
        yield from [wafers] if wafers.height else []
        return
    lots = wafers.group_by("lot").agg(pl.len(), pl.col("row").min()).sort("row")
    for (_,), some in lots.group_by(
        (pl.col("len").cum_sum() // PART_WAFERS).alias("part"), maintain_order=True
    ):
        yield wafers.filter(pl.col("lot").is_in(some["lot"].implode()))


def _without_faults(
    rows: pl.DataFrame, shape: Shape, faulty: list[pl.DataFrame], tally: Tally
) -> pl.DataFrame:
    """A log's faulty rows become wafers with a problem; a trace's or long table's, one per lot and fault."""
    if rows["problem"].null_count() == rows.height:
        return rows.drop("problem")
    bad = rows.filter(pl.col("problem").is_not_null())
    tally.set_aside.update(dict(bad["problem"].value_counts().iter_rows()))
    if shape.kind != "wide":
        bad = bad.filter(pl.col("problem").str.ends_with(" id")).sort("rank")
        nameless = pl.col("problem") == "no wafer id"
        bad = bad.filter(pl.struct("lot", "problem", pl.when(~nameless).then("wafer")).is_first_distinct())
    if not shape.metrology:
        constants = [name for name in bad.columns if name.startswith("=")]
        faulty.append(
            bad.select("row", *KEY, "time", "problem", *constants, logged=True, rows=pl.lit(0, pl.Int64))
        )
    return rows.filter(pl.col("problem").is_null()).drop("problem")


def _side_by_side(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    if len(tables) <= 1:
        return tables[0] if tables else pl.DataFrame(schema=_BARE)
    stacked = pl.concat(tables, how="diagonal")
    values = [name for name in stacked.columns if name.startswith("=")]
    firsts = pl.col(values).drop_nulls().first()
    return stacked.group_by(KEY).agg(pl.col("row", "time").min(), pl.col("rows").sum(), firsts)

"""The runs of format 1 as today's. They kept no inputs, verdicts or state, and only the changes to results.

Upgraded copies are published together as upgraded/, and the runs themselves stay as they are. So a kill costs
nothing, and queries on runs/ go on working.
"""

from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path

import polars as pl

from hcm_monitor.errors import HcmError
from hcm_monitor.history.state_files import (
    NightRecord,
    RunRecord,
    StoredState,
    checked_record,
    damaged,
    night_record,
)
from hcm_monitor.model.saved import Period
from hcm_monitor.profile import Profile
from hcm_monitor.run_folder.summary import RunSummary, history_run_of, read_summary
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.run_folder.upgrade import opened
from hcm_monitor.storage.atomic import flush_folder, link_files, publish
from hcm_monitor.storage.documents import drafting, read_unmigrated, to_json, write_json
from hcm_monitor.storage.tables import scan_parquet
from hcm_monitor.wafers import KEY

_UPGRADED = "upgraded"
_TABLES = ("files.parquet", "lots.parquet", "predictions.parquet")


def upgraded_runs(history: Path, runs: Iterable[Path], scratch: Callable[[], Path] | None) -> dict[int, Path]:
    """Where each run of format 1 is to be read from. A reader that may not write gives a `scratch` folder."""
    if read_unmigrated(history / "history.json", "history")[1] > 1:
        return {}
    folder = history / _UPGRADED
    done = {path.name for path in folder.glob("*")}
    old = list(takewhile(lambda run: run.name in done or not checked_record(run).sizes, runs))
    if any(run.name not in done for run in old):
        folder = scratch() / _UPGRADED if scratch else folder
        with drafting(folder.with_name(".upgrading")) as draft:
            results = pl.DataFrame()
            passes = pl.DataFrame()
            for run in old:
                results, passes = _upgrade(run, draft / run.name, results, passes)
            publish(draft, folder)
    return {int(run.name): folder / run.name for run in old}


def _upgrade(
    old: Path, new: Path, results: pl.DataFrame, passes: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Takes and gives the rows of measurements so far, and the time of each wafer's last pass."""
    for name in _TABLES:
        if not (old / name).is_file():
            raise damaged(old, name, "file is missing")
    new.mkdir()
    link_files(["files.parquet", "lots.parquet"], old, new)
    predictions = scan_parquet(old / "predictions.parquet").collect()
    profile = profile_from_columns(predictions.schema)
    _with_raw_scores(predictions, profile).write_parquet(new / "predictions.parquet")
    _lot_means(predictions).write_parquet(new / "stays.parquet")

    passes = pl.concat([passes, predictions[:, [*KEY, "time"]]]).unique(KEY, keep="last")
    if (old / "measurements.parquet").exists():
        changes = scan_parquet(old / "measurements.parquet").collect()
        results = pl.concat([results, changes], how="diagonal_relaxed")
        whole = results.join(changes, KEY, how="semi", maintain_order="left").group_by(
            KEY, maintain_order=True
        )
        rows = whole.agg(pl.all().drop_nulls().last()).join(passes, KEY, how="left", maintain_order="left")
        rows.write_parquet(new / "measurements.parquet")

    run = int(old.name)
    record = checked_record(old)
    summary = _summary(record, run)
    if summary:
        write_json(new / "calibration.json", "calibration", to_json(summary.calibration))
    night = night_record(run, summary, None) if summary else _night(run, predictions)
    write_json(new / "night.json", "history night", to_json(night))
    write_json(
        new / "state.json", "history state", to_json(StoredState(calibration_run=run if summary else None))
    )
    sizes = {path.name: path.stat().st_size for path in new.iterdir()}
    write_json(
        new / "run.json", "history run", to_json(RunRecord(out=record.out, staged=record.staged, sizes=sizes))
    )
    flush_folder(new)
    return results, passes


def profile_from_columns(schema: pl.Schema) -> Profile:
    """With no unit or spec. The context stands before `novelty`, and a measurement's sites after its u."""
    sites: dict[str, list[str]] = {}
    for name in schema:
        if name.startswith("u_"):
            own = sites.setdefault(name.removeprefix("u_"), [])
        elif name.startswith("pred_"):
            own.append(name.removeprefix("pred_"))
    measurements = {
        name: {"columns": own, "kind": "class" if schema[f"pred_{own[0]}"] == pl.String else "number"}
        for name, own in sites.items()
    }
    columns = {"wafer": ["(wafer)"], "context": list(_contexts(schema).values())}
    return Profile.model_validate({"columns": columns, "inputs": ["(inputs)"], "measurements": measurements})


def _contexts(schema: pl.Schema) -> dict[str, str]:
    """From each context column's name in the table to its own."""
    names = schema.names()
    return {
        name: name.removeprefix("context_")
        for name in names[names.index("time") + 1 : names.index("novelty")]
    }


def _with_raw_scores(predictions: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """The network's own, worked back from those that were issued."""
    scores = {}
    for name, measurement in profile.measurements.items():
        scores[f"raw_u_{name}"] = pl.col(f"u_{name}")
        for site in measurement.columns:
            issued = pl.col(f"pred_{site}")
            scores[f"raw_pred_{site}"] = (
                issued if measurement.kind == "class" else issued - pl.col(f"shift_{name}")
            )
    return predictions.with_columns(**scores)


def _lot_means(predictions: pl.DataFrame) -> pl.DataFrame:
    """Without the means."""
    contexts = [pl.col(ours).alias(f"context_{name}") for ours, name in _contexts(predictions.schema).items()]
    time = pl.coalesce("time", pl.col("issued_at").dt.replace_time_zone(None))
    lots = predictions.drop_nulls("lot").group_by("lot", *contexts, maintain_order=True)
    return lots.agg(pl.col("run").first(), time=time.min(), last=time.max(), wafers=pl.len().cast(pl.Int64))


def _summary(record: RunRecord, run: int) -> RunSummary | None:
    """None if the run folder is gone, or is now another run's."""
    folder = RunFolder(Path(record.out)) if record.out else None
    if folder is None or history_run_of(folder) != run:
        return None
    try:
        with opened(folder) as current:
            return read_summary(current)
    except (OSError, HcmError):
        return None


def _night(run: int, predictions: pl.DataFrame) -> NightRecord:
    period = Period.of(predictions.lazy())
    scored_at = predictions["issued_at"].dt.to_string("%Y-%m-%dT%H:%M:%S+00:00").first()
    return NightRecord(
        run=run,
        day=str(period.last or scored_at or "")[:10],
        scored_at=str(scored_at or ""),
        first_wafer=period.first,
        model=str(predictions["model"].first() or ""),
        wafers=predictions.height,
    )

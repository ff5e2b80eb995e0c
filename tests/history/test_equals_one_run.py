"""However rows are dealt into files and nights, a history ends up where one run over all the files does."""

import os
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from nights import Fab
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.wafers import first_pass as pieces

SEEDS = int(os.environ.get("HCM_SEEDS", "6"))
NIGHTS = 5
START = datetime(2026, 3, 1)
RESULTS = ["thk_1", "thk_2", "bow"]
PROFILE = {
    "columns": {
        "lot": "lot",
        "wafer": "wafer",
        "join": "wafer",
        "time": "polished_at",
        "measured_at": "measured_at",
        "gauge": "gauge",
        "context": ["tool"],
    },
    "inputs": ["saw_speed", "lap_load", "pressure"],
    "measurements": {
        "thickness": {"columns": ["thk_1", "thk_2"], "spec": {"lower": -2, "upper": 2}},
        "bow": {"columns": ["bow"], "spec": {"upper": 1}},
    },
    "training": {"steps": 10, "width": 8},
}


def tables(rng, lots, first=0, splits=True):
    """Saw, lap, polish and two gauges, with rework, re-measurement and splits."""
    rows = {name: [] for name in ("logs/saw", "logs/lap", "logs/polish", "metrology/a", "metrology/b")}
    for number in range(4 * first, 4 * (first + lots)):
        ids = {"lot": f"L{number // 4}", "wafer": f"W{number}"}
        rows["logs/saw"].append(ids | {"saw_speed": rng.normal(), "saw_wear": rng.normal()})
        rows["logs/lap"].append(ids | {"lap_load": rng.normal()})
        time = START + timedelta(hours=number)
        for _ in range(rng.choice([0, 1, 2, 3], p=[0.05, 0.7, 0.2, 0.05])):
            own_result = rng.normal() if rng.random() < 0.3 else None
            process = {"polished_at": time, "tool": "AB"[number % 2], "pressure": rng.normal()}
            rows["logs/polish"].append(ids | process | {"bow": own_result})
            for _ in range(rng.choice([0, 1, 2, 3], p=[0.2, 0.4, 0.3, 0.1])):
                time += timedelta(hours=int(rng.integers(1, 3)))  # at equal times, their nights would decide
                lot = f"{ids['lot']}.1" if splits and rng.random() < 0.3 else ids["lot"]
                results = {name: rng.normal(0, 1.5) if rng.random() < 0.8 else None for name in RESULTS}
                gauge = "ab"[rng.integers(2)]
                rows[f"metrology/{gauge}"].append(
                    ids | {"lot": lot, "measured_at": time, "gauge": gauge} | results
                )
            time += timedelta(days=1)
    numbers = dict.fromkeys(RESULTS, pl.Float64)
    return {
        name: pl.DataFrame(each, infer_schema_length=None).cast(
            {k: v for k, v in numbers.items() if k in each[0]}
        )
        for name, each in rows.items()
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The second reads a column that the first does not."""
    past = tables(np.random.default_rng(0), 30, first=1000, splits=False)
    sources = {
        role: [rows for name, rows in past.items() if name.startswith(role)] for role in ("logs", "metrology")
    }
    root = tmp_path_factory.mktemp("models")
    for name, inputs in {"first": PROFILE["inputs"], "second": ["saw_wear", *PROFILE["inputs"][1:]]}.items():
        profile = PROFILE | {"inputs": inputs}
        hcm_monitor.train(sources["logs"], metrology=sources["metrology"], profile=profile, model=root / name)
    return [root / "first", root / "second"]


def last_of_each(fab, name):
    """For each pass of each wafer."""
    rows = pl.concat(
        map(pl.read_parquet, sorted(fab.root.glob(f"history/runs/*/{name}.parquet"))), how="diagonal"
    )
    return rows.unique(["wafer", "time"], keep="last")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_history_equals_one_run_over_all_the_files(models, tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    if seed % 3 == 2:
        monkeypatch.setattr(pieces, "BUCKET_CELLS", 600)
    dealt = {
        name: rows.with_columns(
            night=rng.integers(NIGHTS, size=len(rows)), file=rng.integers(3, size=len(rows))
        )
        for name, rows in tables(rng, 8).items()
    }
    fab = Fab(tmp_path, models[0])
    change_of_model = rng.integers(1, NIGHTS + 1)
    for night in range(NIGHTS):
        fab.model = models[0] if night < change_of_model else models[1]
        for name, rows in dealt.items():
            for file in rows.filter(night=night)["file"].unique():  # a file grows, or is new
                so_far = rows.filter(pl.col("night") <= night, file=file).sort("night", maintain_order=True)
                fab.put(f"{name}_{file}", so_far.drop("night", "file"))
        result = fab.score()
    monkeypatch.undo()

    one_run = fab.score(history=None)
    wafers = one_run.wafers()
    key = ["wafer", "time"]
    assert result.record.counts.waiting == one_run.record.counts.waiting

    measured = [column for column in wafers.columns if column.startswith("measured_")]
    recorded = wafers.select(key).join(last_of_each(fab, "measurements"), key, how="left")
    assert_frame_equal(
        recorded.select(*key, *measured), wafers.select(*key, *measured), check_row_order=False
    )

    # The network's own u depends on every input, and on nothing else.
    issued = wafers.select(key).join(last_of_each(fab, "predictions"), key, how="left")
    by_model = []
    for model in models:
        fab.model = model
        fab.score(history=tmp_path / model.name)
        at_once = pl.read_parquet(tmp_path / model.name / "runs/000001/predictions.parquet")
        by_model.append(at_once.select(*key, "model", expected="raw_u_bow"))
    compared = issued.join(pl.concat(by_model), [*key, "model"])
    assert compared["raw_u_bow"].to_list() == pytest.approx(compared["expected"].to_list(), rel=1e-4)
    assert compared.height == wafers.height

    for name, sites in {"thickness": RESULTS[:2], "bow": ["bow"]}.items():
        is_out = pl.col("reasons").list.contains(f"out_of_spec:{name}")
        whole = wafers.drop_nulls([f"measured_{site}" for site in sites])
        verdicts = last_of_each(fab, "verdicts").select("wafer", since="time", found=is_out).sort("since")
        standing = whole.sort("time").join_asof(
            verdicts, left_on="time", right_on="since", by="wafer", check_sortedness=False
        )
        assert standing["found"].to_list() == standing.select(is_out).to_series().to_list()
        assert 0 < standing["found"].sum() < whole.height

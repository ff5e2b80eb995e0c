"""Neither order, nor batching, nor a cluster changes what is read."""

import math
import os
import time
from datetime import timedelta
from functools import partial

import numpy as np
import polars as pl
import pytest
from logs_fixtures import TRACED, line, profile, read, traces
from polars.testing import assert_frame_equal
from simulated_fab import batch_line

import hcm_monitor
from hcm_monitor import cluster
from hcm_monitor.errors import HcmError
from hcm_monitor.profile.loading import load_profile
from hcm_monitor.readers import raw
from hcm_monitor.wafers import buckets, first_pass, open_logs, reduce


def messy(rows, rng, column):
    """With duplicates, conflicting repeats, reworks, lost ids and gaps, in any order."""

    def some(share):
        return rows.filter(rng.random(rows.height) < share)

    extra = [some(0.1), some(0.1).with_columns(pl.col(column) + 1), some(0.05).with_columns(wafer=None)]
    extra += [some(0.03).with_columns(lot=None), some(0.05).with_columns(**{column: None})]
    if "at" in rows.columns:
        extra.append(some(0.03).with_columns(pl.col("at") + timedelta(days=1)))
    every = pl.concat([some(0.9), *extra], how="vertical_relaxed")
    return every[rng.permutation(every.height), :]


def scatter(rows, folder, rng, files=3):
    folder.mkdir(parents=True)
    for at, piece in enumerate(rows.iter_slices(math.ceil(rows.height / files))):
        piece = piece.select(rng.permutation(piece.columns).tolist())
        if at == 1:
            piece.write_csv(folder / f"{at}.csv")
        else:
            piece.write_parquet(folder / f"{at}.parquet", row_group_size=20)
    return sorted(folder.iterdir())


def case(layout, seed):
    rng = np.random.default_rng(seed)
    if layout == "traces":
        rows, sites = traces(6, 3, seed=seed)
        return messy(rows, rng, "power"), messy(sites, rng, "thk"), profile(**TRACED)
    rows = line(12, seed=seed).drop("thk_1", "thk_2")
    gauge = messy(line(13, seed=seed).select("lot", "wafer", "thk_1", "thk_2"), rng, "thk_1")
    if layout == "wide":
        return messy(rows, rng, "s_1"), gauge, profile()
    long = {"parameters": {"name": "variable", "value": "value"}, "repeats": "mean" if seed % 2 else "last"}
    return messy(rows.unpivot(index=["lot", "wafer", "at", "tool"]), rng, "value"), gauge, profile(long=long)


def saved_case(layout, seed, folder, shuffle=0):
    rows, gauge, stated = case(layout, seed)
    rng = np.random.default_rng(shuffle)
    return scatter(rows, folder / "logs", rng), scatter(gauge, folder / "gauge", rng), stated


def small_buckets(monkeypatch):
    monkeypatch.setattr(first_pass, "BUCKET_CELLS", 900)
    monkeypatch.setattr(first_pass, "TASK_CELLS", 500)
    monkeypatch.setattr(buckets, "BUFFER_BYTES", 2000)
    monkeypatch.setattr(raw, "BATCH_CELLS", 1)
    monkeypatch.setattr(reduce, "PART_WAFERS", 8)


LAYOUTS = pytest.mark.parametrize("layout", ["wide", "parameters", "traces"])


@LAYOUTS
@pytest.mark.parametrize("seed", range(4))
def test_every_row_is_accounted_for_in_any_order_of_columns_and_files(tmp_path, layout, seed):
    logs, gauge, stated = saved_case(layout, seed, tmp_path / "one")
    table, account = read(logs, stated, metrology=gauge)
    assert account.rows_read == sum(frame.height for frame in case(layout, seed)[:2])
    assert not table.filter(pl.col("problem").is_null()).select("lot", "wafer").is_duplicated().any()
    logs, gauge, _ = saved_case(layout, seed, tmp_path / "other", shuffle=1)
    other, again = read(logs[::-1], stated, metrology=gauge[::-1])
    assert_frame_equal(table, other, check_row_order=False, check_exact=True)
    assert (account.set_aside, account.missing) == (again.set_aside, again.missing)


@LAYOUTS
def test_large_input_reads_as_small_input_does(tmp_path, monkeypatch, layout):
    logs, gauge, stated = saved_case(layout, 1, tmp_path)
    options = {"metrology": gauge, "keep_unmatched": True}
    table, account = read(logs, stated, **options)
    small_buckets(monkeypatch)
    streamed, again = read(logs, stated, **options)
    assert_frame_equal(table, streamed, check_exact=True)
    assert account == again


def test_a_name_like_a_regex_survives_streaming(monkeypatch):
    rows = line(30).with_columns(wafer=pl.when(pl.col("s_2") < 1).then("wafer"))
    small_buckets(monkeypatch)
    for name in ("^P$", "*"):
        table, _ = read(rows.rename({"s_1": name}), profile(inputs=[name]))
        assert table.get_column(name).to_list() == rows["s_1"].to_list()


def test_parts_hold_whole_lots_and_their_scratch_files_go(tmp_path, monkeypatch):
    steps = []
    with open_logs(line(30), profile(), scratch=tmp_path) as logs:
        assert len(logs.parts) == 1 and not any(tmp_path.iterdir())
    small_buckets(monkeypatch)
    with open_logs(line(30), profile(), scratch=tmp_path, progress=lambda *step: steps.append(step)) as logs:
        parts = [part.load().ids for part in logs.parts]
        assert any(tmp_path.iterdir())
    assert len(parts) > 5 and sum(ids["lot"].n_unique() for ids in parts) == 30
    assert all(ids["row"].is_sorted() and ids.height <= 12 for ids in parts)
    assert steps[-1][1] == steps[-1][2] and not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("dask.distributed")
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=60, **local) as started:
        yield started.scheduler_address


def test_a_cluster_reads_what_one_process_reads_even_if_workers_die(tmp_path, scheduler):
    logs, gauge, stated = saved_case("traces", 2, tmp_path)
    table, account = read(logs, stated, metrology=gauge)

    def die_once(function, item):
        result = function(item)
        try:
            (tmp_path / f"{type(function).__name__}.killed").touch(exist_ok=False)
        except FileExistsError:
            return result
        os._exit(1)  # after the task has written its scratch files

    with cluster.connect(scheduler) as runner:

        def deadly(function, items):
            return runner(partial(die_once, function), items)

        deadly.threads = cluster.thread_count(runner)
        for each in (runner, deadly):
            shared, again = read(logs, stated, metrology=gauge, runner=each)
            assert_frame_equal(table, shared, check_exact=True)
            assert account == again
    assert len(list(tmp_path.glob("*.killed"))) == 3  # in scanning, reducing and clearing up


def test_a_cluster_summarises_scans_and_joins_runs_as_one_process_does(tmp_path, scheduler):
    made = batch_line.simulate(range(4), pitch=5)
    for number, points in enumerate(made.points.sample(fraction=1, shuffle=True, seed=0).iter_slices(20_000)):
        points.write_parquet(tmp_path / f"{number}.parquet")
    stated = load_profile(batch_line.profile())
    table, _ = read(made.logs, stated, metrology=made.points)
    with cluster.connect(scheduler) as runner:
        shared, account = read(made.logs, stated, metrology=tmp_path, runner=runner)
    assert_frame_equal(table, shared, rel_tol=1e-9)
    assert (account.notes, shared["sfqr"].count()) == ([], made.points.n_unique(["lot", "wafer"]))


def test_a_cluster_keeps_order_and_passes_messages_on(tmp_path, scheduler):
    def slow_if_odd(number):
        if number % 2:
            time.sleep(0.02)
        return number

    (tmp_path / "a.csv").write_text("other,columns\n1,2\n")
    with cluster.connect(scheduler) as runner:
        assert list(runner(slow_if_odd, range(20))) == list(range(20))
        with pytest.raises(HcmError, match=r"a\.csv: There is no column 'wafer'"):
            read(tmp_path, runner=runner)


def test_a_cluster_on_another_release_is_refused(scheduler):
    def forget_release():
        from hcm_monitor import cluster

        cluster.kept = cluster.__dict__.pop("release")

    def restore_release():
        from hcm_monitor import cluster

        cluster.release = cluster.kept

    with cluster.connect(scheduler) as runner:
        worker = min(runner.client.nthreads())
        runner.client.run(forget_release, workers=[worker])
        with pytest.raises(HcmError, match=f"{worker} has an older one"), cluster.connect(scheduler):
            pass
        with pytest.raises(HcmError, match=f"{worker} has an older one"):  # as if it had joined since
            list(runner(time.sleep, [0.05] * 20))
        runner.client.run(restore_release, workers=[worker])


def test_a_cluster_on_another_python_is_refused_before_it_is_sent_code(scheduler, tmp_path, monkeypatch):
    theirs = f"runs Python {cluster.PYTHON}. Start"
    with cluster.connect(scheduler) as runner:
        monkeypatch.setattr(cluster, "PYTHON", "3.99")
        with pytest.raises(HcmError, match=f"new worker {theirs}"):  # as if it had joined since
            list(runner(os.mkdir, [tmp_path / "ran"]))
    assert not (tmp_path / "ran").exists()

    for ships_code in ("run", "run_on_scheduler", "submit"):
        monkeypatch.delattr(type(runner.client), ships_code)
    with pytest.raises(HcmError, match=f"This is Python 3.99, but the cluster's scheduler {theirs}"):
        hcm_monitor.validate(tmp_path, profile(), scheduler=scheduler)


def test_a_scheduler_that_has_stopped_is_named(monkeypatch):
    distributed = pytest.importorskip("dask.distributed")
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as started:
        address = started.scheduler_address
        monkeypatch.setattr(cluster, "WORKER_SECONDS", 0.2)
        with pytest.raises(HcmError, match="no workers"), cluster.connect(address):
            pass
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with pytest.raises(HcmError, match="No Dask scheduler answers"), cluster.connect(address):
        pass

"""Logs in a bucket, on an S3 server that the tests start; and the manual's recipe for SQL."""

import gzip
import io
import re
import socket
import sqlite3
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from lines import IDS, TARGETS, changed, run
from nights import blind_spots
from object_store import ACCESS_KEY, SECRET_KEY
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor import HcmError

PROFILE = {
    "columns": {"lot": "lot", "wafer": "wafer"},
    "inputs": ["force"],
    "measurements": {"bow": {"columns": ["bow"]}},
}


def rows(lot, wafers=2):
    return pl.DataFrame({"wafer": range(wafers)}).with_columns(lot=pl.lit(lot), force=1.5, bow=2.5)


def written(table, kind="csv"):
    file = io.BytesIO()
    getattr(table, f"write_{kind}")(file)
    return file.getvalue()


def refusal(logs):
    with pytest.raises(HcmError) as caught:
        hcm_monitor.validate(logs, PROFILE)
    return str(caught.value)


@pytest.fixture
def bucket(s3):
    s3.requests.clear()
    return s3.bucket()


@pytest.fixture
def score(model, tmp_path):
    def night(logs, **options):
        folders = {"model": model, "out": tmp_path / "run", "history": tmp_path / "history"}
        return hcm_monitor.score(logs, **folders | {"report": False, "overwrite": True} | options)

    return night


@pytest.mark.parametrize(
    ("named", "wafers"),
    [
        ("logs", 63),
        ("logs/", 63),
        ("logs/a.csv", 1),
        ("logs/*.csv", 33),
        ("logs/?.csv*", 3),
        ("logs/**/*.parquet", 24),
        ("*/lot=*", 16),
        ("logs/lot=00?/*.parquet", 16),
        ("logs/*.dat", 64),
    ],
)
def test_a_bucket_is_read_as_a_folder_is(s3, bucket, tmp_path, named, wafers):
    files = {
        "logs/a.csv": written(rows("A", 1)),
        "logs/b.csv.gz": gzip.compress(written(rows("B", 2))),
        "logs/deep/er/c.xlsx": written(rows("C", 4), "excel"),
        "logs/d.parquet": written(rows("D", 8), "parquet"),
        "logs/lot=007/e.parquet": written(rows("E", 16).drop("lot"), "parquet"),
        "logs/µ [1]+%20#.csv": written(rows("F", 32)),
        "logs/other.dat": written(rows("G", 64)),
        **dict.fromkeys(["logs/_tmp/a.csv", "logs/.a.csv", "logs/README.txt", "logs2/a.csv"], b"no table"),
    }
    for name, content in files.items():
        s3.put(f"{bucket}/{name}", content)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    found = hcm_monitor.validate(f"{bucket}/{named}", PROFILE)
    assert found.wafers == wafers
    assert repr(found) == repr(hcm_monitor.validate(tmp_path / named, PROFILE)).replace(str(tmp_path), bucket)
    assert s3.fetched() == sorted(found.account.files)


def test_a_url_may_be_a_path_and_stand_beside_files_and_ids_may_come_from_keys(s3, bucket, tmp_path):
    table = written(rows("A", 1).drop("wafer"))
    for name in ("W1.csv", "W2.csv"):
        s3.put(f"{bucket}/logs/{name}", table)
    (tmp_path / "W3.csv").write_bytes(table)
    s3.put(f"{bucket}/logs/gauge/W2.csv", b"lot,bow\nA,3\n")
    profile = PROFILE | {"columns": {"lot": "lot", "wafer": "(file)"}}
    found = hcm_monitor.validate([Path(bucket, "logs"), tmp_path], profile, metrology=f"{bucket}/logs/gauge")
    assert (found.wafers, found.account.metrology_matched) == (3, 1)


def test_a_line_goes_from_init_to_a_report_and_no_secret_is_kept(
    s3, bucket, past, logs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    past = past.filter(pl.col("wafer_id").cast(pl.String) <= "05")
    s3.put(f"{bucket}/polish/a.parquet", written(past.drop(TARGETS).head(150), "parquet"))
    s3.put(f"{bucket}/polish/b.csv", written(past.drop(TARGETS).slice(150)))
    gauge = ["--metrology", s3.put(f"{bucket}/gauge.csv", written(past.select(*IDS, "bow")))]
    night = s3.put(f"{bucket}/night/c.csv", written(logs.head(50)))
    results = [run("init", f"{bucket}/polish", *gauge, "--target", "bow")]
    assert re.search("^name: polish", Path("profile.yaml").read_text(), re.M)
    with Path("profile.yaml").open("a") as profile:
        profile.write("training: {steps: 20}\n")
    results += [
        run("train", f"{bucket}/polish", *gauge, "--profile", "profile.yaml", "--model", "model"),
        run("score", f"{bucket}/night", "--model", "model", "--history", "history", "--out", "run"),
        run("lot", logs["lot_id"][0], "--history", "history"),
    ]
    assert [result.exit_code for result in results] == [0] * 4
    assert pl.read_parquet("run/wafers.parquet").height == 50
    assert pl.read_parquet("history/runs/*/files.parquet")["path"].to_list() == [night]
    kept = [result.output.encode() for result in results]
    for file in tmp_path.rglob("*.*"):
        if file.is_file():
            kept.append(
                repr(pl.read_parquet(file).rows()).encode()
                if file.suffix == ".parquet"
                else file.read_bytes()
            )
    assert not any(secret.encode() in text for text in kept for secret in (ACCESS_KEY, SECRET_KEY))


def test_a_history_fetches_only_what_is_new_or_changed(s3, bucket, score, logs, tmp_path):
    lots = logs.partition_by("lot_id")
    first = s3.put(f"{bucket}/logs/1.csv", written(lots[0]).rstrip())  # no line end, and yet complete
    second = s3.put(f"{bucket}/logs/2.parquet", written(lots[1], "parquet"))
    s3.put(f"{bucket}/logs/photo.png", b"...")
    sources = {"logs": f"{bucket}/logs", "metrology": f"{bucket}/logs/gauge/*"}
    night = score(**sources)
    assert (night.wafers().height, s3.fetched()) == (50, [first, second])
    assert f"{bucket}/logs/photo.png" in str(blind_spots(night))
    assert (score(**sources).outcome, s3.fetched()) == ("empty", [])

    third = s3.put(f"{bucket}/logs/3.csv", written(lots[2]))
    result = lots[0].head(1).select(IDS)
    gauge = s3.put(f"{bucket}/logs/gauge/1.csv", written(result.with_columns(bow=1.25)))
    night = score(**sources)
    assert (night.wafers().height, s3.fetched()) == (26, [third, gauge])
    assert "photo.png" not in str(blind_spots(night))

    s3.put(gauge, written(result.with_columns(bow=90.5)))  # of the same size
    night = score(**sources, out=tmp_path / "last")
    assert (night.wafers()["measured_bow"].to_list(), s3.fetched()) == ([90.5], [gauge])


def test_an_object_that_is_replaced_in_its_own_second_at_its_own_size_is_not_missed(s3, bucket, score, night):
    before, after = (written(changed(night.head(25), 0, bow=bow)) for bow in (1.0, 2.0))
    second = int(time.time()) + 1  # so that it is not over when the listing comes
    modified = datetime.fromtimestamp(second, UTC).replace(tzinfo=None)
    url = s3.put(f"{bucket}/logs/1.csv", before, modified)
    time.sleep(second - time.time())

    def replace_at_the_last_moment(request):
        if time.time() >= second + 1:
            s3.put(url, after, modified)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s3, "denies", replace_at_the_last_moment)
        assert score(f"{bucket}/logs").wafers()["measured_bow"][0] == 2.0


def test_objects_are_fetched_side_by_side_and_few_are_on_disk_at_once(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("hcm_monitor.wafers.first_pass.TASK_CELLS", 40)  # some six of these objects
    for lot in range(24):
        s3.put(f"{bucket}/{lot}.csv", written(rows(f"L{lot:02}")))
    on_disk = []

    def look(request):
        if request.method == "GET" and "/" in request.path:
            time.sleep(0.05)
            on_disk.append([file.stat().st_size for file in tmp_path.glob("hcm-s3-*/*")])

    monkeypatch.setattr(s3, "denies", look)
    assert hcm_monitor.validate(bucket, PROFILE).wafers == 48
    assert max(map(len, on_disk)) <= 7
    assert max(sizes.count(0) for sizes in on_disk) > 1
    assert not list(tmp_path.iterdir())


def test_a_cluster_reads_a_bucket(s3, bucket, score, logs):
    distributed = pytest.importorskip("distributed")
    large = logs.tail(100).with_columns(pl.Series("note", [np.random.bytes(1500) for _ in range(100)]))
    s3.put(f"{bucket}/1.csv", written(logs.head(100)))
    s3.put(f"{bucket}/2.parquet", written(large, "parquet"))  # whose size is taken from its footer
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "protocol": "tcp://",
        "processes": False,
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, silence_logs=60, **local) as cluster:
        scored = score(bucket, scheduler=cluster.scheduler_address).wafers()
    columns = ["lot", "wafer", "pred_bow"]
    expected = score(logs, history=None).wafers()
    assert_frame_equal(scored[columns], expected[columns], check_row_order=False)


@pytest.mark.parametrize("named", ["", "/t", "/t/day=1", "/t/day=1/a.parquet", "/t/*/*.parquet"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/0.json", "Delta"), (".hoodie/1.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_with_dead_files_is_refused_by_name(s3, bucket, named, log, kind):
    s3.put(f"{bucket}/t/{log}", b"{}")
    s3.put(f"{bucket}/t/day=1/a.parquet", written(rows("A"), "parquet"))
    assert re.match(f"{bucket}/t: This is .*{kind} table", refusal(bucket + named))


def test_credentials_for_one_prefix_are_enough(s3, bucket, monkeypatch):
    s3.put(f"{bucket}/line/logs/a.parquet", written(rows("A"), "parquet"))
    monkeypatch.setattr(
        s3, "denies", lambda request: not re.search("logs(/|%2F)", request.path + request.query)
    )
    assert hcm_monitor.validate(f"{bucket}/line/logs", PROFILE).wafers == 2
    monkeypatch.setattr(s3, "denies", lambda request: "/" in request.path)
    assert f"{bucket}/line/logs/a.parquet: The S3 server denies access" in refusal(f"{bucket}/line")


def test_what_is_wrong_in_a_bucket_is_named_by_its_url(s3, bucket):
    assert refusal("s3://no-bucket/logs").startswith("s3://no-bucket/logs: There is no such bucket. Check")
    assert refusal(f"{bucket}/logs").startswith(f"{bucket}/logs: There is no such object")
    assert f"No file matches {bucket}/*.csv" in refusal(f"{bucket}/*.csv")
    damaged = s3.put(f"{bucket}/a.parquet", b"PAR1" + bytes(200_000))
    assert refusal(bucket).startswith(f"{damaged}: The Parquet file is cut short")
    odd = s3.put(f"{bucket}/logs//b.csv", written(rows("B")))
    assert refusal(f"{bucket}/logs").startswith(f"{odd}: A key with //")


def test_wrong_keys_and_a_dead_server_are_told_without_a_secret(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "HUSH")  # which the server quotes in its answer
    message = refusal(bucket)
    assert "denies access. Check AWS_ACCESS_KEY_ID" in message and "HUSH" not in message
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        assert re.match(f"{bucket}: The S3 server does not answer.* AWS_ENDPOINT_URL", refusal(bucket))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://KEY:HUSH@fab/logs", "only a bucket and a key"),
        ("s3://KEY:HU/HUSH@fab/logs", "only a bucket and a key"),
        ("s3://fab/a.csv?X-Amz-Signature=HUSH", "only a bucket and a key"),
        ("s3://fab?secret_key=a/HUSH", "only a bucket and a key"),
        ("gs://fab/HUSH", "from gs:// URLs"),
        ("https://me:HUSH@127.0.0.1/a.csv", "from https:// URLs"),
    ],
)
def test_a_url_that_may_hold_a_secret_is_refused_unquoted(s3, bucket, url, cause):
    for message in (refusal(url), refusal(Path(url))):
        assert cause in message and "HUSH" not in message
    assert not s3.requests


@pytest.mark.parametrize(
    "command",
    [
        "score logs --model URL --out run",
        "score logs --model model --out URL",
        "score logs --model model --out run --history URL",
        "validate logs --profile URL",
        "init logs --target bow --out URL",
        "train logs --profile profile.yaml --model URL",
        "compare --model model --model URL --out page",
        "lots --history URL",
        "report URL",
        "demo --out URL",
    ],
)
def test_only_logs_can_be_in_a_bucket(s3, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(*command.replace("URL", "s3://KEY:HUSH@fab/x").split())
    assert result.exit_code == 2
    assert "takes no s3:// URL" in result.output and "HUSH" not in result.output
    assert not list(tmp_path.iterdir())


def test_the_manuals_recipe_scores_a_query_and_each_wafer_once(own_model, night, monkeypatch, capsys):
    monkeypatch.chdir(own_model.parent)
    page = (Path(__file__).parents[2] / "docs/own-logs.md").read_text(encoding="utf-8")
    (recipe,) = re.findall(r"```python\n(.*?)```", page, re.S)
    tables = {"polish": night.drop(TARGETS), "gauge": night.select(*IDS, "bow").drop_nulls()}
    with closing(sqlite3.connect("fab.db")) as connection:
        for name, table in tables.items():
            table.to_pandas().to_sql(name, connection, index=False)
    names = {}
    exec(recipe, names)
    wafers = names["night"].wafers().sort("lot", "wafer")
    expected = hcm_monitor.load("model").predict(night.drop(TARGETS))
    assert wafers["lot"].to_list() == expected["lot"].sort().to_list()
    assert wafers["measured_bow"].sum() == pytest.approx(night["bow"].sum(), rel=1e-5)
    exec(recipe, names)
    assert re.fullmatch(r"\w+ 200\nempty 0\n", capsys.readouterr().out)

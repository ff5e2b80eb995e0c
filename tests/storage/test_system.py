"""What differs from one computer to the next: homes, file names, time zones and permissions."""

import errno
import os
import shutil
import stat
import sys
import zoneinfo
from pathlib import Path

import pytest
from lines import run
from logs_fixtures import line, profile, read

import hcm_monitor
from hcm_monitor.storage import atomic
from hcm_monitor.storage.documents import drafting

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs bytes as names, and POSIX modes")


def test_a_tilde_is_the_home_in_every_path(own_model, night, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    night.head(25).write_parquet(tmp_path / "night.parquet")
    places = ["--model", "~/model", "--out", "~/runs/{date}", "--history", "~/history"]
    assert run("score", "~/night.parquet", *places).exit_code == 0
    (folder,) = (tmp_path / "runs").glob("2*")
    assert hcm_monitor.report(f"~/runs/{folder.name}", out=Path("~/page.html")) == tmp_path / "page.html"
    assert hcm_monitor.incidents(history="~/history") == []
    assert hcm_monitor.lot(night["lot_id"][0], history="~/history").lots
    assert hcm_monitor.init(line(), target="thk_*", out="~/p.yaml").path == tmp_path / "p.yaml"
    assert list(Path().iterdir()) == []

    line().write_csv(Path("~night.csv").absolute())
    assert hcm_monitor.validate("~night.csv", "~/p.yaml").wafers == 12


@on_linux
def test_a_file_name_need_not_be_utf8(model, night, tmp_path):
    logs = tmp_path / os.fsdecode("연마".encode("cp949"))
    logs.mkdir()
    with (logs / os.fsdecode(b"\xb5m.parquet")).open("wb") as file:
        night.head(10).write_parquet(file)
    (logs / os.fsdecode(b"\xb5m.csv")).write_text(night.slice(10, 15).write_csv())
    (logs / os.fsdecode(b"\xb5m.doc")).touch()
    scoring = ["score", logs, "--no-report", "--model", model, "--history", tmp_path / "history", "--out"]
    assert r"\xb5m.doc" in run(*scoring, tmp_path / "first").stdout
    assert hcm_monitor.init(logs, target="bow").wafers == 25
    assert "No new wafers" in run(*scoring, tmp_path / "second").stdout
    assert "not UTF-8" in run("score", logs, "--model", model, "--out", logs / "run").stderr
    assert "not UTF-8" in run("calibrate", "--model", shutil.copytree(model, logs / "model")).stderr
    assert "not UTF-8" in run("lot", "L00061", "--history", (tmp_path / "history").rename(logs / "h")).stderr


def test_time_zones_need_no_database_of_the_systems():
    zoneinfo.reset_tzpath([])
    try:
        stated = profile(files={"time_zone": "Asia/Kuching"})
    finally:
        zoneinfo.reset_tzpath()
    in_utc = line().with_columns(line()["at"].dt.replace_time_zone("UTC"))
    assert read(in_utc, stated)[0]["time"][0].hour == 16


@on_linux
def test_a_replaced_folder_keeps_its_mode_and_is_flushed(model, night, tmp_path, monkeypatch):
    out = tmp_path / "run"
    out.mkdir()
    out.chmod(0o2770)
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda handle: flushed.append(os.fstat(handle).st_ino))
    hcm_monitor.score(night.head(25), model=model, out=out)
    assert stat.S_IMODE(out.stat().st_mode) == 0o2770
    assert {out.stat().st_ino, tmp_path.stat().st_ino} <= set(flushed)

    (out / "report.html").chmod(0o640)
    assert stat.S_IMODE(hcm_monitor.report(out).stat().st_mode) == 0o640


@pytest.fixture
def open_on_nfs(monkeypatch):
    """The inodes of files that a program has open. Deleting one renames it, and then fails."""
    inodes = set()
    unlink = os.unlink

    def unlink_on_nfs(path, *, dir_fd=None):
        inode = os.lstat(path, dir_fd=dir_fd).st_ino
        if inode not in inodes:
            return unlink(path, dir_fd=dir_fd)
        if Path(path).name.startswith(".nfs"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return os.rename(path, Path(path).with_name(f".nfs{inode}"), src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", unlink_on_nfs)
    monkeypatch.setattr(atomic, "_swap", lambda *_: False)
    return inodes


@on_linux
@pytest.mark.parametrize("is_mount", [False, True])
def test_a_file_that_is_open_on_nfs_stops_no_run(model, night, tmp_path, monkeypatch, open_on_nfs, is_mount):
    out = tmp_path / "run"
    monkeypatch.setattr(Path, "is_mount", lambda path: is_mount and path == out)

    def score(wafers):
        result = hcm_monitor.score(night.head(wafers), model=model, out=out, report=False, overwrite=True)
        return result.wafers().height

    score(5)
    (out / "report.html").touch()
    open_on_nfs.add((out / "report.html").stat().st_ino)
    assert [score(6), score(7)] == [6, 7]
    assert len(list(tmp_path.rglob(".nfs*"))) == 1

    open_on_nfs.clear()
    assert score(8) == 8
    assert list(tmp_path.iterdir()) == [out]


@on_linux
def test_a_file_that_is_open_on_nfs_stops_no_switch_of_models(tmp_path, open_on_nfs):
    for content in ("first", "second", "third"):
        with drafting(tmp_path / ".draft") as draft:
            (draft / "model.json").write_text(content)
            (draft / "read.bin").touch()
            open_on_nfs.add((draft / "read.bin").stat().st_ino)
            atomic.publish(draft, tmp_path / atomic.INCOMING)
        atomic.finish_switch(tmp_path, ["model.json"])
        assert (tmp_path / "model.json").read_text() == content

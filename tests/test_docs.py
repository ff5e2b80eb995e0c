import re
from pathlib import Path

import polars as pl
import pytest
import typer
from lines import run
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.cli import app
from hcm_monitor.cli.commands import spread_targets
from hcm_monitor.sample import line

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_is_in_the_manual_and_in_python(name):
    manual = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    assert f"## `{name}" in manual
    options = {option for parameter in COMMANDS[name].params for option in parameter.opts if option[0] == "-"}
    assert {option for option in options if option not in manual} == set()
    assert callable(getattr(hcm_monitor, name))
    assert run(name, "--help").exit_code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_sample_in_the_repository_is_the_simulators(tmp_path):
    line.write_sample(tmp_path)
    assert (ROOT / "sample_data/profile.yaml").read_bytes() == (tmp_path / "profile.yaml").read_bytes()
    for part in ("history", "night"):
        assert_frame_equal(
            pl.read_parquet(ROOT / "sample_data" / part), pl.read_parquet(tmp_path / part), abs_tol=0.0011
        )


def test_the_demo_shows_four_commands_and_flags_the_planted_lots(tmp_path, monkeypatch):
    quick = tmp_path / "quick.yaml"
    quick.write_bytes(line.PROFILE.read_bytes() + b"training: {steps: 100}\n")
    monkeypatch.setattr(line, "PROFILE", quick)
    output = run("demo", "--out", tmp_path / "demo").stdout
    assert re.findall(r"^\$ hcm-monitor (\w+)", output, re.M) == ["train", "calibrate", "score", "report"]
    assert str(tmp_path / "demo/run/report.html") in output
    flagged = pl.read_csv(tmp_path / "demo/run/flagged_lots.csv")["lot"]
    assert {"L00246", "L00255", "L00264", "L00272"} <= set(flagged)


def test_one_target_option_takes_several_patterns_but_not_a_path(tmp_path):
    words = ["init", "--target", "thk_*", "bow", str(tmp_path), "--out", "p.yaml"]
    assert spread_targets(words) == ["init", "--target", "thk_*", "--target", "bow", *words[4:]]

import re
from pathlib import Path

import duckdb
import polars as pl
import pytest
import typer
from lines import changed, run
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.alerts.faults import sensors, stuck_gauge
from hcm_monitor.alerts.watch import every_check
from hcm_monitor.cli import app, spread_targets
from hcm_monitor.nightly.command import MISPLACED_RUN
from hcm_monitor.run_folder.writing import NO_NEW_WAFERS
from hcm_monitor.sample import line

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])
COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_is_in_the_manual_and_in_python(name):
    manual = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    assert f"## `{name}" in manual
    options = {option for parameter in COMMANDS[name].params for option in parameter.opts if option[0] == "-"}
    shared, *sections = manual.split("\n## ")
    own = next(section for section in sections if re.match(rf"`{name}\b", section))
    assert options - set(re.findall(r"--[a-z][a-z-]*", shared + own)) == set()
    assert callable(getattr(hcm_monitor, name))
    assert run(name, "--help").exit_code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_file_that_the_contributors_page_names_exists():
    page = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    paths = re.findall(r"`([\w.]+/[\w./]*)`", page)
    assert len(paths) > 20
    assert [
        path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "hcm_monitor"))
    ] == []


def test_the_manuals_sql_gives_each_measured_wafer_once_with_its_latest_values(
    model, night, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    first = changed(night, 0, bow=1.0)
    hcm_monitor.score(first, model=model, out="a", history="history", report=False)
    corrected = changed(first, 0, bow=40.0, incoming_bow=9.0)
    updated = hcm_monitor.score(corrected, model=model, out="b", history="history", report=False).wafers()
    (query,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/history.md").read_text(encoding="utf-8"), re.S)
    rows = duckdb.connect().sql(query).pl()
    assert rows.height == corrected["bow"].count()
    columns = ["lot", "wafer", "pred_bow", "measured_bow"]
    assert rows.select(columns).row(0) == updated.select(columns).row(0)


def test_the_manual_lists_every_kind_of_alert():
    manual = (ROOT / "docs/outputs.md").read_text(encoding="utf-8")
    health = (ROOT / "docs/nightly.md").read_text(encoding="utf-8").partition("| Check |")[2]
    section = manual[manual.index("## Blind spots") : manual.index("## The run folder")]
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", section + health, re.M))
    kinds = {kind for module in [*every_check(), sensors, stuck_gauge] for kind in module.KINDS}
    assert set(re.findall(r"`(\w+)`", first_cells)) == kinds | {MISPLACED_RUN, NO_NEW_WAFERS}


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
    assert re.search(r"^Hold \d+ of 40 lots", output, re.M)
    assert re.search(r"^New incident .* On tool DSP-1, thickness is .* low at the edge", output, re.M)


def test_one_target_option_takes_several_patterns_but_not_a_path(tmp_path):
    words = ["init", "--target", "thk_*", "bow", str(tmp_path), "--out", "p.yaml"]
    assert spread_targets(words) == ["init", "--target", "thk_*", "--target", "bow", *words[4:]]

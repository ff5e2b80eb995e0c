import doctest
import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import duckdb
import polars as pl
import pytest
import typer
from lines import changed, run
from polars.testing import assert_frame_equal

import hcm_monitor
from hcm_monitor.alerts import sensors, stuck_gauge
from hcm_monitor.alerts.watch import every_check
from hcm_monitor.cli import app, spread_targets
from hcm_monitor.nightly.command import LOST_RUN, MISPLACED_RUN
from hcm_monitor.run_folder.writing import NO_NEW_WAFERS
from hcm_monitor.sample import line

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])
COMMANDS = typer.main.get_command(app).commands


def code_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)


def copy_of_sample(folder):
    """With a profile that trains briefly."""
    shutil.copytree(ROOT / "sample_data", folder, dirs_exist_ok=True)
    with (folder / "profile.yaml").open("a", encoding="utf-8") as profile:
        profile.write("training: {steps: 100}\n")


def test_the_command_reference_is_what_the_commands_say():
    writer = runpy.run_path(ROOT / "docs/write_commands.py")
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["whole_page"](), "Run docs/write_commands.py"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_a_function_that_documents_each_parameter(name):
    verb = getattr(hcm_monitor, name)
    described = inspect.getdoc(verb).partition("Args:")[2].partition("Example:")[0]
    assert re.findall(r"^    (\w+):", described, re.M) == list(inspect.signature(verb).parameters)
    assert run(name, "--help").exit_code == 0


def test_the_tutorial_leads_from_the_samples_logs_to_a_released_lot(tmp_path, monkeypatch):
    copy_of_sample(tmp_path / "sample_data")
    monkeypatch.chdir(tmp_path)
    said = {}
    for command in "".join(code_in("tutorial.md", "sh")).splitlines():
        program, *words = shlex.split(command)
        if program == "cp":
            shutil.copy(*words)
            continue
        result = run(*spread_targets(words))
        assert result.exit_code == 0, result.output
        said[words[0]] = result.stdout
    assert "Next: hcm-monitor score" in said["train"]
    assert "Spearman" in said["train"] and "Spearman" not in said["calibrate"]
    assert re.search(r"^New incident .* On tool DSP-1, thickness", said["score"], re.M)
    assert re.search(r"^L00263: hold.*\n  Why: Wafers 02, 12: thickness measured out", said["lots"], re.M)
    assert "L00263: hold" in said["scrap"]
    assert re.search(r"^Action: none, .* accepted by the customer", said["lot"], re.M)
    assert {"report.html", "measure_next.csv", "wafers.csv"} <= {each.name for each in Path("run").iterdir()}


@pytest.fixture(scope="module")
def examples_folder(tmp_path_factory):
    """The sample, cut to 40 lots of training, with a `model`, a `run` of the night and its `record`."""
    folder = tmp_path_factory.mktemp("examples")
    copy_of_sample(folder)
    past = folder / "history/simulated.parquet"
    pl.read_parquet(past).tail(1000).write_parquet(past)
    hcm_monitor.train(past, profile=folder / "profile.yaml", model=folder / "model")
    hcm_monitor.score(folder / "night", model=folder / "model", out=folder / "run", history=folder / "record")
    return folder


# The demo's example is the same call as in the test of the demo below.
@pytest.mark.parametrize("name", sorted({*COMMANDS, "load", "Predictor"} - {"demo"}))
def test_the_example_in_each_docstring_runs(name, examples_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(examples_folder, tmp_path / "copy"))
    names = {"hcm_monitor": hcm_monitor, "pl": pl}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(getattr(hcm_monitor, name), globs=names):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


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
    (query,) = code_in("history.md", "sql")
    rows = duckdb.connect().sql(query).pl()
    assert rows.height == corrected["bow"].count()
    columns = ["lot", "wafer", "pred_bow", "measured_bow"]
    assert rows.select(columns).row(0) == updated.select(columns).row(0)


def test_the_manual_lists_every_kind_of_alert():
    manual = (ROOT / "docs/outputs.md").read_text(encoding="utf-8")
    section = manual[manual.index("## Blind spots") : manual.index("## The run folder")]
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    kinds = {kind for module in [*every_check(), sensors, stuck_gauge] for kind in module.KINDS}
    assert set(re.findall(r"`(\w+)`", first_cells)) == kinds | {LOST_RUN, MISPLACED_RUN, NO_NEW_WAFERS}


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
    assert len(output.splitlines()) <= 48  # two screens
    assert re.findall(r"^\$ hcm-monitor (\w+)", output, re.M) == ["train", "calibrate", "score", "report"]
    assert str(tmp_path / "demo/run/report.html") in output
    flagged = pl.read_csv(tmp_path / "demo/run/flagged_lots.csv")["lot"]
    assert {"L00246", "L00255", "L00264", "L00272"} <= set(flagged)
    assert re.search(r"^Hold \d+ of 40 lots", output, re.M)
    assert re.search(r"^New incident .* On tool DSP-1, thickness is .* low at the edge", output, re.M)


def test_one_target_option_takes_several_patterns_but_not_a_path(tmp_path):
    words = ["init", "--target", "thk_*", "bow", str(tmp_path), "--out", "p.yaml"]
    assert spread_targets(words) == ["init", "--target", "thk_*", "--target", "bow", *words[4:]]

"""Each wafer's risk of being out of spec, and each lot's action."""

import re
import shutil

import numpy as np
import polars as pl
import pytest
from lines import IDS, TARGETS, changed, quick_profile, run
from page_text import text_of

import hcm_monitor
from hcm_monitor.sample.line import SITE_NAMES, simulate

TIGHT = {"thickness": {"lower": 773.8, "upper": 776.2}, "ttv": {"upper": 1.0}, "warp": {"upper": 19}}


@pytest.fixture(scope="module")
def tight(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("tight") / "model")
    profile = quick_profile()
    for name, spec in TIGHT.items():
        profile["measurements"][name]["spec"] = spec
    hcm_monitor.calibrate(simulate(160, seed=7, first_lot=100).logs, model=folder, profile=profile)
    return folder


def score(logs, model, out, **options):
    return hcm_monitor.score(logs, model=model, out=out, overwrite=True, **{"report": False} | options)


def assert_come_true(risk, is_out):
    ends = ((0.005, 0.02), (0.03, 0.08), (0.15, 0.27), (0.4, 0.6))
    bands = [rows for low, high in ends if (rows := (risk >= low) & (risk <= high)).sum() > 50]
    assert len(bands) >= 3
    for rows in bands:
        given = risk[rows].mean()
        luck = 3 * np.sqrt(given * (1 - given) / rows.sum())
        assert is_out[rows].mean() == pytest.approx(given, abs=luck + 0.15 * given)


def test_risks_come_true(tight, tmp_path):
    line = simulate(400, seed=8, first_lot=300)
    wafers = score(line.logs.drop(TARGETS), tight, tmp_path / "run").wafers()
    sites = line.truth.select(SITE_NAMES).to_numpy()
    is_out = {
        "risk_thickness": ((sites < 773.8) | (sites > 776.2)).any(1),
        "risk_ttv": line.truth["ttv"].to_numpy() > 1,
        "risk_warp": line.truth["warp"].to_numpy() > 19,
    }
    for column, truth in (is_out | {"risk": np.any(list(is_out.values()), axis=0)}).items():
        assert_come_true(wafers[column].to_numpy(), truth)


def one_input(draw, wafers, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, wafers)
    return pl.DataFrame({"x": x, **draw(rng, x)}).with_row_index("wafer", offset=100_000 * seed)


def risks_on(draw, spec, tmp_path):
    names = one_input(draw, 1, 0).columns[2:]
    measurements = {name: {"columns": name, "spec": spec} for name in names}
    profile = {"columns": {"wafer": "wafer"}, "inputs": "x", "measurements": measurements}
    hcm_monitor.train(
        one_input(draw, 2500, 0), profile=profile | {"training": {"steps": 300}}, model=tmp_path / "m"
    )
    later = one_input(draw, 20_000, 1)
    return score(later.drop(names), tmp_path / "m", tmp_path / "run").wafers(), later


def test_risks_allow_for_heavy_tails_and_for_measurements_that_fail_together(tmp_path):
    def twins(rng, x):
        y = x + 0.4 * rng.standard_t(3, len(x))
        return {"a": y, "b": y + 0.01 * rng.normal(size=len(x))}

    wafers, later = risks_on(twins, {"upper": 1.5}, tmp_path)
    assert_come_true(wafers["risk"].to_numpy(), later["a"].to_numpy() > 1.5)
    assert wafers["risk"].sum() == pytest.approx(wafers["risk_a"].sum(), rel=0.15)


def test_a_floor_that_the_process_cannot_pass_raises_no_false_alarm(tmp_path):
    def floored(rng, x):
        return {"y": np.maximum(0.5 + x / 2 + rng.normal(size=len(x)), 0.1 * rng.random(len(x)))}

    wafers, later = risks_on(floored, {"lower": 0.01}, tmp_path)
    assert wafers["risk"].sum() == pytest.approx((later["y"] < 0.01).sum(), rel=0.5)


def test_a_measured_wafer_has_no_risk_left_and_a_lot_expects_the_sum(tight, night, tmp_path):
    result = score(night, tight, tmp_path / "run")
    wafers = result.wafers()
    known = wafers.drop_nulls("measured_warp")
    assert known["risk_warp"].to_list() == (known["measured_warp"] > 19).to_list()
    assert wafers.filter(pl.col("measured_warp").is_null())["risk_warp"].is_between(0, 1, "none").all()
    assert (wafers["risk"] >= wafers.select(pl.max_horizontal("^risk_.*$")).to_series()).all()
    sums = wafers.group_by("lot").agg(pl.col("risk").sum()).sort("lot")["risk"]
    assert result.lots().sort("lot")["expected_out"].to_list() == pytest.approx(sums.to_list())
    unflagged = wafers.filter(status="unflagged")["risk"].sum()
    assert result.summary["risk"]["expected_unflagged"] == pytest.approx(unflagged)


def test_a_wafer_that_could_not_be_scored_has_an_unknown_risk(tight, logs, tmp_path):
    blank = changed(logs, 0, **dict.fromkeys(name for name in logs.columns if name.startswith("dsp_")))
    result = score(blank, tight, tmp_path / "run", report=True)
    assert result.wafers()["risk"][0] is None
    assert result.lots().filter(lot=logs["lot_id"][0])["unrated_wafers"].item() == 1
    assert re.search(r"25 \d+ (at least|unknown)", text_of(result.report))


@pytest.mark.parametrize("added_warp", [0, 4])
def test_the_history_says_how_many_of_the_unflagged_were_found(tight, tmp_path, added_warp):
    line = simulate(40, seed=9, first_lot=300)
    logs = line.logs.drop(TARGETS)
    folders = {"model": tight, "out": tmp_path / "run", "history": tmp_path / "history"}
    first = score(logs, **folders)
    is_clear = first.wafers()["status"] == "unflagged"
    results = line.truth.select(*IDS, *TARGETS).with_columns(pl.col("warp") + added_warp)
    later = score(logs, metrology=results, report=True, **folders | {"out": tmp_path / "later"})
    check = later.record.risk.check
    assert (check.wafers, check.expected) == pytest.approx(
        (is_clear.sum(), first.record.risk.expected_unflagged)
    )
    sites = pl.col(SITE_NAMES)
    is_out = pl.any_horizontal(
        sites < 773.8, sites > 776.2, pl.col("ttv") > 1, pl.col("warp") + added_warp > 19
    )
    assert check.found == line.truth.filter(is_clear, is_out).height
    page = text_of(later.report)
    assert check.in_words in page and f" {check.found} " in check.in_words
    assert [each.subject for each in later.record.incidents] == ["warp"] * bool(added_warp)
    assert later.record.health.findings == []


@pytest.fixture(scope="module")
def four_lots():
    """In order: nothing wrong; odd but measured; odd and unmeasured; three wafers measured out of spec."""
    line = simulate(4, seed=1, first_lot=60)
    lot = pl.col("lot_id").rank("dense")
    is_sampled = (lot == 2) | ((lot == 4) & pl.col("wafer_id").is_in(["08", "09", "13"]))
    return line.logs.with_columns(line.truth.select(TARGETS)).with_columns(
        pl.when(is_sampled).then(pl.col(TARGETS).exclude("warp")),
        warp=pl.when(is_sampled).then(pl.col("warp") + 30 * (lot == 4)),
        dsp_coolant_setpoint=pl.col("dsp_coolant_setpoint") + lot.is_in([2, 3]),
    )


def test_each_lot_gets_one_action_and_the_lists_and_the_advice_agree(four_lots, model, tmp_path):
    result = score(four_lots, model, tmp_path / "run", capacity=3, report=True)
    assert result.lots().select("lot", "action").rows() == [
        ("L00064", "hold"),
        ("L00063", "measure"),
        ("L00062", "review"),
        ("L00061", "none"),
    ]
    page = text_of(result.report)
    assert "warp measured out of spec, on 3 wafers." in page
    chosen = pl.read_csv(result.out / "measure_next.csv", infer_schema=False).filter(lot="L00063")["wafer"]
    listed = re.findall(r"L00063 wafers? ([\d, ]+) ", page[page.index("most worth") :])
    assert sorted(", ".join(listed).split(", ")) == sorted(chosen)
    assert pl.read_csv(result.out / "flagged_lots.csv")["action"].to_list() == ["hold", "measure", "review"]


def test_the_terminal_leads_with_the_lots_to_hold(four_lots, model, tmp_path):
    four_lots.write_parquet(tmp_path / "night.parquet")
    output = run("score", tmp_path / "night.parquet", "--model", model, "--out", tmp_path / "run").stdout
    assert output.startswith("Hold 1 of 4 lots, measure 1, review 1.")
    assert "warp measured out of spec" in " ".join(output.split())


def test_a_lot_that_is_surely_out_of_spec_is_held_until_measurements_clear_it(tight, tmp_path):
    line = simulate(12, seed=9, first_lot=300)
    folders = {"model": tight, "out": tmp_path / "run", "history": tmp_path / "history"}
    held = score(line.logs.drop(TARGETS), **folders).lots().filter(action="hold")
    assert held["out_as_measured"].list.len().max() == 0
    fine = line.logs.select(*IDS, **dict.fromkeys(SITE_NAMES, 775.0), bow=0.0, warp=15.0)
    lots = score([], metrology=fine.filter(lot_id=held["lot"][0]), **folders | {"out": tmp_path / "b"}).lots()
    assert lots.filter(lot=held["lot"][0]).select("action", "expected_out").row(0) == ("review", 0)


def test_a_late_result_that_confirms_a_predicted_failure_holds_the_lot(tight, tmp_path):
    logs = simulate(80, seed=9, first_lot=300).logs.drop(TARGETS)
    folders = {"model": tight, "history": tmp_path / "history"}
    first = score(logs, out=tmp_path / "a", **folders)
    wafers = first.wafers().join(first.lots().filter(action="measure"), "lot", how="semi")
    wafer = wafers.filter(pl.col("reasons") == ["out_of_spec:thickness"]).head(1)
    result = wafer.select(lot_id="lot", wafer_id="wafer", **{site: f"pred_{site}" for site in SITE_NAMES})
    lots = score([], metrology=result, out=tmp_path / "b", **folders).lots().filter(lot=wafer["lot"].item())
    assert lots.select("action", "out_as_measured").row(0) == ("hold", ["thickness"])


def test_one_measured_site_does_not_settle_a_wafer_that_is_near_its_spec(tight, logs, tmp_path):
    wafers = score(logs, tight, tmp_path / "run").wafers()
    wafer = wafers.filter(pl.col("reasons") == ["near_spec:thickness"]).sort("risk").tail(1)
    ids = wafer.select(lot_id="lot", wafer_id="wafer")
    result = ids.hstack(wafer.select(thk_02="pred_thk_02", bow="pred_bow", warp="pred_warp"))
    after = score(logs.join(ids, IDS), tight, tmp_path / "run", metrology=result, capacity=1)
    assert after.lots()["action"].item() == "measure"
    assert pl.read_csv(after.out / "measure_next.csv").height == 1


def test_a_hold_outlasts_a_switch_to_a_model_with_one_more_measurement(tight, past, tmp_path):
    profile = quick_profile(["thickness"])
    profile["measurements"]["thickness"]["spec"] = TIGHT["thickness"]
    hcm_monitor.train(past, profile=profile, model=tmp_path / "old")
    logs = simulate(12, seed=9, first_lot=300).logs.drop(TARGETS)
    wafers = score(logs, tmp_path / "old", tmp_path / "a", history=tmp_path / "history").wafers()
    lot = wafers.sort("risk")["lot"][-1]
    sound = wafers.filter(lot=lot).sort("risk").head(1).select(lot_id="lot", wafer_id="wafer", warp=15.0)
    new = logs.filter(lot_id=lot).head(1).with_columns(wafer_id=pl.lit("26"))
    lots = score(new, tight, tmp_path / "b", metrology=sound, history=tmp_path / "history").lots()
    assert lots.filter(lot=lot)["action"].item() == "hold"


def test_a_tighter_spec_is_no_proof_that_past_risks_were_too_low(model, tight, tmp_path):
    folders = {"history": tmp_path / "history", "out": tmp_path / "run"}
    score(simulate(40, seed=9, first_lot=300).logs, model, **folders)
    check = score(simulate(1, seed=9, first_lot=340).logs, tight, **folders).record.risk.check
    assert check.wafers > 300
    assert not check.is_alarming


def test_the_card_calls_a_model_of_noise_not_useful(tmp_path):
    logs = one_input(lambda rng, x: {"y": rng.normal(size=len(x))}, 400, 0)
    profile = {"columns": {"wafer": "wafer"}, "inputs": "x", "measurements": {"y": {"columns": "y"}}}
    result = hcm_monitor.train(logs, profile=profile | {"training": {"steps": 100}}, model=tmp_path / "m")
    assert "Not useful: y" in result.card.read_text("utf-8")

"""What the pages say, and above all that they never give a false all clear."""

import re
import shutil
from dataclasses import replace

import polars as pl
import polars.selectors as cs
import pytest
from page_text import text_of
from report_fixtures import (
    BAD_CLASS,
    BAD_CONTEXT,
    BAD_INPUT,
    BAD_LOT,
    backtest,
    edited,
    logs,
    night,
    profile,
    quiet,
    score,
)

import hcm_monitor
from hcm_monitor.model.saved import load_model
from hcm_monitor.reports.model_pages import write_card
from hcm_monitor.storage.documents import read_json


@pytest.fixture
def base(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def test_the_page_opens_with_the_verdict_and_lists_lots_worst_first(base):
    text = text_of(night(base) / "report.html")
    lots = pl.read_parquet(night(base) / "lots.parquet").filter(status="flagged")["lot"]
    assert text.startswith(f"Hold 1 of 12 lots, measure {len(lots) - 1}")
    assert text.index("Stop these lots") < text.index("L00108 1 of 25 wafers") < text.index("These lots need")
    assert lots.to_list() == sorted(
        lots, key=lambda lot: re.search(rf"{re.escape(lot)} \d+ of 25", text).start()
    )


def test_a_flag_is_explained_in_units_rounded_to_what_can_be_resolved(base):
    text = text_of(night(base) / "report.html")
    assert (
        "Wafer 03 measured 781.23 µm at thk_07, 3.23 µm above the upper limit. The spec is 772 to 778 µm."
        in text
    )
    assert f"On 25 of 25 wafers, {BAD_INPUT} is " in text
    assert "dsp_coolant_setpoint is 16.12 °C, against its usual 14.62" in text
    assert "no proof of the cause" in text


def test_an_unmeasured_wafer_near_or_past_its_spec_is_called_predicted(base, tmp_path):
    model, settings = shutil.copytree(backtest(base) / "model", tmp_path / "model"), profile()
    settings["measurements"]["bow"]["spec"] = {"upper": 2}
    card = hcm_monitor.calibrate(logs(20, 300), model=model, profile=settings).card
    assert "from separate logs" in text_of(card)
    text = text_of(hcm_monitor.score(logs(4, 100, measured=0), model=model, out=tmp_path / "run").report)
    for reason, side in {"predicted out of spec": "above", "near its spec limit": "below"}.items():
        assert re.search(
            rf"bow {reason}, on \d+ wafers?\. Wafer \d+ is predicted at \S+ µm, \S+ µm {side} the upper"
            r" limit\. The spec is at most 2 µm\. It probably lies within \S+ to \S+ µm\. Its risk",
            text,
        )
    assert "bow measured out of spec" not in text and "earlier verdict" not in text


def test_the_list_to_measure_shows_names_without_excels_apostrophe(base):
    assert "'=L" in (night(base) / "measure_next.csv").read_text(encoding="utf-8-sig")
    text = text_of(night(base) / "report.html")
    assert BAD_LOT in text[text.index("most worth") : text.index("These lots need")]
    assert "'=L" not in text


def test_each_products_tolerance_is_named(base):
    text = text_of(night(base) / "report.html")
    assert f"allowed error: by {BAD_CONTEXT}. P1: 3 µm; others: 4 µm" in text


def test_a_class_gets_its_mistake_rate_and_a_confusion_table(base):
    text = text_of(night(base) / "report.html")
    assert "Mistake rate against u(x)" in text
    assert BAD_CLASS in text[text.index("Measured class (rows)") :]
    assert "No class of grade is set to be rejected" in text


def test_the_report_comes_from_the_run_folder_alone_and_never_names_it(base, tmp_path):
    moved = shutil.copytree(night(base), tmp_path / ".run [1]")
    page = hcm_monitor.report(moved, out=tmp_path / "again.html")
    assert page.read_bytes() == (night(base) / "report.html").read_bytes()
    assert "draft" not in text_of(page)


def test_a_damaged_table_is_named(base, tmp_path):
    run = shutil.copytree(night(base), tmp_path / "run")
    (run / "wafers.parquet").write_bytes(b"PAR1")
    with pytest.raises(hcm_monitor.HcmError, match=r"wafers\.parquet"):
        hcm_monitor.report(run)


def test_nothing_flagged_is_not_called_good(base):
    text = text_of(quiet(base) / "report.html")
    assert text.startswith("Nothing flagged in")
    assert "An unflagged wafer can still be out of spec" in text
    assert f"Not checked against a spec: bow on {BAD_CONTEXT} P2" in text
    assert "were off by more than the allowed error" in text


def test_a_model_in_doubt_is_in_the_verdict_of_a_quiet_night_and_never_called_healthy(base, tmp_path):
    def edit(summary):
        summary["health"] |= {"verdict": "retrain", "findings": ["Something is off."]}
        summary["logs"]["notes"] = ["A note on reading."]

    text = text_of(edited(quiet(base), tmp_path / "run", edit))
    assert text.startswith("Nothing flagged in 10 lots, but the model needs retraining")
    assert "Something is off." in text and "A note on reading." in text
    assert "The model: needs retraining" in text


def test_the_warning_about_u_is_on_the_card_once_and_not_in_a_report(base):
    warning = "does not tell large errors of"
    assert text_of(backtest(base) / "model/card.html").count(warning) == 1
    assert warning not in text_of(quiet(base) / "report.html")


def test_a_large_error_counts_against_the_model_even_though_measuring_it_flagged_the_wafer(base):
    table = pl.read_parquet(quiet(base) / "wafers.parquet").drop_nulls("error_thickness").head(5)
    names = {"left_on": ["lot_id", "wafer_id"], "right_on": ["lot", "wafer"]}
    healthy = logs(12, 100, measured=0.3).join(table, how="semi", **names)
    run = score(
        base, healthy.with_columns(cs.starts_with("thk_") + 900)
    )  # too far off for the tracker to follow
    assert "thickness: 5 of 5 measured wafers (100%)" in text_of(run / "report.html")


def test_measurements_that_come_a_night_late_count_as_if_they_had_come_at_once(base, tmp_path):
    table = logs(12, 100, measured=0.3)
    is_off = pl.col("bow").is_not_null().cum_sum() <= 4
    table = table.with_columns(cs.starts_with("thk_") + pl.when(is_off).then(900).otherwise(0))
    results = table.select("lot_id", "wafer_id", cs.starts_with("thk_"), "bow", "warp", "grade")
    at_once = score(base, table)
    score(base, table.drop(results.columns[2:]), history=tmp_path / "history")
    late = score(base, table.clear(), metrology=results, history=tmp_path / "history")

    expected, found = (read_json(run / "summary.json", "run") for run in (at_once, late))
    misses = expected["metrics"]["thickness"]["misses"]
    assert misses["over_tolerance"] == 4
    assert misses["trusted"] > 5 * found["counts"]["updated"]
    late_misses = found["metrics"]["thickness"]["misses"]
    assert late_misses == pytest.approx(misses, rel=0.05)  # results that come at once also move u
    late_bow, bow = found["metrics"]["bow"], expected["metrics"]["bow"]
    assert late_bow["wafers"] == bow["wafers"]
    assert bow["error"] < late_bow["error"] < 1.3 * bow["error"]  # and they correct the predictions
    measured = expected["counts"]["measured"]
    assert (found["counts"]["measured"], found["counts"]["measured_late"]) == (measured, measured)
    text = text_of(late / "report.html")
    assert f"thickness: 4 of {late_misses['trusted']} measured wafers" in text
    assert f"{measured} measured ({measured} from earlier runs)" in text


def test_an_empty_night_says_that_nothing_was_checked(base):
    text = text_of(score(base, logs(1).clear()) / "report.html")
    assert text.startswith("No new wafers: nothing was checked")
    assert "healthy" not in text
    assert "Nothing flagged" not in text


def test_a_night_that_could_not_be_scored_says_so_and_why(base):
    blank = logs(2, 100).with_columns(cs.starts_with("dsp_", "incoming_") * None)
    text = text_of(score(base, blank) / "report.html")
    assert text.startswith("Could not score 50 of 50 wafers")
    assert "no input has a reading" in text


def test_a_late_measurement_brings_its_wafer_back(base, tmp_path):
    table = logs(2, 200, measured=0)
    score(base, table, history=tmp_path / "history")
    late = pl.when(pl.col("lot_id").eq("L00201") & pl.col("wafer_id").eq("07")).then(99.0)
    text = text_of(score(base, table.with_columns(warp=late), history=tmp_path / "history") / "report.html")
    assert "L00201 The verdict on wafer 07 changed from “unflagged” to “warp" in text
    assert "Lot L00201 hold 25 wafers" in text


def test_health_figures_are_called_biased_unless_weighted(base, tmp_path):
    def weigh(summary):
        for found in summary["health"]["measurements"].values():
            found["weighted"] = True

    assert "the whole line may differ" in text_of(night(base) / "report.html")
    assert "the whole line may differ" not in text_of(edited(night(base), tmp_path / "run", weigh))


def test_the_card_gains_its_thresholds_with_calibration(base, tmp_path):
    model = shutil.copytree(backtest(base) / "model", tmp_path / "model")
    calibrated, trained = text_of(model / "card.html"), text_of(write_card(load_model(model), None))
    assert all("500 wafers" in text and "The inputs that matter" in text for text in (calibrated, trained))
    assert "0.9 µm (allowed error)" in calibrated
    assert "Limits for flags not set" in trained
    assert "Limits for flags not set" not in calibrated


def test_the_card_of_a_model_that_cannot_predict_says_so_first(base, tmp_path):
    stored = load_model(shutil.copytree(backtest(base) / "model", tmp_path / "model"))
    quality = stored.training.quality
    for name, found in quality.items():
        quality[name] = replace(
            found, verdict=replace(found.verdict, use="none" if name == "bow" else "skip")
        )
    stored.training.wild.append({"lot": "L7", "wafer": "02", "measurement": "bow", "value": 4000.0})
    text = text_of(write_card(stored, None))
    assert text.startswith("Not useful: bow")
    assert "L7 02 bow 4,000" in text

"""What later measurements change: the verdicts on earlier wafers, and the trust in a new state."""

import polars as pl
import pytest
from lines import IDS, TARGETS

from hcm_monitor.sample.line import SITE_NAMES, simulate

SAMPLED = pl.col("wafer_id").is_in(["03", "13", "23"])


def measured(line, rows=True, shift=0):
    return line.truth.with_columns(pl.col(SITE_NAMES) + shift).filter(SAMPLED, rows).select(*IDS, *TARGETS)


def test_a_late_result_revises_its_lot_and_the_first_prediction_stays_on_record(fab):
    line = simulate(8, seed=1, first_lot=60)
    fab.put("logs/a", line.logs.drop(TARGETS))
    first = fab.score().wafers()
    fab.put("metrology/a", measured(line, shift=5 * (pl.col("lot_id") == "L00063")))
    result = fab.score(report=True)

    bad = result.wafers().filter(lot="L00063")
    assert bad.height == 25
    assert bad["updated"].all()
    assert bad["reasons"].list.contains("out_of_spec:thickness").all()
    assert result.lots().filter(lot="L00063")["flagged_wafers"].item() == 25
    assert fab.issued()["pred_thk_01"].to_list() == first["pred_thk_01"].to_list()
    revisions = fab.table("history/runs/*/revisions.parquet").filter(lot="L00063")
    assert revisions.select("run", "revised_in").unique().rows() == [(1, 2)]
    assert revisions["shift_thickness"].mean() == pytest.approx(5, abs=0.5)

    # The revision stands: a result that confirms it is no surprise, and clears no wafer.
    one_more = line.truth.filter(lot_id="L00063", wafer_id="07").with_columns(pl.col(SITE_NAMES) + 5)
    fab.put("metrology/b", one_more.select(*IDS, *TARGETS))
    result = fab.score()
    assert result.wafers().filter(lot="L00063", status="unflagged").is_empty()
    assert result.record.metrics["thickness"].error < 1


def test_a_late_result_revises_the_tools_unmeasured_lots_but_not_other_tools(fab):
    line = simulate(16, seed=1, first_lot=60)
    fab.put("logs/a", line.logs.drop(TARGETS))
    fab.score()
    stepped = (pl.col("tool") == "DSP-1") & (pl.col("lot_id") >= "L00065")
    fab.put("metrology/a", measured(line, pl.col("lot_id") != "L00073", shift=5 * stepped))
    out = fab.score().wafers().filter(pl.col("reasons").list.contains("out_of_spec:thickness"))
    assert dict(out.group_by("lot").len().iter_rows()) == {"L00065": 25, "L00069": 25, "L00073": 25}


def test_reworking_the_sampled_wafers_does_not_clear_the_rest_of_a_bad_lot(fab):
    line = simulate(8, seed=1, first_lot=60)
    is_bad = pl.col("lot_id") == "L00063"
    fab.put("logs/a", line.logs.drop(TARGETS).join(measured(line, shift=5 * is_bad), IDS, how="left"))
    fab.score()
    again = line.logs.drop(TARGETS).join(measured(line, is_bad), IDS)
    fab.put("logs/b", again.with_columns(pl.col("processed_at") + pl.duration(hours=20)))
    result = fab.score()
    assert result.lots().filter(lot="L00063")["flagged_wafers"].item() >= 22
    reworked = result.wafers().filter(lot="L00063")
    assert set(reworked["wafer"]) == {"03", "13", "23"}
    assert reworked["shift_thickness"].abs().max() < 0.5


def test_a_lot_that_a_late_result_flags_is_first_on_the_list_to_measure(fab):
    line = simulate(8, seed=1, first_lot=60)
    fab.put("logs/a", line.logs.drop(TARGETS))
    fab.score()
    fab.put("metrology/a", measured(line, shift=5 * (pl.col("lot_id") == "L00063")))
    fab.put("logs/b", simulate(4, seed=1, first_lot=68).logs.drop(TARGETS))
    assert pl.read_csv(fab.score(capacity=4).out / "measure_next.csv")["lot"][0] == "L00063"


def test_late_results_from_a_healthy_line_bring_few_wafers_back(fab):
    line = simulate(20, seed=1, first_lot=60)
    fab.put("logs/a", line.logs.drop(TARGETS))
    fab.score()
    fab.put("metrology/a", measured(line))
    assert fab.score().record.counts.updated <= 5


NEW_STATES = {
    "a new tool": pl.lit("DSP-5").alias("tool"),
    "a constant that moved": pl.col("dsp_coolant_setpoint") + 1,
    "a sensor with an offset": pl.col("dsp_rinse_flow") + 2.5,
}


def unfamiliar_share(fab, night, state, shift=0, is_measured=True):
    line = simulate(6, seed=1, first_lot=60 + 20 * night)
    fab.put(f"logs/{night}", line.logs.drop(TARGETS).with_columns(state))
    if is_measured:
        fab.put(f"metrology/{night}", measured(line, shift=shift))
    new = fab.score().wafers().filter(~pl.col("updated"))
    return new["reasons"].list.contains("unfamiliar").mean()


@pytest.mark.parametrize("state", NEW_STATES)
def test_a_state_that_measures_fine_is_trusted_and_a_further_change_is_not(fab, state):
    assert unfamiliar_share(fab, -1, NEW_STATES[state], is_measured=False) == 1
    assert 0.3 < unfamiliar_share(fab, 0, NEW_STATES[state]) < 0.5  # the first two lots of six
    assert unfamiliar_share(fab, 1, NEW_STATES[state], is_measured=False) < 0.1
    for night, further in enumerate([pl.col("dsp_coolant_setpoint") + 3, pl.col("dsp_rinse_flow") + 8], 2):
        assert unfamiliar_share(fab, night, [NEW_STATES["a new tool"], further], is_measured=False) == 1


def test_trust_in_a_constants_new_value_covers_those_on_the_way_to_it_and_no_others(fab):
    constant = pl.col("dsp_coolant_setpoint")
    unfamiliar_share(fab, 0, constant + 1)
    assert unfamiliar_share(fab, 1, constant + 0.5, is_measured=False) < 0.1
    assert unfamiliar_share(fab, 2, constant + 1.2, is_measured=False) == 1
    assert unfamiliar_share(fab, 3, constant - 0.5, is_measured=False) == 1


def test_a_state_whose_wafers_are_all_well_off_earns_no_trust_though_few_are_mispredicted(fab):
    line = simulate(6, seed=1, first_lot=60)
    fab.put("logs/a", line.logs.drop(TARGETS).with_columns(NEW_STATES["a new tool"]))
    issued = fab.score().wafers()
    sign = 1 - 2 * (pl.int_range(pl.len()) % 2)  # which no tracking can follow
    off = line.truth.with_columns(warp=issued["pred_warp"] + 0.7 * sign * issued["max_error_warp"])
    fab.put("metrology/a", off.filter(SAMPLED).select(*IDS, *TARGETS))
    assert "mispredicted:warp" not in fab.score().lots()["reasons"].explode()
    assert unfamiliar_share(fab, 1, NEW_STATES["a new tool"], is_measured=False) == 1


@pytest.mark.parametrize(("shift", "is_measured"), [(0, False), (5, True)])
def test_a_state_that_is_unmeasured_or_out_of_spec_earns_no_trust(fab, shift, is_measured):
    for night in range(3):
        assert unfamiliar_share(fab, night, NEW_STATES["a new tool"], shift, is_measured) == 1

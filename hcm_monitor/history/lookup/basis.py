"""On what a lot's last action rests, as an auditor asks it."""

import polars as pl

from hcm_monitor.calibration.changes import revisions_of
from hcm_monitor.history.lookup.known_line import line_on
from hcm_monitor.history.lookup.story_records import Basis
from hcm_monitor.history.runs import History
from hcm_monitor.profile.words import whole_spec
from hcm_monitor.scoring.ledger import WAFER_NUMBER, Entries
from hcm_monitor.scoring.window import HAS_RESULT


def basis_of(
    history: History, wafers: pl.DataFrame, entries: Entries, verdicts: pl.DataFrame
) -> Basis | None:
    """As of the verdict with which its last action began. `wafers` and `verdicts` are those of one lot."""
    if wafers.is_empty():
        return None
    action = pl.col("action")
    began = verdicts.filter(action.rle_id() == action.rle_id().max())["run"]
    run: int = max([*began.head(1), *wafers["run"]])  # a lot that spans runs is judged at its last wafer

    def as_then(rows: pl.DataFrame, column: str = "run") -> pl.DataFrame:
        own = rows.filter(pl.col(column) <= run).join(wafers, WAFER_NUMBER, how="semi", maintain_order="left")
        return own.unique(WAFER_NUMBER, keep="last", maintain_order=True)

    predictions = as_then(entries.predictions)
    models = pl.concat([predictions["model"], as_then(entries.revisions, "revised_in")["model"]])
    unmeasured = predictions.join(as_then(entries.measurements).filter(HAS_RESULT), WAFER_NUMBER, how="anti")
    risks = unmeasured.select(WAFER_NUMBER).join(as_then(entries.verdicts), WAFER_NUMBER)["risk"].drop_nulls()
    calibration = history.calibration(run)
    revision = revisions_of(calibration)[-1] if calibration else None
    measurements = line_on(history, run).profile.measurements if calibration else {}
    return Basis(
        run=run,
        day=history.night(run).day,
        models=models.unique(maintain_order=True).to_list(),
        calibrated_at=revision.at if revision else None,
        calibrated_by=revision.by if revision else "",
        specs={name: whole_spec(each) for name, each in measurements.items()},
        wafers=predictions.height,
        unmeasured_wafers=unmeasured.height,
        highest_risk=max(risks, default=None),
        expected_out=float(risks.sum()) if len(risks) else None,
    )

import polars as pl

import hcm_monitor
from hcm_monitor.model.saved import load_model
from hcm_monitor.profile.loading import load_profile
from hcm_monitor.table.columns import context_columns


def test_no_column_that_we_write_can_be_taken_by_a_context(model, night, tmp_path):
    hcm_monitor.score(night, model=model, out=tmp_path / "run", history=tmp_path / "history", report=False)
    tables = [
        *tmp_path.glob("run/[lw]*.parquet"),  # of lots and wafers; that of causes has no context columns
        *tmp_path.glob("history/runs/*/pred*"),
        model / "unseen.parquet",
    ]
    ours = {name for path in tables for name in pl.read_parquet_schema(path)} - {"tool", "product"}
    settings = load_model(model).model.profile.model_dump()
    del settings["measurements"]["bow"]["spec"]
    settings["columns"]["context"] = sorted(ours)
    assert len(ours) > 100
    assert ours.isdisjoint(context_columns(load_profile(settings)).values())

"""A large run folder, made by repeating a small one."""

import shutil

import polars as pl

from hcm_monitor.storage.documents import read_json, write_json
from hcm_monitor.storage.tables import write_frames


def repeated(run, folder, wafers, one_lot=False):
    """At least `wafers` wafers. Each copy of the run has its own lots and follows the one before."""
    shutil.copytree(run, folder)
    rows, lots = (pl.read_parquet(run / f"{name}.parquet") for name in ("wafers", "lots"))
    copies = pl.DataFrame({"copy": range(-(-wafers // rows.height))})
    lot = pl.lit(lots["lot"][0]) if one_lot else pl.format("{}-{}", "lot", "copy")
    later = pl.col("time") + pl.col("copy") * (rows["time"].max() - rows["time"].min())
    blocks = (some.join(rows, how="cross") for some in copies.iter_slices(max(1, 16_384 // rows.height)))
    write_frames(folder / "wafers.parquet", (b.with_columns(later, lot=lot).drop("copy") for b in blocks))
    if one_lot:
        lots = lots.head(1).with_columns(wafers=pl.lit(rows.height * copies.height, lots["wafers"].dtype))
    else:
        lots = lots.join(copies, how="cross").with_columns(lot=lot).drop("copy")
    lots.sort("severity", descending=True).write_parquet(folder / "lots.parquet")
    summary = read_json(folder / "summary.json", "run")
    summary["counts"] = {key: count * copies.height for key, count in summary["counts"].items()}
    write_json(folder / "summary.json", "run", summary)
    return folder

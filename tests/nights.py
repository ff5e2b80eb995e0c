"""A fab's folders and its nightly command, for tests that run several nights."""

import itertools

import polars as pl
from lines import IDS

import hcm_monitor


class Fab:
    """Growing folders of logs and metrology, and one unchanged nightly command."""

    def __init__(self, root, model):
        self.root, self.model, self.nights = root, model, itertools.count()
        for name in ("logs", "metrology"):
            (root / name).mkdir(parents=True)

    def put(self, name, table):
        path = self.root / f"{name}.parquet"
        path.parent.mkdir(exist_ok=True)
        table.write_parquet(path)

    def score(self, out=None, **options):
        out = self.root / "runs" / (out or str(next(self.nights)))
        folders = {name: self.root / name for name in ("history", "metrology")}
        return hcm_monitor.score(
            self.root / "logs", model=self.model, out=out, **{"report": False} | folders | options
        )

    def words(self, out):
        options = {"model": self.model, "out": self.root / "runs" / out, "history": self.root / "history"}
        return ["score", str(self.root / "logs"), "--no-report", *(f"--{k}={v}" for k, v in options.items())]

    def table(self, pattern):
        return pl.concat(map(pl.read_parquet, sorted(self.root.glob(pattern))), how="diagonal")

    def issued(self):
        return self.table("history/runs/*/predictions.parquet")

    def reported(self):
        return self.table("runs/[!.]*/wafers.parquet")


def result_of(logs, row, **values):
    return logs[row : row + 1].select(IDS).with_columns(**values)


def blind_spots(result):
    return {spot.kind: spot.text for spot in result.record.blind_spots}

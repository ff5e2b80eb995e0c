"""The catalogue of the search box, which says in which part each lot's view is. templates/views.js reads it.

A report holds a single part, and the site keeps many in files.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import polars as pl

from hcm_monitor.alerts.records import Incident
from hcm_monitor.history.latest import KnownLine
from hcm_monitor.profile.measurement import specs_in_words
from hcm_monitor.reports.display import packed
from hcm_monitor.wording import decimals_for


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    lots: pl.DataFrame  # `lot` and `part`, and the lists `wafers` and `places`, such as "tool DSP-1"
    actions: Mapping[str, str]  # of the open lots
    incidents: Iterable[Incident]
    pages: Mapping[str, str]  # other things to find, with their addresses
    reports: Mapping[int, str]  # by run
    elsewhere: str  # where to look for a lot that is not here

    def packed(self, line: KnownLine) -> str:
        headings = [
            {
                "name": name,
                "unit": each.unit,
                "specs": specs_in_words(each),
                "decimals": decimals_for(line.noise[name]),
            }
            for name, each in line.profile.measurements.items()
        ]
        incidents = {f"{each.id}: {each.title}": f"#incident={each.id}" for each in self.incidents}
        return packed(
            {
                "lots": self.lots.select("lot", "part", pl.col("wafers", "places").fill_null([])).rows(),
                "actions": self.actions,
                "pages": incidents | dict(self.pages),
                "reports": self.reports,
                "measurements": headings,
                "interval": f"{line.profile.calibration.coverage:.0%} range",
                "elsewhere": self.elsewhere,
            }
        )


def places(context: Mapping[str, str]) -> pl.Expr:
    """Aggregate a lot's rows into the list of its places. `context` maps each column to its name there."""
    lists = [
        pl.format("{} {}", pl.lit(name), column).drop_nulls().unique().sort().implode()
        for name, column in context.items()
    ]
    return (pl.concat_list(lists) if lists else pl.lit([], pl.List(pl.String))).alias("places")

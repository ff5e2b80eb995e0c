"""The table of the model's reasons for each lot's predictions, and the same in words."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.wording import counted, listed, rounded

RECENT = "recent measurements"  # the drift correction
REST = "all other causes"
UNEXPLAINED = "not explained by the model"  # measured less predicted
NO_PROOF = "These are the model's reasons for its prediction. They are no proof of the cause."
SELECTIONS = ("out of spec", "flagged", "all")  # a lot's wafers of the first kind that it has are explained

CAUSES = pl.Schema(
    {
        "lot": pl.String(),
        "time": pl.Datetime("us"),  # of the lot's first wafer
        "run": pl.Int64(),
        "measurement": pl.String(),
        "site": pl.String(),  # the one furthest out of spec, or nearest to that; null for the mean of all
        "selection": pl.String(),  # one of SELECTIONS
        "wafers": pl.List(pl.String),  # over which the row's figures are means
        "measured_out": pl.Int64(),  # how many of the selected wafers a gauge found out of spec
        "usual_prediction": pl.Float64(),
        "prediction": pl.Float64(),  # the usual one, plus every effect but that of UNEXPLAINED
        "cause": pl.String(),  # a context, the leading input of a group, RECENT, REST or UNEXPLAINED
        "together_with": pl.List(pl.String),  # the group's other inputs and trace signals
        "value": pl.Float64(),  # for UNEXPLAINED, as measured
        "usual": pl.Float64(),  # for UNEXPLAINED, as predicted
        "label": pl.String(),  # the value of a context
        "usual_label": pl.String(),
        "effect": pl.Float64(),  # of the whole group, in the measurement's unit
    }
)


@dataclass(frozen=True, kw_only=True)
class Cause:
    name: str
    note: str  # as in "together with motor_current"; may be empty
    value: str  # with its unit; empty for a cause that has none
    usual: str
    effect: float  # in the measurement's unit
    effect_text: str  # as in "+0.32 µm"


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Why one measurement of a lot is predicted as it is."""

    measurement: str
    site: str | None  # None for the mean of its sites
    selection: str  # one of SELECTIONS
    wafers: list[str]
    which: str  # as in "3 wafers predicted out of spec, at site thk_07"
    usual: str  # the prediction for the usual wafer, with its unit
    predicted: str  # for these wafers
    causes: list[Cause]  # the largest first, then REST. Their effects lead from `usual` to `predicted`
    unexplained: Cause | None  # None if no wafer was measured

    @property
    def main_reason(self) -> str:
        """Name the largest effect. Empty if that is of no input or context, and so no place to look."""
        first = max(filter(None, [*self.causes, self.unexplained]), key=lambda cause: abs(cause.effect))
        if first.name in (RECENT, REST, UNEXPLAINED):
            return ""
        effect = f"The model puts its effect on {self.measurement} at {first.effect_text}"
        return f"{first.name} is {first.value}, against its usual {first.usual}. {effect}"


def causes_in_words(
    rows: list[dict[str, Any]], profile: Profile, noise: Mapping[str, float], only_failures: bool = False
) -> list[Explanation]:
    """Describe the latest run among one lot's rows of CAUSES, with what is out of spec first.

    `noise` has each measurement's usual error, which sets the decimals.
    """
    latest = max((row["run"] for row in rows), default=0)
    by_name = defaultdict(list)
    for row in rows:
        if row["run"] == latest and (row["selection"] == "out of spec" or not only_failures):
            by_name[row["measurement"]].append(row)
    found = [
        _explanation(by_name[name], profile, noise[name]) for name in profile.measurements if name in by_name
    ]
    return sorted(found, key=lambda each: SELECTIONS.index(each.selection))


def mean_causes(rows: pl.DataFrame, profile: Profile, noise: float) -> Explanation:
    """Average one measurement's rows over some lots, each at its own site.

    A cause goes to REST if fewer than half of them have it, or if its effect is lost in the noise.
    """
    lots = rows.unique("lot", maintain_order=True)
    by_cause = rows.group_by("cause", maintain_order=True).agg(
        pl.col("value", "usual", "effect").mean(),
        pl.first("measurement", "site", "selection", "measured_out", "together_with", "usual_label"),
        pl.col("wafers").explode(),
        label=pl.col("label").drop_nulls().unique().sort().str.join(", "),
        share=pl.len() / lots.height,
    )
    means = by_cause.filter(~pl.col("cause").is_in([REST, UNEXPLAINED]), pl.col("share") >= 0.5)
    common = means.with_columns(pl.col("effect") * pl.col("share")).filter(pl.col("effect").abs() > noise / 2)
    about = lots.select(pl.mean("usual_prediction", "prediction"))
    effect = about["prediction"] - about["usual_prediction"] - common["effect"].sum()
    parts = [
        common.sort(pl.col("effect").abs(), descending=True),
        by_cause.filter(cause=REST).with_columns(effect=effect.item()),
        by_cause.filter(cause=UNEXPLAINED),
    ]
    found = _explanation(pl.concat(parts).join(about, how="cross").to_dicts(), profile, noise)
    which = f"the mean of {counted(lots.height, 'lot')}, each with its flagged wafers or else with all"
    return replace(found, site=None, wafers=[], which=which)


def _explanation(rows: list[dict[str, Any]], profile: Profile, noise: float) -> Explanation:
    first = rows[0]
    unit = profile.measurements[first["measurement"]].unit
    causes = [_cause(row, profile, noise, unit) for row in rows]
    unexplained = causes.pop() if causes[-1].name == UNEXPLAINED else None
    count = len(first["wafers"])
    how = {0: "predicted", count: "measured"}.get(first["measured_out"], "measured or predicted")
    which = {
        "out of spec": f"{counted(count, 'wafer')} {how} out of spec",
        "flagged": counted(count, "flagged wafer"),
        "all": f"the whole lot of {counted(count, 'wafer')}",
    }[first["selection"]]
    return Explanation(
        measurement=first["measurement"],
        site=first["site"],
        selection=first["selection"],
        wafers=first["wafers"],
        which=f"{which}, at site {first['site']}" if first["site"] else which,
        usual=rounded(first["usual_prediction"], noise, unit),
        predicted=rounded(first["prediction"], noise, unit),
        causes=causes,
        unexplained=unexplained,
    )


def _cause(row: dict[str, Any], profile: Profile, noise: float, unit: str) -> Cause:
    name = row["cause"]
    note = f"together with {listed(row['together_with'], 3)}" if row["together_with"] else ""
    value = row["label"] or ""
    usual = row["usual_label"] or ""
    if name == RECENT and abs(row["effect"]) > noise:
        note = f"similar wafers measured {'higher' if row['effect'] > 0 else 'lower'} than the model expected"
    elif name == UNEXPLAINED:
        note = f"on {counted(len(row['wafers']), 'measured wafer')}"
        value = f"measured {rounded(row['value'], noise, unit)}"
        usual = f"predicted {rounded(row['usual'], noise, unit)}"
    elif row["usual"] is not None:
        own_unit = unit_of_input(profile, name)
        step = max(abs((row["value"] or 0) - row["usual"]), abs(row["usual"]) / 1000)
        value = "no reading" if row["value"] is None else rounded(row["value"], step, own_unit)
        usual = rounded(row["usual"], step, own_unit)
    text = rounded(row["effect"], noise, unit, sign="+")
    return Cause(name=name, note=note, value=value, usual=usual, effect=row["effect"], effect_text=text)

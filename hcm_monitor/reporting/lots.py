"""The flagged lots, worst first: a line for each, and the evidence for the worst."""

from collections import defaultdict
from typing import Any

import polars as pl

from hcm_monitor.profile import Profile
from hcm_monitor.reporting import evidence as findings
from hcm_monitor.reporting import slots
from hcm_monitor.reporting.display import some, worst_first
from hcm_monitor.reporting.excerpt import MOST_FLAGGED, Run
from hcm_monitor.reporting.wafer_map import wafer_maps
from hcm_monitor.table.columns import context_columns

MOST_CHARTS, MOST_FINDINGS, MOST_SUGGESTED = 6, 8, 3
_CHOICES = {
    "novelty": "unusual inputs",
    "uncertainty": "high u(x) for {}",
    "spec_risk": "{} closest to a spec limit",
    "bad_data": "could not be scored",
    "random": "random check of the model",
}


def lot_lines(run: Run) -> list[dict[str, Any]]:
    context = context_columns(run.profile).values()
    kept = ("lot", "status", "reasons", "wafers", "flagged_wafers", "unscored_wafers", "measured_wafers")
    return [
        {key: lot[key] for key in (*kept, "first_time")} | {"context": [lot[name] for name in context]}
        for lot in run.lots.iter_rows(named=True)
    ]


def measure_next(chosen: pl.DataFrame) -> list[dict[str, Any]]:
    """The chosen wafers by lot and reason, in the order of their best rank."""
    groups = defaultdict(list)
    for lot, wafer, reason in chosen.iter_rows():
        kind, _, name = reason.partition(":")
        groups[lot, _CHOICES.get(kind, kind).format(name)].append(wafer)
    return [
        {"lot": lot, "why": why, "wafers": wafers, "random": why == _CHOICES["random"]}
        for (lot, why), wafers in groups.items()
    ]


def _measured(profile: Profile, name: str) -> pl.Expr:
    return pl.any_horizontal(pl.col(f"measured_{site}").is_not_null() for site in profile.targets(name))


def _slots(run: Run) -> dict[str, list[dict[str, Any]]]:
    """Per lot: its wafers, each with the names of the measurements that it has."""
    names = run.profile.measurements
    has = pl.concat_list(pl.when(_measured(run.profile, name)).then(pl.lit(name)) for name in names)
    kept = ("lot", "wafer", "status", "reasons", "severity", "updated", "note", "unusual_inputs", "raises_u")
    by_lot = defaultdict(list)
    for wafer in run.wafers.select(*kept, measured=has.list.drop_nulls()).iter_rows(named=True):
        by_lot[wafer["lot"]].append(wafer)
    return by_lot


def _is_open(wafer: dict[str, Any]) -> bool:
    """Whether a measurement could still settle one of its flags."""
    about = (reason.partition(":")[2] for reason in wafer["reasons"])
    return any(name not in wafer["measured"] if name else not wafer["measured"] for name in about)


def _named(wafers: list[str], most: int = MOST_SUGGESTED) -> str:
    return f"wafer{'s' * (len(wafers) > 1)} {some(wafers, most)}"


def _is_measured_out(wafer: dict[str, Any]) -> bool:
    return any(f"out_of_spec:{name}" in wafer["reasons"] for name in wafer["measured"])


def _action(flagged: list[dict[str, Any]], chosen: list[str] | None) -> str:
    """`chosen` holds the lot's wafers in measure_next.csv, if there is one."""
    out = [wafer["wafer"] for wafer in flagged if _is_measured_out(wafer)]
    steps = [f"Review {_named(out)}."] * bool(out)
    still_open = [w["wafer"] for w in sorted(flagged, key=lambda w: -w["severity"]) if _is_open(w)]
    if picks := [wafer for wafer in chosen or [] if wafer in still_open]:
        steps.append(f"Measure {_named(picks, 6)}.")
    elif still_open:
        extra = "" if chosen is None else " if capacity allows"
        steps.append(f"Measure {_named(sorted(still_open[:MOST_SUGGESTED]))}{extra}.")
    if any(wafer["status"] == "unscored" for wafer in flagged):
        steps.append("Check its logs.")
    if flagged and not steps:
        steps.append(f"Review {_named([wafer['wafer'] for wafer in flagged])}, already measured.")
    return " ".join(steps) or "See the report of the night that flagged it."


def _lead(wafers: list[dict[str, Any]], unusual: list[findings.Hint]) -> str:
    """The one hint that fits on the lot's line."""
    notes = [wafer["note"] for wafer in wafers if wafer["note"]]
    if unusual and (not notes or notes[0].startswith(unusual[0].input)):
        first = unusual[0]
        if first.remark.startswith("in range"):
            return f"{some([hint.input for hint in unusual])}: at odds with other inputs"
        return f"{first.input} at {first.value}, usually {first.usual}"
    return notes[0] if notes else ""


def _maps(wafers: pl.DataFrame, run: Run, names: list[str]) -> dict[str, Any] | None:
    """Of the first measurement that has coordinates, on the flagged wafer that shows most."""
    for name in (name for name in names if run.profile.measurements[name].sites):
        about = pl.col("reasons").list.eval(pl.element().str.ends_with(f":{name}")).list.any()
        order = [
            about,
            pl.col("status") == "flagged",
            pl.col(f"error_{name}").fill_null(-1),
            pl.col("severity"),
        ]
        wafer = wafers.sort(order, descending=True, maintain_order=True).head(1)
        noise = run.summary["calibration"]["measurements"][name]["quality"]["error"]
        if maps := wafer_maps(wafer, run.profile, name, noise):
            unit = run.profile.measurements[name].unit
            return {"name": name, "unit": unit, "wafer": wafer["wafer"][0], "maps": maps}
    return None


def _detail(run: Run, lot: dict[str, Any], wafers: pl.DataFrame) -> dict[str, Any]:
    profile, reasons, found = run.profile, worst_first(lot["reasons"]), []
    for reason in reasons[:MOST_FINDINGS]:
        mine = wafers.filter(wafers["reasons"].list.contains(reason))
        text = findings.finding(reason, mine, profile, run.summary["calibration"]) if mine.height else ""
        found.append({"reason": reason, "wafers": mine.height, "text": text})
    named = [reason.partition(":")[2] for reason in reasons if ":" in reason]
    names, charts = list(dict.fromkeys([*named, *profile.measurements])), []
    for name in names[:MOST_CHARTS]:
        is_class = profile.measurements[name].kind == "class"
        if not is_class and (chart := slots.against_spec(wafers, profile, name)):
            charts.append(chart)
        if f"uncertain:{name}" in reasons or (is_class and wafers[f"u_{name}"].count()):
            charts.append(slots.against_threshold(wafers, profile, name))
    return {
        "findings": found,
        "more_reasons": reasons[MOST_FINDINGS:],
        "charts": charts[:MOST_CHARTS],
        "capped": len(charts) > MOST_CHARTS or len(names) > MOST_CHARTS,
        "map": _maps(wafers, run, names),
    }


def _most_detailed(profile: Profile) -> int:
    """Many measurements take the room, in a page that must stay under 1 MB."""
    return 20 if len(profile.measurements) <= 4 else 8


def flagged_lots(run: Run, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_lot, found, chosen = _slots(run), list[dict[str, Any]](), defaultdict(list)
    for lot, wafer, _ in [] if run.chosen is None else run.chosen.iter_rows():
        chosen[lot].append(wafer)
    for lot in [line for line in lines if line["status"] == "flagged"][:MOST_FLAGGED]:
        wafers, name = by_lot[lot["lot"]], lot["lot"]
        flagged = [wafer for wafer in wafers if wafer["reasons"]]
        unusual, raising = (findings.hints([w[k] for w in flagged]) for k in ("unusual_inputs", "raises_u"))
        detailed = len(found) < _most_detailed(run.profile) and wafers
        more = {
            "slots": wafers,
            "in_run": run.in_run[name],
            "action": _action(flagged, None if run.chosen is None else chosen[name]),
            "lead": _lead(flagged, unusual),
            "unusual": unusual,
            "raising": raising,
            "detail": _detail(run, lot, run.wafers.filter(run.wafers["lot"] == name)) if detailed else None,
        }
        found.append(lot | more)
    return found

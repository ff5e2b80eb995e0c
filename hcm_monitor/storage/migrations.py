"""Every step from an earlier stored format to today's.

A step works on plain JSON and imports nothing of ours, so that no later change can alter what it does.
Files are migrated in memory as they are read, and stay as they are on the disk.
"""

from collections.abc import Callable
from typing import Any

FORMAT_VERSION = 3
JsonObject = dict[str, Any]


def migrate(content: JsonObject, kind: str, version: int) -> JsonObject:
    """Bring a file's content from `version` to today's format, in place."""
    for old_version in range(version, FORMAT_VERSION + 1):
        if step := _STEPS.get((kind, old_version)):
            step(content)
    return content


def _model_from_1(model: JsonObject) -> None:
    for name, part in model.pop("parts").items():
        model[name] = _without_class_names(part)
    model["habits"] = None
    model["tracking"] = None
    model["derivations"] = {}
    model["baselines"] = {
        name: {"inputs": [], "values": [], "mean": target["mean"], "offsets": target["offsets"]}
        for name, target in model["targets"].items()
    }
    for head in model["network"]["heads"].values():
        head["side_centre"] = head.pop("clue_centre")
        head["side_spread"] = head.pop("clue_spread")
        head["mixed_classes"] = False


def _without_class_names(value: Any) -> Any:
    """Remove the tag in which format 1 wrapped each array, object and mapping."""
    match value:
        case {"array": key}:
            return key
        case {"fields": members} | {"items": members}:
            return {key: _without_class_names(member) for key, member in members.items()}
        case list():
            return [_without_class_names(member) for member in value]
    return value


def _run_from_1(summary: JsonObject) -> None:
    """Format 1 counted no late measurements, and kept the share of misses without the counts behind it."""
    summary["counts"] |= {"measured_late": 0, "waiting": 0}
    summary["blind_spots"] = []
    summary["lots_by_action"] = {}
    for metrics in summary["metrics"].values():
        if metrics is not None:
            metrics["misses"] = None


def _history_run_from_1(run: JsonObject) -> None:
    run["sizes"] = {}


def _model_from_2(model: JsonObject) -> None:
    logs = model["training"]["logs"]
    if "site or parameter not in the profile" in logs["set_aside"]:  # whose names were not kept
        logs["unread_columns"] = None


def _history_state_from_2(state: JsonObject) -> None:
    for case in state["cases"]:
        incident = case["incident"]
        is_one_new_value = incident["kind"] == "new_context" and incident["value"]
        case["values"] = [incident["value"]] if is_one_new_value else []


def _calibration_from_2(calibration: JsonObject) -> None:
    """Format 2 said "skip" without asking if the process is capable, and "ranking" of any u."""
    for limits in calibration["measurements"].values():
        quality = limits["quality"]
        use = (quality.get("verdict") or {}).get("use")
        if use == "skip" or (use == "ranking" and not quality["u_ranks_errors"]):
            quality["verdict"] = None


def _run_from_2(summary: JsonObject) -> None:
    _calibration_from_2(summary["calibration"])


def _history_state_from_3(state: JsonObject) -> None:
    """Release 0.3.0 wrote format 3 with `cases`, and counted runs where the logs had no times."""
    if "cases" not in state:
        return
    state["alerts"] = [_alert_from_case(case) for case in state.pop("cases")]
    untold = [text for _, text in state.pop("untold", [])]
    if runs := [alert["found_run"] for alert in state["alerts"] if alert["text"] in untold]:
        state["shown_run"] = min(runs) - 1
    results = {name: last | {"lots": 0} for name, last in state.pop("last_results").items()}
    state["last_heard"] = {"context": state.pop("last_seen"), "results": results}


def _alert_from_case(case: JsonObject) -> JsonObject:
    incident = case["incident"]
    alert: JsonObject = incident | case
    alert |= {
        "shown_as": "incident",
        "subjects": [incident["subject"]] if incident["subject"] else [],
        "values": case["values"] or ([incident["value"]] if incident["column"] else []),
        "rivals": [{"column": column, "value": value} for column, value in case["rivals"]],
        "opened_run": int(incident["id"][1:].partition("-")[0]),
        "found_run": case["last_run"],
        "holds_for": [case["holds_for"]] if case["holds_for"] else [],
    }
    if case["gap"]:
        is_event = case["gap"]["kind"] not in _LASTING_GAPS_OF_3
        alert |= case["gap"] | {"shown_as": "data_gap", "is_event": is_event}
    return alert


_LASTING_GAPS_OF_3 = ("blank_sensor", "frozen_sensor", "absent_column", "quiet_context", "quiet_metrology")

# By the kind of file and the version that the step starts from. A kind with no step did not change. A step
# from today's format is for what its earlier releases wrote, and leaves a newer file as it is.
_STEPS: dict[tuple[str, int], Callable[[JsonObject], None]] = {
    ("model", 1): _model_from_1,
    ("run", 1): _run_from_1,
    ("history run", 1): _history_run_from_1,
    ("model", 2): _model_from_2,
    ("history state", 2): _history_state_from_2,
    ("calibration", 2): _calibration_from_2,
    ("run", 2): _run_from_2,
    ("history state", 3): _history_state_from_3,
}

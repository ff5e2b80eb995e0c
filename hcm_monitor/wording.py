"""Numbers in words, alike in the terminal and in the reports."""

from collections.abc import Mapping


def counted(number: int, noun: str) -> str:
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def amount(value: float | None, unit: str = "") -> str:
    """Three significant figures, for errors and thresholds."""
    if value is None:
        return "-"
    digits = f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return f"{digits} {unit}".rstrip()


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"


def coefficient(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def but_blind(blind_spots: int) -> str:
    """The end of a verdict that raised no flag."""
    return "but there is a blind spot" if blind_spots == 1 else f"but there are {blind_spots:,} blind spots"


def what_to_do(lots_by_action: Mapping[str, int], lots: int) -> str:
    """As in "Hold 2 of 40 lots, measure 5, review 1". Empty if there is nothing to do."""
    steps = [f"{action} {count:,}" for action, count in lots_by_action.items() if count and action != "none"]
    if steps:
        steps[0] = f"{steps[0].capitalize()} of {counted(lots, 'lot')}"
    return ", ".join(steps)


def could_not_score(unscored: int, wafers: int, held_lots: int) -> str:
    """The lots to hold come even before that."""
    failure = f"Could not score {unscored:,} of {counted(wafers, 'wafer')}"
    return f"Hold {counted(held_lots, 'lot')}. {failure}" if held_lots else failure


def chance(risk: float) -> str:
    """Of a prediction, which is never certain."""
    if risk < 0.001:
        return "under 0.1%"
    return "over 99%" if risk > 0.99 else percent(risk)


def expected(wafers: float | None, unrated: int = 0) -> str:
    """A sum of risks, which leaves out `unrated` wafers."""
    if wafers is None or wafers < 0.1:
        return "unknown" if wafers is None or unrated else "under 0.1"
    number = f"{wafers:,.1f}" if wafers < 100 else f"{wafers:,.0f}"
    return f"at least {number}" if unrated else number

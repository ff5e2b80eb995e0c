"""Numbers in words, alike in the terminal and in the reports."""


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


def lots_needing_review(flagged: int, lots: int) -> str:
    verb = "needs" if flagged == 1 else "need"
    return f"{flagged:,} of {counted(lots, 'lot')} {verb} review"


def after_holds(held_lots: int | None, verdict: str) -> str:
    """The lots to hold come before anything else."""
    return f"Hold {counted(held_lots, 'lot')}. {verdict}" if held_lots else verdict


def chance(risk: float) -> str:
    """Of a prediction, which is never certain."""
    if risk < 0.001:
        return "under 0.1%"
    return "over 99%" if risk > 0.99 else percent(risk)


def expected(wafers: float | None) -> str:
    """A sum of risks."""
    if wafers is None:
        return "-"
    return "under 0.1" if wafers < 0.1 else f"{wafers:,.{1 if wafers < 100 else 0}f}"

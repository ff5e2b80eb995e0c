"""Numbers and reasons in words, alike in the terminal and in the reports."""

_REASONS = {
    "uncertain": "{} prediction uncertain",
    "unfamiliar": "unfamiliar inputs",
    "out_of_spec": "{} out of spec",
    "near_spec": "{} near its spec limit",
    "mispredicted": "{} far from its prediction",
    "bad_data": "could not be scored",
}


def reason_in_words(reason: str) -> str:
    kind, _, measurement = reason.partition(":")
    return _REASONS[kind].format(measurement)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def amount(value: float | None, unit: str = "") -> str:
    """Three significant figures, for errors and thresholds."""
    if value is None:
        return "-"
    return f"{value:,.0f} {unit}".rstrip() if abs(value) >= 999.5 else f"{value:.3g} {unit}".rstrip()


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"

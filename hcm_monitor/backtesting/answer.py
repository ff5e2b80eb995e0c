"""A backtest's answer to "how much metrology can we drop?", alike in the terminal and on its page."""

from dataclasses import dataclass

from hcm_monitor.backtesting.record import FEWEST_EVENTS, FEWEST_LOTS, Escapes, Match, Retraining
from hcm_monitor.wording import counted

_WAYS = {"random": "at random", "fixed_slots": "in fixed slots"}


@dataclass(frozen=True)
class Answer:
    title: str
    sentence: str
    proviso: str  # what is counted, if that is not bad wafers
    saves_metrology: bool  # on bad wafers, and beyond luck


def share_in_words(share: float) -> str:
    return f"{100 * share:.3g}%"


def answer_of(escapes: Escapes, today: float) -> Answer:
    match = escapes.match
    proviso = _proviso(escapes)
    if not today:
        sentence = (
            "With --measure-share 0 there is no sampling to match. Give the share that you measure today."
        )
        return Answer("Nothing to compare with", sentence, proviso, saves_metrology=False)
    if match is None:
        sentence = "Too few wafers had a large error to compare the ways of sampling. Replay a longer period."
        return Answer("Too few problems to judge the model by", sentence, proviso, saves_metrology=False)
    is_clear = match.high < today
    if proviso:
        title = "Too few bad wafers to say how much metrology can go"
    elif is_clear:
        title = f"Measuring {share_in_words(match.share)} would have done as well as {share_in_words(today)}"
    else:
        title = "The model's choice did not clearly save metrology"
    return Answer(title, _sentence(escapes, match, today), proviso, saves_metrology=is_clear and not proviso)


def _sentence(escapes: Escapes, match: Match, today: float) -> str:
    rows = {row.share: row for row in escapes.rows}
    theirs = rows[today].fixed_slots if match.today == "fixed_slots" else rows[today].random
    what = "out-of-spec wafers" if escapes.counted == "out_of_spec" else "wafers with a large error"
    low, share, high, usual = map(share_in_words, (match.low, match.share, match.high, today))
    spread = f"90% range: {low} to {high}" if low != high else "with 90% confidence"
    return (
        f"To match today's {usual} {_WAYS[match.today]}, the model's choice has to measure {share} "
        f"of the wafers ({spread}): of {escapes.wafers:,} {what}, "
        f"{rows[match.share].ours:,} would then escape, against {theirs:,g} today."
    )


def _proviso(escapes: Escapes) -> str:
    if escapes.counted == "out_of_spec":
        return ""
    if escapes.out_of_spec_wafers is None:
        cause = "The profile has no spec, so no wafer can be called bad."
    else:
        wafers = counted(escapes.out_of_spec_wafers, "wafer")
        lots = counted(escapes.out_of_spec_lots or 0, "lot")
        cause = f"Out of spec: {wafers} in {lots}, and it takes {FEWEST_EVENTS} in {FEWEST_LOTS} to judge by."
    return f"{cause} Counted instead are the model's own large errors, which are not bad wafers."


def schedule_in_words(retraining: Retraining) -> str:
    schedule = f"Retraining every {counted(retraining.every_days, 'day')}"
    if not retraining.attempts:
        return f"{schedule} never came due: the replay is too short."
    promoted = sum(attempt.promoted for attempt in retraining.attempts)
    done = f"{schedule} replaced the model in {promoted} of {counted(len(retraining.attempts), 'attempt')}."
    if retraining.comparison is None:
        return done
    return f"{done} The figures are from the first promotion on. {retraining.comparison.sentence}"

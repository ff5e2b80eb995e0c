"""A backtest's answer to "how few wafers can we measure?", alike in the terminal and on its page."""

from dataclasses import dataclass

from hcm_monitor.backtesting.record import Backtest, Escapes, PlanName, Retraining, Share
from hcm_monitor.wording import counted, percent, ppm

_FEWEST_BAD_WAFERS = 10  # from which the ways of sampling can be compared
_FEWEST_BAD_LOTS = 5
_SURE = 0.95
_NEARLY_ALL = 0.99

PLANS: dict[PlanName, str] = {
    "today": "Today: what you really measured",
    "target": "hcm-monitor, for the target",
    "guard_band": "Guard band, for the target",
    "fixed_slots": "Fixed slots, for the target",
    "guard_band_as_safe": "Guard band, with as few escapes as ours",
    "fixed_slots_as_few": "Fixed slots, measuring as few as we do",
    "capacity": "hcm-monitor, with a fixed capacity and no target",
}


@dataclass(frozen=True)
class Answer:
    title: str
    sentences: list[str]
    limits: list[str]  # what this backtest cannot tell
    saves_metrology: bool  # within the target, and beyond luck


def answer_of(backtest: Backtest) -> Answer:
    escapes = backtest.escapes
    limits = _of_sampled_history(backtest)
    if escapes is None:
        text = "The profile has no spec, so no wafer can be called bad. Give one, to see what can be saved."
        return Answer("No spec: only the predictions were tested", [text], limits, saves_metrology=False)

    ours = escapes.row("target")
    is_met = ours.ppm <= escapes.target_ppm
    target = ppm(escapes.target_ppm)
    theirs = f"a guard band needs {percent(escapes.guard_band.share)}"
    title = f"To keep escapes under {target}, measure {percent(ours.share)}; {theirs}"
    if not is_met:
        title = f"Measuring {percent(ours.share)} missed the target of {target}; {theirs} to do as well"
    bad = counted(escapes.bad_wafers, "out-of-spec wafer")
    sentences = [
        f"Of {bad}, {ours.escaped:,.0f} escaped: {ppm(ours.ppm)}.",
        f"The 90% range of our share is {_range(escapes.share)}, "
        f"and of the guard band's {_range(escapes.guard_band)}.",
    ]
    has_evidence = escapes.bad_wafers >= _FEWEST_BAD_WAFERS and escapes.bad_lots >= _FEWEST_BAD_LOTS
    if has_evidence:
        sentences.append(_comparison(escapes))
    else:
        limits.append(
            f"It takes {_FEWEST_BAD_WAFERS} bad wafers in {_FEWEST_BAD_LOTS} lots to compare "
            f"the ways of sampling, and there were {escapes.bad_wafers:,} in {escapes.bad_lots:,}."
        )
    if (slots := escapes.row("fixed_slots").share) < escapes.guard_band.share:
        sentences.append(f"Fixed slots do better than the guard band here, with {percent(slots)}.")
    if not backtest.has_stated_target:
        limits.append("No escape target was given, so this one was made up. Give yours with --escapes.")
    limits += backtest.cautions
    is_saving = has_evidence and is_met and escapes.chance_of_saving >= _SURE
    return Answer(title, sentences, limits, saves_metrology=is_saving)


def _range(share: Share) -> str:
    return f"{percent(share.low)} to {percent(share.high)}"


def _comparison(escapes: Escapes) -> str:
    if escapes.chance_of_saving >= _SURE:
        return "That is a clear saving over the guard band."
    if escapes.share.share > escapes.guard_band.share:
        return "On these lots the guard band, tuned in hindsight, measures less than we do."
    return "That is no clear saving over the guard band."


def _of_sampled_history(backtest: Backtest) -> list[str]:
    share = backtest.wafers / backtest.all_wafers
    if share >= _NEARLY_ALL:
        return []
    return [
        f"You measured {percent(share)} of the {counted(backtest.all_wafers, 'later wafer')}. "
        "Whether the others were good is not on record, so today's escapes are an estimate, and only "
        "measured wafers could be replayed. They stand for the whole line, so each share is of all wafers.",
        "That is wrong if you chose the wafers to measure by suspicion. Nor can such a history show a fault "
        "that your sample missed, or how much a result tells of the wafers next to it.",
    ]


def schedule_in_words(retraining: Retraining) -> str:
    schedule = f"Retraining every {counted(retraining.every_days, 'day')}"
    if not retraining.attempts:
        return f"{schedule} never came due: the replay is too short."
    promoted = sum(attempt.promoted for attempt in retraining.attempts)
    done = f"{schedule} replaced the model in {promoted} of {counted(len(retraining.attempts), 'attempt')}."
    if retraining.comparison is None:
        return done
    return f"{done} The figures are from the first promotion on. {retraining.comparison.sentence}"

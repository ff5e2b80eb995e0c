"""The columns that have no role in a draft: none is left out unnamed, or unreadable with no remedy."""

from collections import defaultdict
from collections.abc import Sequence

from hcm_monitor.drafting.classifying import LONE_CLOCK, Sample
from hcm_monitor.drafting.draft import Draft
from hcm_monitor.drafting.times_of_day import possible_clocks
from hcm_monitor.errors import SettingError
from hcm_monitor.logs import Account
from hcm_monitor.logs.names import some
from hcm_monitor.profile import Profile, fold

IN_METROLOGY = "in the metrology, and not named by --target"
NOT_SAMPLED = "only in files that init did not sample"
_KEYS_OF_TIMES = ("date_order", "time_format")


def name_omissions(draft: Draft, account: Account, profile: Profile) -> None:
    """`profile` is the draft as the logs were read with it, before any input was screened out."""
    in_use = [*profile.labels(), *profile.inputs, *profile.all_targets(), *draft.traces.get("signals", [])]
    settled = {fold(name) for name in (*in_use, *draft.left_out)}

    def leave_out(names: Sequence[str], reason: str) -> None:
        for name in names:
            if fold(name) not in settled and f"{name}_*" not in draft.commented_out:
                settled.add(fold(name))
                draft.left_out[name] = reason

    leave_out(draft.spare_metrology, IN_METROLOGY)
    sampled = {fold(name) for name in draft.all_columns}
    leave_out([name for name in account.unread_columns or [] if fold(name) not in sampled], NOT_SAMPLED)
    unread = {fold(name) for name in account.unread_columns or []}
    leave_out([name for name in draft.all_columns if fold(name) in unread], "of no use in this layout")


def unreadable_notes(sample: Sample) -> list[str]:
    """One note for the columns that share a remedy."""
    by_remedy = defaultdict(list)
    for name, error in sample.errors.items():
        by_remedy[error.remedy].append(name)
    notes = []
    for remedy, (name, *others) in by_remedy.items():
        error = sample.errors[name]
        sentences = [f"{sample.file_of()}: {error.cause}"]
        if others:
            sentences.append(f"Likewise {some(others, most=3)}.")
        sentences.append(remedy)
        if isinstance(error, SettingError):
            sentences.append(_how_to_use(sample, name, remedy))
        notes.append(" ".join(sentences))
    return notes


def _how_to_use(sample: Sample, name: str, remedy: str) -> str:
    if not any(key in remedy for key in _KEYS_OF_TIMES):
        return "Then add it to inputs."
    clocks = [clock for clock in possible_clocks(sample, name) if sample.unusable.get(clock) == LONE_CLOCK]
    time = f"[{name}, {clocks[0]}]" if clocks else name
    return f"Then add `time: {time}` under columns."

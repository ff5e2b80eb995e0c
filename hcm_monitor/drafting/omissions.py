"""The columns that have no role in a draft and no reason yet, so that none is left out unnamed."""

from collections.abc import Sequence

from hcm_monitor.drafting.draft import Draft
from hcm_monitor.logs import Account
from hcm_monitor.profile import Profile, fold

IN_METROLOGY = "in the metrology, and not named by --target"
NOT_SAMPLED = "only in files that init did not sample"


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

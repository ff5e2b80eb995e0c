"""What the site's first page says of the line as a whole."""

from dataclasses import dataclass, replace

import polars as pl

from hcm_monitor.alerts.records import Incident
from hcm_monitor.disposition.words import total_in_words
from hcm_monitor.history.stored_state import NightRecord
from hcm_monitor.model.facts import Period
from hcm_monitor.reporting.headline import Headline, with_tone_of
from hcm_monitor.trending.digest import Digest
from hcm_monitor.wording import counted

_MOST_ESCAPES = 40


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Of the weeks that are charted."""

    period: Period
    lots: int
    other_lots: int  # outside them
    other_out: int  # wafers of those that were measured out of spec
    wafers: int
    measured: int
    out: int  # measured out of spec
    escaped: int
    escapes: list[tuple[str, int]]  # the latest lots that had any, and how many


def totals_of(charted: Digest, whole: Digest) -> Totals:
    lots = charted.lots
    escapes = (
        lots.filter(pl.col("escaped") > 0).group_by("lot", maintain_order=True).agg(pl.col("escaped").sum())
    )
    return Totals(
        period=Period.of(lots.lazy()),
        lots=lots["lot"].n_unique(),
        other_lots=whole.lots["lot"].n_unique() - lots["lot"].n_unique(),
        other_out=int(whole.lots["out"].sum()) - int(lots["out"].sum()),
        wafers=int(lots["wafers"].list.len().sum()),
        measured=int(lots["measured"].sum()),
        out=int(lots["out"].sum()),
        escaped=int(lots["escaped"].sum()),
        escapes=escapes.reverse().head(_MOST_ESCAPES).rows(),
    )


def headline_of(night: NightRecord, incidents: list[Incident], open_lots: dict[str, int]) -> Headline:
    """The lots that are open now come first."""
    headline = _of_night(night, incidents)
    if total := total_in_words(open_lots):
        headline = replace(headline, title=f"Open now: {total}", text=f"{headline.title}. {headline.text}")
    elif night.outcome == "flagged":
        headline = replace(headline, text=f"No lot is open now. {headline.text}")
    return with_tone_of(headline, open_lots, has_target=night.sampling is not None)


def _of_night(night: NightRecord, incidents: list[Incident]) -> Headline:
    """Of the last one, and the incidents that nobody has accepted."""
    title = f"Night of {night.day}: {night.verdict.removesuffix('.') or 'no verdict is on record'}"
    ongoing = [incident for incident in incidents if incident.is_unaccepted]
    text = "No incident is open. A lot with no flag is not proven good."
    if ongoing:
        text = f"{counted(len(ongoing), 'incident')} {'is' if len(ongoing) == 1 else 'are'} going on."
    elif night.is_in_doubt:
        text = "That night had blind spots or warnings. Read its report before you skip any measurement."
    if night.outcome == "failed":
        return Headline("failed", title, text)
    if night.outcome == "flagged" or any(incident.holds for incident in ongoing):
        return Headline("flagged", title, text)
    if night.outcome != "unflagged":
        return Headline("empty", title, f"That is not an all clear. {text if ongoing else ''}".strip())
    return Headline("doubtful" if ongoing or night.is_in_doubt else "unflagged", title, text)

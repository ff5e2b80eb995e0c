"""The one verdict on a line, which the terminal, the mails, the report and the site all give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hcm_monitor.alerts.escape_rate import SamplingSummary
from hcm_monitor.alerts.records import Incident
from hcm_monitor.disposition.words import total_in_words
from hcm_monitor.wording import counted, listed, ppm

Tone = Literal["flagged", "unflagged", "doubtful", "empty", "failed"]
_HEALTH = {"recalibrate": "the model's limits must be set again", "retrain": "the model needs retraining"}


@dataclass(frozen=True)
class Headline:
    """What a page opens with. Its tone sets its colour and sign."""

    tone: Tone
    title: str
    text: str = ""
    advice: str = ""

    @property
    def line(self) -> str:
        return f"{self.title}. {self.text}".rstrip()


@dataclass(frozen=True, kw_only=True)
class RunFindings:
    """What one run found. A field is empty if it is not known."""

    outcome: str = ""
    verdict: str = ""  # on the run's own lots
    health: str = ""
    blind_spots: int = 0
    unpredicted: list[str] = field(default_factory=list)  # measurements for which the model is of no use
    warnings: list[str] = field(default_factory=list)  # the findings on its health, and the first blind spots
    sampling: SamplingSummary | None = None

    def headline(self, open_lots: Mapping[str, int] | None, incidents: Sequence[Incident]) -> Headline:
        """Give the verdict, with the lots that are open by action. Those are None without a history."""
        own = self.verdict.removesuffix(".") or "No verdict is on record"
        total = total_in_words(open_lots or {})
        doubts = self._doubts(incidents)
        tone = self._tone(open_lots, doubts)
        if self.outcome not in ("flagged", "unflagged"):
            advice = "That is not an all clear. Check that the logs arrive."
            if self.outcome == "failed":
                advice = "Those wafers have no prediction, so treat them as unchecked."
            return Headline(tone, own, total and f"Open lots: {total}.", advice)

        advice = "An unflagged wafer can still be out of spec, so keep your routine sampling."
        if doubts:
            advice = f"Before you let other lots move on, note that {doubts}."
        elif self.sampling:
            advice = f"The escape target is {ppm(self.sampling.target_ppm)}, so a few bad wafers may leave."
        if total or (self.outcome == "flagged" and open_lots is not None):
            return Headline(
                tone, total or "No lot is open", f"Latest run: {own[0].lower()}{own[1:]}.", advice
            )
        if doubts and self.outcome == "unflagged":
            return Headline(tone, f"{own}, but {doubts}", "", "Read why before you skip a measurement.")
        return Headline(tone, own, "", advice)

    def _doubts(self, incidents: Sequence[Incident]) -> str:
        """Say what stands against an all clear, as in "there is 1 incident, and the model needs ..."."""
        ongoing = sum(each.is_unaccepted and each.kind != "data_gap" for each in incidents)
        counts = {"incident": ongoing, "blind spot": self.blind_spots}
        doubts = []
        if things := [counted(count, noun) for noun, count in counts.items() if count]:
            verb = "is" if (ongoing or self.blind_spots) == 1 else "are"
            doubts.append(f"there {verb} {' and '.join(things)}")
        if self.health in _HEALTH:
            doubts.append(_HEALTH[self.health])
        if self.unpredicted:
            doubts.append(f"the model cannot predict {listed(self.unpredicted, 3)}")
        return ", and ".join(doubts)

    def _tone(self, open_lots: Mapping[str, int] | None, doubts: str) -> Tone:
        if self.outcome == "failed":
            return "failed"
        still_open = open_lots or {}
        if still_open.get("hold") or (
            self.outcome == "flagged" and (open_lots is None or any(still_open.values()))
        ):
            return "flagged"
        if self.outcome not in ("flagged", "unflagged"):
            return "empty"
        # With an escape target, some lots always wait for results.
        has_work = still_open.get("review") or (still_open.get("measure") and not self.sampling)
        return "doubtful" if doubts or has_work else "unflagged"

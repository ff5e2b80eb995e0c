"""What the sampling for an escape target came to, when it was tried on the calibration wafers."""

from dataclasses import dataclass

from hcm_monitor.wording import counted, percent, ppm

_FEWEST_ESCAPES = 3  # that the target allows: with fewer, finding none is no proof at 95%
_NEARLY_ALL = 0.9


@dataclass(frozen=True, kw_only=True)
class SamplingTrial:
    """The fields' names are public, as keys of calibration.json."""

    target_ppm: float
    wafers: int  # only those with results can be replayed
    share_with_results: float  # of the calibration wafers
    share_measured: float
    bad_wafers: int
    bad_missed: int
    good_held: int  # for a result, on account of their risk or a doubt
    expected_missed: float  # by the risks as the model gives them

    @property
    def missed_ppm(self) -> float:
        return 1e6 * self.bad_missed / self.wafers

    @property
    def is_missed(self) -> bool:
        return self.missed_ppm > self.target_ppm

    @property
    def verdict(self) -> str:
        target = f"To keep escapes under {ppm(self.target_ppm)}"
        if self.share_measured >= _NEARLY_ALL:
            return f"{target}, nearly every wafer must be measured ({percent(self.share_measured)})"
        return f"{target}, measure about {percent(self.share_measured)} of the wafers"

    @property
    def details(self) -> list[str]:
        texts = [
            f"The sampling was replayed on {counted(self.wafers, 'measured wafer')}, each scored as new."
        ]
        if self.bad_wafers:
            texts.append(
                f"It missed {self.bad_missed:,} of {counted(self.bad_wafers, 'bad wafer')} "
                f"({percent(self.bad_missed / self.bad_wafers)}), which is {ppm(self.missed_ppm)}."
            )
        else:
            texts.append("None was out of spec.")
        held = percent(self.good_held / max(self.wafers - self.bad_wafers, 1))
        texts.append(f"Beside the regular sample, it held {held} of the good wafers for a result.")
        if self.is_missed:
            texts.append("The misses are over the target, so runs will take the risks to be higher.")
        if self.share_with_results < _NEARLY_ALL:
            share = percent(self.share_with_results)
            texts.append(f"Only {share} of the wafers had results; the rest are taken to be like them.")
        return texts


def cautions(target: float, trial: SamplingTrial | None, sampled: int = 0) -> list[str]:
    """`sampled` are the results of the regular sample so far."""
    if trial and trial.share_measured >= _NEARLY_ALL:
        return ["This target saves almost no metrology: the line runs too near its limits for it."]
    wafers = sampled + (trial.wafers if trial else 0)
    if wafers * target >= _FEWEST_ESCAPES:
        return []
    return [
        f"The evidence is too thin to confirm {ppm(1e6 * target)}: that takes about "
        f"{_FEWEST_ESCAPES / target:,.0f} measured wafers, and there are {wafers:,}. "
        "Until then the promise rests on the model's risks."
    ]

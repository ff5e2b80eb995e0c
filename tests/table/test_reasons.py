import re
from pathlib import Path

import polars as pl
import pytest

from hcm_monitor.table import reasons
from hcm_monitor.table.reasons import WARNINGS, Reason


def test_the_manual_lists_every_reason_worst_first_with_its_words():
    manual = (Path(__file__).parents[2] / "docs/outputs.md").read_text(encoding="utf-8")
    section = manual[manual.index("## What a flag means") : manual.index("## Blind spots")]
    rows = re.findall(r"^\| `(\S+)` \| (.+?) \| (yes )?\|", section, re.M)
    labels = [label for label, _, _ in rows]
    assert {reasons.reason_of(label) for label in labels} == set(Reason)
    assert labels == reasons.worst_first(labels, [])
    for label, words, doubt in rows:
        assert (reasons.in_words(label, []), reasons.reason_of(label) in WARNINGS) == (words, bool(doubt))


@pytest.mark.parametrize("reason", Reason)
def test_a_measurements_name_cannot_change_what_a_reason_means(reason):
    label = reason.label("uncertain:{0}")
    wafers = pl.DataFrame({"reasons": [[label], []]})
    found = wafers.select(doubted=reasons.is_doubted(), severity=reasons.worst_severities(wafers["reasons"]))
    assert found.rows() == [(reason in WARNINGS, reason.severity), (False, 0)]
    assert (reasons.reason_of(label), reasons.measurement_of(label)) == (reason, "uncertain:{0}")

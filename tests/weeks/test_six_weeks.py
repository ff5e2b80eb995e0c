"""What users are told over six weeks changes only on purpose."""

import difflib
import re

import numpy as np
import pytest
from six_weeks import EXPECTED, story

MEAN = re.compile(r"-?\d+\.\d+")
LAST_DIGIT = 0.0015  # another machine may round a mean the other way


def is_same(stored, found):
    if MEAN.sub("", stored) != MEAN.sub("", found):
        return False
    means = [np.array(MEAN.findall(text), dtype=float) for text in (stored, found)]
    return np.allclose(*means, rtol=0, atol=LAST_DIGIT)


def test_six_eventful_weeks_bring_the_same_incidents_holds_and_predictions_as_before(tmp_path):
    stored, found = EXPECTED.read_text(encoding="utf-8").splitlines(), story(tmp_path)
    if len(stored) != len(found) or not all(map(is_same, stored, found)):
        diff = "\n".join(difflib.unified_diff(stored, found, "expected.txt", "now", lineterm=""))
        pytest.fail(f"{diff}\n\nIf this is meant, run: python tests/weeks/six_weeks.py", pytrace=False)

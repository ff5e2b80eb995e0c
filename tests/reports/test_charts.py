"""Charts put values where their axes say, at any scale."""

import numpy as np
import pytest

from hcm_monitor.reports.chart import SIZE, Chart, bulk, number_axis, time_axis
from hcm_monitor.wording import rounded


@pytest.mark.parametrize(
    "values",
    [[0, 0], [14.62, 14.62], [774.98, 775.03], [-12, 12], [1e-12, 3e-12], [0, 9e37], [np.nan, np.inf], []],
)
def test_an_axis_covers_its_values_with_distinct_true_labels(values):
    axis = number_axis(values)
    assert all(axis.low <= value <= axis.high for value in values if np.isfinite(value))
    assert 2 <= len(set(axis.labels.values())) == len(axis.labels) <= 7
    for at, label in axis.labels.items():
        assert float(label.replace(",", "")) == pytest.approx(at, rel=1e-9, abs=0)


@pytest.mark.parametrize("span", [1, 3600, 86400, 40 * 86400, 2000 * 86400])
def test_a_time_axis_has_a_few_labels(span):
    assert 1 <= len(time_axis([1.7e9, 1.7e9 + span]).labels) <= 6


def test_an_outlier_is_drawn_at_the_edge_and_counted():
    values = np.append(np.linspace(60, 80, 50), 4000)
    axis = number_axis(bulk(values))
    chart = Chart("", axis, axis)
    chart.dots(values, values, "plain")
    assert axis.high < 100
    assert chart.beyond == 1
    assert f"M{SIZE} 0h" in chart.svg_paths()[0].outline


@pytest.mark.parametrize(
    ("value", "noise", "text"),
    [(774.98123, 0.14, "774.98"), (1234.56, 30, "1,235"), (-0.001, 0.5, "0.00"), (1.2e-12, 1e-13, "1.2e-12")],
)
def test_values_are_rounded_to_what_a_measurement_resolves(value, noise, text):
    assert rounded(value, noise) == text

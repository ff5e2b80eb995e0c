"""Few rows and many take different ways, which must agree."""

import polars as pl
import pytest

from hcm_monitor.readers import frames


@pytest.fixture(params=[0, 100], ids=["many", "few"], autouse=True)
def either_way(request, monkeypatch):
    monkeypatch.setattr(frames, "_FEW_ROWS", request.param)


def test_places_of_labels():
    labels = pl.Series(["b", None, "new", "a", "b"])
    assert frames.places_in(labels, ["a", "b"]).tolist() == [1, 2, 2, 0, 1]
    assert frames.places_in(labels, ["", "b"]).tolist() == [1, 0, 2, 2, 1]
    assert frames.places_in(labels, []).tolist() == [0] * 5


def test_distinct_labels():
    assert frames.distinct(pl.Series(["b", None, "b"])) == {"b", None}


def test_first_rows():
    ids = pl.DataFrame({"lot": ["A", "A", None, "A", None], "wafer": ["1", "2", "1", "2", "1"]})
    assert frames.first_rows(ids).to_list() == [0, 1, 2, 1, 2]

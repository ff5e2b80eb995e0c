import gc
import shutil

import chromium
import pytest
from lines import TARGETS, quick_profile
from lot_line import settings
from nights import Fab
from object_store import s3  # noqa: F401 (a fixture)

import hcm_monitor
from hcm_monitor.sample.line import simulate


def pytest_collection_finish():
    """Spare each collection of garbage the millions of objects that the imports have made."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def past():
    return simulate(60, seed=1).logs


@pytest.fixture(scope="session")
def night():
    return simulate(8, seed=1, first_lot=60, measured=0.2).logs


@pytest.fixture(scope="session")
def model(past, tmp_path_factory):
    """Briefly trained and calibrated. Tests that change it take `own_model`."""
    folder = tmp_path_factory.mktemp("shared") / "model"
    hcm_monitor.train(past, profile=quick_profile(steps=400), model=folder)
    hcm_monitor.calibrate(model=folder)
    return folder


@pytest.fixture(scope="session")
def lenient_model(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("lenient") / "model")
    hcm_monitor.calibrate(model=folder, profile=settings(), by="ines")
    return folder


@pytest.fixture
def own_model(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture
def fab(model, tmp_path):
    return Fab(tmp_path, model)


@pytest.fixture(scope="session")
def logs(night):
    """A night before any of it is measured."""
    return night.drop(TARGETS)


@pytest.fixture(scope="module")
def browser():
    with chromium.launched() as launched:
        yield launched


@pytest.fixture(params=chromium.WIDTHS)
def width(request):
    return chromium.WIDTHS[request.param]

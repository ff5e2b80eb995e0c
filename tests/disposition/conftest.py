import shutil

import pytest
from lot_line import settings

import hcm_monitor


@pytest.fixture(scope="session")
def lenient_model(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("lenient") / "model")
    hcm_monitor.calibrate(model=folder, profile=settings(), by="ines")
    return folder

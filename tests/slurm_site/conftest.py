import shutil
from pathlib import Path

import pytest

import gpufleet


@pytest.fixture
def site():
    """The four files of a recording of a real Slurm, in the test's folder, and `fleet.yaml` made from them."""
    for file in Path(__file__).with_name("recorded").joinpath("site").iterdir():
        shutil.copyfile(file, file.name)
    return gpufleet.import_fleet(["slurm.conf", "qos.psv", "assoc.psv"], "fleet.yaml")

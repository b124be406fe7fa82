"""A state folder that holds the user's own files."""

from pathlib import Path

import pytest

import gpufleet
from gpufleet import Client, InputError

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")


def test_no_name_that_the_service_uses_is_taken_from_the_user():
    with gpufleet.serve(gpus=1, port=0):
        Client().wait(Client().submit(["true"])["job"]["id"], 60)
    names = [path.name for path in Path("state").iterdir() if not path.name.startswith("gpufleet.db")]
    assert {"token", "service.json", "local"} <= set(names)
    for name in names:
        (mine := Path(f"with-{name}", name)).parent.mkdir()
        mine.write_text("mine")
        with pytest.raises(InputError, match=f"needs the name {name} "):
            gpufleet.serve(gpus=1, port=0, state=mine.parent).close()
        assert (list(mine.parent.iterdir()), mine.read_text()) == ([mine], "mine")


def test_a_folder_with_other_files_can_be_used():
    Path("state").mkdir()
    Path("state/lock").touch()
    Path("state/notes.txt").write_text("mine")
    for _ in range(2):
        with gpufleet.serve(gpus=1, port=0):
            assert Path("state/notes.txt").read_text() == "mine"

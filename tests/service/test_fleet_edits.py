"""Edits of the fleet file between two starts, while a command runs."""

import os
from pathlib import Path
from uuid import uuid4

import pytest

import gpufleet
from gpufleet import Client, InputError
from gpufleet.backends.local.machine import LocalGpu

from support.serving import WAIT, saved, until
from support.watching import reaches

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")


def local(name="m", node="n", devices=("0", "1")):
    nodes = [{"names": [node], "gpus": len(devices)}]
    return {"name": name, "nodes": nodes, "backend": {"kind": "local", "devices": list(devices)}}


def serve(*clusters, teams=(), **options):
    return gpufleet.serve(saved({"clusters": list(clusters), "teams": list(teams)}), port=0, **options)


def submit(**options):
    return Client().submit(["sh", "-c", f"echo $CUDA_VISIBLE_DEVICES >> gpus; {WAIT}"], **options)["job"]["id"]


def gpus_given(count):
    return until(lambda: Path("gpus").exists() and len(given := Path("gpus").read_text().split()) == count and given)


@pytest.fixture
def running():
    with serve(local(), teams=[{"name": "vision", "quota": 1}]):
        reaches(Client(), job := submit(team="vision"), "running")
    assert gpus_given(1) == ["0"]
    return job


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        ([local("renamed")], "no local cluster m, where commands still run"),
        ([{"name": "m", "backend": {"kind": "slurm", "bin": "absent"}}], "kind of m was changed"),
        ([local(devices=["1"])], "m no longer has GPU 0"),
        ([local(devices=["1"]), local("other", devices=["0"])], "m no longer has GPU 0"),
        ([local(), local("other", devices=["1", "2"])], "m and other both have GPU 1"),
    ],
)
def test_an_edit_that_would_lose_a_job_or_give_a_gpu_twice_is_refused(running, clusters, message):
    with pytest.raises(InputError, match=message), serve(*clusters):
        pass
    with serve(local()):
        Client().cancel(running)
        assert Client().wait(running, 60)["phase"] == "cancelled"


@pytest.mark.parametrize("cluster", [local(), local(node="renamed"), local(devices=["1", "0"]), local(devices="20")])
def test_other_edits_keep_a_running_job_on_its_gpu(running, cluster):
    with serve(cluster):
        reaches(Client(), submit(), "running")
        last = submit()
        assert sorted(gpus_given(2)) == sorted(cluster["backend"]["devices"])
        assert Client().job(last)["phase"] == "waiting"
        assert Client().job(running)["restarts"] == 0
        Client().cancel(running)
        assert gpus_given(3)[-1] == "0"


def test_a_cluster_is_forgotten_only_when_asked_and_when_no_command_runs_there(running):
    with pytest.raises(InputError, match="commands still run"):
        serve(local("renamed"), forget_clusters=["m"])
    Path("go").touch()
    until(lambda: list(Path("state").rglob("ended.json")))

    def refusal():
        with pytest.raises(InputError, match="--forget-cluster m") as caught:
            serve(local("renamed"))
        return str(caught.value)

    until(lambda: "still run" not in refusal())
    with serve(local("renamed"), forget_clusters=["m"]):
        assert "m was removed" in Client().wait(running, 60)["reason"]
    with serve(local("renamed")):
        assert Client().wait(submit(), 60)["phase"] == "succeeded"


def test_logs_of_a_renamed_cluster_are_served_until_they_are_pruned():
    with serve(local()):
        Client().wait(job := Client().submit(["echo", "out"])["job"]["id"], 60)
    with serve(local("renamed")):
        assert b"".join(Client().logs(job)) == b"out\n"
    (folder,) = Path("state/m").iterdir()
    os.utime(folder, (0, 0))
    with serve(local("renamed")):
        until(lambda: not Path("state/m").exists(), 10)


@pytest.mark.parametrize("renamed", [local("renamed"), local(node="renamed")])
def test_a_renaming_that_would_end_a_drain_is_refused(renamed):
    with serve(local()) as service:
        Client().drain("n")
        saved({"clusters": [renamed]})
        service.reload()
        assert "node n of m is drained" in str(Client().fleet())
    with pytest.raises(InputError, match="node n of m is drained"), serve(renamed):
        pass
    with serve(local()):
        Client().drain("n", undo=True)
    with serve(renamed):
        assert Client().wait(Client().submit(["true"])["job"]["id"], 60)["phase"] == "succeeded"


def test_two_services_do_not_get_the_same_real_gpu(monkeypatch):
    uuids = [f"GPU-{uuid4()}" for _ in range(2)]
    found = [LocalGpu(uuid, "H100", 0, (str(index), uuid)) for index, uuid in enumerate(uuids)]
    monkeypatch.setattr("gpufleet.backends.local.machine._discovered_gpus", lambda warn: found)
    with serve(local(devices="1")):
        with pytest.raises(InputError, match=f"Another gpufleet service on this machine has {uuids[1]}"):
            gpufleet.serve(state="other", port=0).close()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        with gpufleet.serve(state="other", port=0):
            assert len(Client(state="other").fleet()["clusters"]) == 1
    with serve(local()):
        pass

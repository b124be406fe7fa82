"""Edits of the fleet file while the service runs."""

import json
import signal
from pathlib import Path

import pytest

import gpufleet
from gpufleet import Client

from support.build import command
from support.serving import WAIT, ForkedProcess, saved, until
from support.watching import reaches

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")


def local(name="m", devices="01"):
    nodes = [{"names": ["n"], "gpus": len(devices)}]
    return {"name": name, "nodes": nodes, "backend": {"kind": "local", "devices": list(devices)}}


def fleet(*clusters, quota=1, path="fleet.yaml"):
    return saved({"clusters": list(clusters or [local()]), "teams": [{"name": "vision", "quota": quota}]}, path)


def submit(**options):
    return Client().submit(["sh", "-c", f"echo $CUDA_VISIBLE_DEVICES >> gpus; {WAIT}"], **options)["job"]["id"]


def gpus_given(count):
    return until(lambda: Path("gpus").exists() and len(given := Path("gpus").read_text().split()) == count and given)


def quota():
    return Client().fleet()["teams"][0]["quota"]


def in_place(quota):
    return fleet(quota=quota)


def by_replacing_the_file(quota):
    return Path(fleet(quota=quota, path="fleet.yaml.new")).replace("fleet.yaml")


def in_the_target_of_a_link(quota):
    Path("elsewhere").mkdir(exist_ok=True)
    target = fleet(quota=quota, path="elsewhere/real.yaml")
    if not Path("fleet.yaml").exists():
        Path("fleet.yaml").symlink_to(target)
    return "fleet.yaml"


def as_a_config_map(quota):
    """The kubelet writes a new folder, swaps the link `..data` to it, and removes the old one."""
    Path(f"config/..{quota}").mkdir(parents=True)
    fleet(quota=quota, path=f"config/..{quota}/fleet.yaml")
    old = Path("config/..data/fleet.yaml").resolve()
    Path("config/..data_tmp").symlink_to(f"..{quota}")
    Path("config/..data_tmp").replace("config/..data")
    if old.parent.name == "..data":
        Path("config/fleet.yaml").symlink_to("..data/fleet.yaml")
    else:
        old.unlink()
        old.parent.rmdir()
    return "config/fleet.yaml"


@pytest.mark.parametrize("save", [in_place, by_replacing_the_file, in_the_target_of_a_link, as_a_config_map])
def test_an_edit_is_taken_up_however_it_is_saved(save):
    with gpufleet.serve(save(1), port=0):
        for edited in (2, 3):
            save(edited)
            until(lambda edited=edited: quota() == edited)


def test_gpus_and_clusters_are_added_and_removed_around_a_running_job():
    with gpufleet.serve(fleet(local(devices="0")), "fifo", port=0):
        first, second, third = (submit() for _ in range(3))
        assert gpus_given(1) == ["0"]
        fleet(local(devices="10"))
        assert gpus_given(2) == ["0", "1"]
        fleet(local(devices="10"), local("other", "2"))
        assert gpus_given(3) == ["0", "1", "2"]
        Client().cancel(third)
        Client().wait(third, 60)
        fleet(local(devices="10"))
        until(lambda: [cluster["name"] for cluster in Client().fleet()["clusters"]] == ["m"])
        Path("go").touch()
        ended = [Client().wait(job, 60) for job in (first, second)]
        assert [(job["phase"], job["restarts"]) for job in ended] == [("succeeded", 0)] * 2


BAD_EDITS = {
    "fleet.yaml, line": lambda: Path("fleet.yaml").write_text("clusters: [{name: m"),
    "teams[0].quota": lambda: fleet(quota=-1),
    "cannot read it": lambda: Path("fleet.yaml").unlink(),
    "m no longer has GPU 0": lambda: fleet(local(devices="1"), quota=2),
    "no local cluster m, where commands still run": lambda: fleet(local("renamed"), quota=2),
    "m and other both have GPU 1": lambda: fleet(local(), local("other", "12"), quota=2),
}


def test_a_bad_or_unsafe_edit_is_refused_with_its_reason_and_the_old_settings_stay(capsys, caplog):
    with gpufleet.serve(fleet(), port=0):
        reaches(Client(), job := submit(), "running")
        for reason, edit in BAD_EDITS.items():
            edit()
            until(lambda reason=reason: reason in Client().fleet()["reload_error"])
            assert reason in command(capsys, "status").out.replace("\n", "")
            until(lambda reason=reason: reason in caplog.text)
            assert (quota(), Client().job(job)["phase"]) == (1, "running")
        reaches(Client(), submit(), "running")
        fleet(quota=2)
        until(lambda: not Client().fleet()["reload_error"])
        assert quota() == 2


def test_sighup_reads_the_file_again_once_a_refused_edit_has_become_safe():
    with ForkedProcess("--fleet", fleet()) as service:
        reaches(service.ready().client, job := submit(), "running")
        fleet(local("renamed"))
        until(lambda: Client().fleet()["reload_error"])
        Client().cancel(job)
        Client().wait(job, 60)
        service.signal(signal.SIGHUP)
        until(lambda: not Client().fleet()["reload_error"])
        assert Client().wait(Client().submit(["true"])["job"]["id"], 60)["cluster"] == "renamed"
        assert service.kill(signal.SIGTERM) == 0
    lines = [json.loads(line) for line in service.log.read_text().splitlines()]
    assert [line["level"] for line in lines if "fleet file" in line["message"]] == ["error", "info"]


def test_sighup_does_not_end_a_service_that_has_no_fleet_file():
    with ForkedProcess("--gpus=1") as service:
        service.ready().signal(signal.SIGHUP)
        until(lambda: "no fleet file" in service.log.read_text())
        assert service.kill(signal.SIGTERM) == 0

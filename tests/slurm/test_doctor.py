"""`doctor` on a real Slurm."""

import re
import socket

import pytest

import gpufleet

from support.doctor import as_user, assert_finds, diagnose, follow_remedies
from support.serving import saved
from support.slurm import ALICE, release, until

pytestmark = pytest.mark.live

CLOUD = {"name": "sky", "price_per_gpu_hour": 1, "backend": {"cluster": "c", "partition": "cloud"}}
RENTING = {"clouds": [CLOUD], "spending_cap": {"amount": 9}}


def backend_of(slurm, **settings):
    return {"kind": "slurm", "conf": str(slurm.conf), **settings}


def test_names_in_the_fleet_file_that_slurm_lacks(slurm):
    assert_finds(diagnose(backend_of(slurm, accounts={"*": "vision"})))
    wrong = backend_of(slurm, partitions=["gpus"], accounts={"*": "robots"})
    partition, account = assert_finds(diagnose(wrong), ("failed", "no partition 'gpus'"), ("failed", "account robots"))
    assert "gpu" in partition.remedy
    follow_remedies([account], **slurm.env)
    try:
        assert_finds(diagnose(wrong | {"partitions": ["gpu"]}))
    finally:
        slurm.run("sacctmgr", "--immediate", "delete", "account", "robots")


def test_an_ordinary_user_may_only_watch(slurm):
    diagnose(backend_of(slurm))  # which imports all that is needed
    fleet = saved({"clusters": [{"name": "c", "backend": backend_of(slurm)}]}, slurm.scratch / "fleet.yaml")

    def as_alice(**options):
        with as_user(ALICE):
            return gpufleet.doctor(fleet, state=slurm.scratch / "state", timeout=60, **options)

    assert_finds(as_alice(shadow=True))
    follow_remedies(assert_finds(as_alice(), ("failed", "no administrator"), ("warning", "not root")), **slurm.env)
    try:
        assert_finds(as_alice(), ("warning", "not root"))
    finally:
        slurm.run("sacctmgr", "--immediate", "modify", "user", ALICE, "set", "AdminLevel=None")


def restart(slurm, conf):
    slurm.stop_controller()
    slurm.conf.write_text(conf)
    slurm.start_controller()
    until(lambda: slurm.run("sinfo", "-h", "-p", "gpu", "-o", "%T").split() == ["idle"], "the nodes")


def test_a_slurm_conf_that_lacks_settings(slurm):
    whole = slurm.conf.read_text()
    slurm.run("sacctmgr", "--immediate", "modify", "account", "vision", "set", "GrpJobs=5")
    try:
        restart(slurm, re.sub(r"(AccountingStorageTRES|AccountingStorageEnforce|PrivateData)=.*", "", whole))
        diagnosis = diagnose(backend_of(slurm), RENTING)
    finally:
        slurm.run("sacctmgr", "--immediate", "modify", "account", "vision", "set", "GrpJobs=-1")
        restart(slurm, whole)
    hidden = [("failed", "hides cloud1, cloud2")] * (release() == (22, 5))
    expected = ("failed", "gres/gpu is not in"), ("warning", "limits of vision"), ("warning", "any team")
    *cloud, tres, limits, teams = (each.remedy.split()[1] for each in assert_finds(diagnosis, *hidden, *expected))
    assert re.fullmatch(r"AccountingStorageTRES=cpu,\S+,gres/gpu", tres)
    assert limits == "AccountingStorageEnforce=limits"
    assert {*cloud, teams} <= set(whole.split())
    assert_finds(diagnose(backend_of(slurm), RENTING))


def test_a_cloud_that_would_not_keep_to_the_cap(slurm):
    slurm.run("scontrol", "update", "PartitionName=cloud", "OverTimeLimit=UNLIMITED")
    try:
        found = assert_finds(diagnose(backend_of(slurm), RENTING), ("failed", "OverTimeLimit=UNLIMITED"))
        follow_remedies(found, **slurm.env)
        assert_finds(diagnose(backend_of(slurm), RENTING))
    finally:
        slurm.run("scontrol", "update", "PartitionName=cloud", "OverTimeLimit=0")


def test_daemons_that_do_not_answer(slurm):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        conf, port = slurm.scratch / "slurm.conf", f"AccountingStoragePort={closed.getsockname()[1]}"
        conf.write_text(re.sub(r"AccountingStoragePort=\d+", port, slurm.conf.read_text()))
        assert_finds(diagnose(backend_of(slurm, conf=str(conf))), ("failed", "associations cannot be read"))
    slurm.freeze_controller()
    [finding] = diagnose(backend_of(slurm, timeout=0.5)).having("failed")
    assert "scontrol had no answer in 0.5 s" in finding.text

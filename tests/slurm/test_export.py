"""From a real cluster's own history to a replay, by the commands that the docs give."""

import shlex

import pytest

import gpufleet
from gpufleet.formats.fleet.tables import SINFO
from gpufleet.formats.trace.importers.sacct import EXPORT

from support.build import column, write
from support.slurm import ALICE, Slurm, until

pytestmark = pytest.mark.live


def test_what_sacct_and_sinfo_print_replays_with_nothing_edited():
    with Slurm(nodes=2, accounting=True) as slurm:
        wide = slurm.sbatch("--nodes=2", "--gpus-per-node=h100:8", "--job-name=a|b", script="srun sleep 3", user=ALICE)
        array = slurm.sbatch("--array=0-1", "--gres=gpu:4", script="sleep 1", user=ALICE)
        dropped = slurm.sbatch("--gpus=9", user=ALICE)
        slurm.run("scancel", dropped)
        until(
            lambda: (found := slurm.run("env", *shlex.split(EXPORT))).count("COMPLETED") == 3 and "CANCELLED" in found,
            "sacct",
        )
        write("jobs.psv", slurm.run("env", *shlex.split(EXPORT)))
        fleets = [
            write("sinfo.psv", slurm.run(*shlex.split(SINFO))),
            write("nodes.txt", slurm.run("scontrol", "show", "node")),
        ]
        assert {tuple(gpufleet.read_fleet(each).nodes) for each in (*fleets, slurm.conf)} == {
            tuple(gpufleet.read_fleet("sinfo.psv").nodes)
        }
    run = gpufleet.simulate("jobs.psv", "sinfo.psv", "fifo")
    assert column(run, "gpus") == {wide: 16, f"{array}_0": 4, f"{array}_1": 4, dropped: 9}
    assert run.summary["jobs"] == {"finished": 3, "rejected": 0, "skipped": 1}
    assert (column(run, "name")[wide], column(run, "team")[wide], column(run, "duration")[wide] >= 3) == (
        "a|b",
        "vision",
        True,
    )
    assert run.summary["recorded"]["max_delay"] >= 2

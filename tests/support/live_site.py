"""A Slurm cluster with limits, priorities and a prolog, and with Slurm's own default timings."""

import os
from contextlib import contextmanager
from pathlib import Path

import gpufleet

from support.serving import saved
from support.slurm import ALICE, BOB, Slurm, until

LUA = Path(__file__).parents[2] / "deploy/slurm/job_submit.lua"

# With GPUFLEET_PLAIN_SLURM=1 each case is also run without gpufleet, to show that it asks only what Slurm does.
SCHEDULERS = ["gpufleet", *["slurm"] * bool(os.environ.get("GPUFLEET_PLAIN_SLURM"))]

_CONF = """\
AccountingStorageEnforce=associations,limits,qos
PriorityType=priority/multifactor
PriorityWeightQOS=10000
PriorityWeightAge=1000
Licenses=solver:2
"""

_QOS = {
    "high": "Priority=100",
    "capped": "MaxTRESPerUser=gres/gpu=4",
    "one-node": "MaxTRESPerUser=node=1",
}


class Site(Slurm):
    """With `lua`, job_submit.lua hands its jobs to gpufleet. The prolog fails while `fail-prolog` is in `folder`."""

    def __init__(self, lua, nodes=3, conf="", **options):
        self.lua = lua
        conf = _CONF + conf + "\nJobSubmitPlugins=lua" * lua
        super().__init__(nodes, accounting=True, conf=conf, default_timings=True, files=[LUA], **options)

    def _configure(self, *ports):
        self._more_conf += f"\nProlog={self.folder}/prolog"
        super()._configure(*ports)
        (self.folder / "prolog").write_text(f"#!/bin/sh\n[ ! -e {self.folder}/fail-prolog ]\n")
        (self.folder / "prolog").chmod(0o755)

    def _come_up(self):
        super()._come_up()
        manage = "sacctmgr", "--immediate"
        for name, rule in _QOS.items():
            self.run(*manage, "add", "qos", name, rule)
        self.run(*manage, "add", "account", "limited", "GrpTRES=gres/gpu=4")
        self.run(*manage, "add", "user", ALICE, "Account=limited")
        self.run(*manage, "modify", "user", f"{ALICE},{BOB}", "set", f"QOS=normal,{','.join(_QOS)}")
        test = "sbatch", "--parsable", "--hold", "--qos=one-node", "--account=limited", "--wrap=true"
        until(lambda: self.run(*test, user=ALICE, check=False), "the controller to hear of the rules")
        self.clear()

    @contextmanager
    def serving(self, **settings):
        if not self.lua:
            yield
            return
        fleet = saved({"clusters": [{"name": "hpc", "backend": {"kind": "slurm", "conf": str(self.conf), **settings}}]})
        with gpufleet.serve(fleet, port=0, rate_limit=1000):
            yield

    def starts_in_time(self, job, since=None, seconds=20):
        """By Slurm's clock, and from its submission unless another time is given."""
        until(lambda: self.field(job, "State") == "RUNNING", f"job {job} to start")
        waited = self.time(job, "StartTime") - (since or self.time(job, "SubmitTime"))
        print(f"job {job} started after {waited:.0f} s")
        assert waited <= seconds

    def is_waiting(self, job):
        """Wait until the scheduler has said why the job waits."""
        if self.lua:
            until(lambda: "why=" in self.field(job, "admin_comment"), f"job {job} to be given a reason")
        else:
            until(lambda: self.field(job, "Reason") != "None", f"job {job} to be given a reason")

    def schedule(self, job):
        """A change to any job brings Slurm's next pass forward."""
        self.run("scontrol", "update", f"JobId={job}", "Name=sbatch")
        return True

    def failed_starts(self, *jobs):
        stories = (gpufleet.Client().why(f"hpc/{job}")["story"] for job in jobs)
        return sum(event["kind"] == "failed-start" for story in stories for event in story)

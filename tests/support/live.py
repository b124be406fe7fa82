"""The live driver on clusters in memory, with no threads and a clock that the test moves."""

import math
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from gpufleet.backends.base import Backend, JobReport, JobSpec, NodeReport, Phase, PlacedTask, Report, Setup, Submission
from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.controller.admission import asks_of
from gpufleet.controller.describe import job_view
from gpufleet.controller.desk import Settings
from gpufleet.controller.driver import Driver
from gpufleet.controller.journal import Journal
from gpufleet.controller.site import Site
from gpufleet.controller.store import Store
from gpufleet.formats.backends.base import BackendSection, PoolSection
from gpufleet.formats.backends.reach import LiveFleet, Reach
from gpufleet.model.fleet import Cluster, Fleet, Node
from gpufleet.model.job import Job, Request
from gpufleet.model.units import GPU
from gpufleet.policy.presets import preset


class Crash(BaseException):
    """The service is killed at this point."""


@dataclass
class Thing:
    spec: JobSpec
    phase: Phase = Phase.WAITING
    tasks: tuple = ()
    managed: bool = True
    cloud: str = ""
    starts: int = 0
    ended: float | None = None
    deadline: float = math.inf


class Memory(Backend):
    """A cluster that outlives its drivers. A stopped job keeps its tasks until `let_go`, unless `prompt`."""

    def __init__(self, name, sizes, clouds=(), leaves=(), **settings):
        pools = {cloud: PoolSection() for cloud in clouds}
        super().__init__(Setup(name, BackendSection(kind="memory", **settings), Path(name), clouds=pools))
        self.nodes = {
            f"n{index}": NodeReport(Node.uniform(f"n{index}", size), leaf=leaves[index] if leaves else "")
            for index, size in enumerate(sizes)
        }
        self.jobs, self.told, self.calls = {}, {}, []
        self.reachable = self.prompt = True
        self.refuses = {}  # (verb, job) to the node at fault, or ""
        self.before = self.after = lambda verb, job: None

    def add(self, name, gpus, on=None, managed=True, nodes=None, time=0.0, workers=0, **labels):
        job = Job(name, time, Request.simple(round(gpus * GPU), workers=workers), **labels)
        tasks = (PlacedTask(on, job.request.gpus),) if on else ()
        self.jobs[name] = Thing(
            JobSpec(job, nodes and (frozenset(nodes),)), Phase.RUNNING if on else Phase.WAITING, tasks, managed
        )

    def finish(self, name, time=None):
        self.jobs[name] = replace(self.jobs[name], phase=Phase.SUCCEEDED, tasks=(), cloud="", ended=time)

    def let_go(self, name):
        self.jobs[name] = replace(self.jobs[name], phase=Phase.WAITING, tasks=(), cloud="")

    def where(self, name):
        return self.jobs[name].cloud or " ".join(task.node for task in self.jobs[name].tasks)

    def poll(self):
        self._answer("poll", "")
        jobs = {name: JobReport(j.spec, j.phase, j.tasks, j.managed, ended=j.ended) for name, j in self.jobs.items()}
        return Report(tuple(self.nodes.values()), jobs)

    def read(self, submission):
        return JobSpec(Job("", 0.0, Request.simple(round(submission.body["gpus"] * GPU))))

    def create_held(self, name, submission):
        self._answer("create_held", name)
        self.jobs.setdefault(name, Thing(JobSpec(replace(self.read(submission).job, id=name))))
        self.after("create_held", name)

    def start(self, launch):
        self._answer("start", launch.job)
        if (job := self.jobs[launch.job]).phase is Phase.WAITING:
            job.phase, job.tasks, job.cloud, job.starts = Phase.RUNNING, launch.tasks, launch.cloud, job.starts + 1
            job.deadline = launch.deadline
        self.after("start", launch.job)

    def extend(self, job, deadline):
        self._answer("extend", job)
        self.jobs[job].deadline = deadline

    def check_stop(self, job):
        self._answer("check", job)

    def stop(self, job, why):
        self._answer("stop", job)
        if self.jobs[job].phase in (Phase.STARTING, Phase.RUNNING):
            self.jobs[job].phase = Phase.STOPPING
            if self.prompt:
                self.let_go(job)
        self.after("stop", job)

    def cancel(self, job):
        self._answer("cancel", job)
        self.jobs.pop(job, None)

    def set_pending_reason(self, job, why):
        self.told[job] = why

    def _answer(self, verb, job):
        self.before(verb, job)
        if not self.reachable:
            raise UnreachableError("cut off")
        if verb != "poll":
            self.calls.append((verb, job))
        if (verb, job) in self.refuses:
            raise RefusedError(f"no {verb}", self.refuses[verb, job])


class Bench:
    def __init__(self, *clusters, policy="auto", clouds=(), cap=None, teams=(), now=1_000_000.0, **settings):
        self.clusters = {each.setup.name: each for each in clusters}
        owned = tuple(Cluster(name, ()) for name, each in self.clusters.items() if name not in each.setup.clouds)
        reaches = {name: Reach(each.setup.settings, dict(each.setup.clouds)) for name, each in self.clusters.items()}
        fleet = LiveFleet(Fleet(owned, teams, clouds, cap), reaches)
        self.settings = Settings(fleet, preset(policy) if isinstance(policy, str) else policy, **settings)
        self.now, self.store = now, Store(Path("state"))
        self.restart()

    def restart(self):
        """As after kill -9: only the disk and the clusters are left."""
        journal = Journal(self.store)
        journal.take_charge()
        self.sites = {name: Site(each, threading.Event(), lambda: None) for name, each in self.clusters.items()}
        self.driver = Driver(self.settings, journal, self.sites)
        self.desk = self.driver.desk

    def settle(self, seconds=0.0, rounds=8):
        self.now += seconds
        for _ in range(rounds):
            for site in self.sites.values():
                site.cycle()
            self.driver.turn(self.now)
        return self

    def submit(self, gpus, **fields):
        submission = Submission("ada", "memory", {"gpus": gpus}, **fields)
        self.desk.now = self.now
        job = self.driver.accept(self.driver.draft(submission, asks_of(submission, self.sites)))
        self.driver.turn(self.now)
        return job

    def view(self, job):
        record = self.desk.records.get(job)
        return job_view(self.desk, record) if record else self.desk.journal.ended_job(job)

    @property
    def state(self):
        return self.desk.scheduler.state

    def holdings(self):
        return {
            node: sorted((s.job, s.devices) for s in each.tasks)
            for node, each in zip(self.desk.atlas.places, self.state.ledger.nodes, strict=True)
        }

"""The control loop on clusters in memory, with no threads and a clock that the test moves."""

import math
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from gpufleet.backends.base import (
    Backend,
    JobReport,
    JobSpec,
    NodeReport,
    Phase,
    PlacedTask,
    Progress,
    Report,
    Setup,
    Submission,
)
from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.controller.clusters.admission import specs_of
from gpufleet.controller.clusters.shadow import ShadowBackend
from gpufleet.controller.clusters.worker import BackendWorker
from gpufleet.controller.loop import ControlLoop
from gpufleet.controller.pages.job_filter import JobFilter
from gpufleet.controller.pages.jobs import UnfinishedJobs
from gpufleet.controller.settings import Settings
from gpufleet.controller.state.job_index import JobIndex
from gpufleet.controller.status.jobs import job_view
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.job_store import JobStore
from gpufleet.formats.backends.base import BackendSection, PoolSection
from gpufleet.formats.backends.live_fleet import BackendConfig, LiveFleet
from gpufleet.model.fleet import Cluster, Fleet, Node
from gpufleet.model.job import Job, Request
from gpufleet.model.units import GPU
from gpufleet.policy.presets import preset

REPLAY_START = 2.0**30
"""Stands for a replay's time 0, since `auto` ranks waiting jobs anew at multiples of powers of two."""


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
    progress: Progress | None = None
    time_used: float = 0.0


class Memory(Backend):
    """A cluster that outlives its controllers. A stopped job keeps its tasks until `let_go`, unless `prompt`."""

    def __init__(self, name, sizes, clouds=(), leaves=(), types=(), **settings):
        pools = {cloud: PoolSection() for cloud in clouds}
        super().__init__(Setup(name, BackendSection(kind="memory", **settings), Path(name), clouds=pools))
        self.nodes = {
            f"n{index}": NodeReport(
                Node.uniform(f"n{index}", size, types[index] if types else ""), leaf=leaves[index] if leaves else ""
            )
            for index, size in enumerate(sizes)
        }
        self.jobs, self.told, self.calls = {}, {}, []
        self.reachable = self.prompt = True
        self.refuses = {}  # (verb, job) to the node at fault, or ""
        self.before = self.after = lambda verb, job: None

    def add(self, name, gpus, on=None, managed=True, nodes=None, time=0.0, workers=0, label="", **labels):
        job = Job(name, time, Request.simple(round(gpus * GPU), workers=workers), name=label, **labels)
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
        jobs = {
            name: JobReport(j.spec, j.phase, j.tasks, j.managed, ended=j.ended, progress=j.progress)
            for name, j in self.jobs.items()
        }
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
            job.deadline, job.time_used = launch.deadline, launch.time_used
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


def live_fleet(clusters, clouds=(), cap=None, teams=(), gpu_weights=()):
    owned = tuple(Cluster(each.setup.name, ()) for each in clusters if each.setup.name not in each.setup.clouds)
    configs = {each.setup.name: BackendConfig(each.setup.settings, dict(each.setup.clouds)) for each in clusters}
    return LiveFleet(Fleet(owned, teams, clouds, cap, gpu_weights=gpu_weights), configs)


class Bench:
    """`controller` is the controller's state, and `state` the scheduler's."""

    def __init__(self, *clusters, policy="auto", clouds=(), cap=None, teams=(), now=1_000_000.0, **settings):
        self.clusters = clusters
        recipe = preset(policy) if isinstance(policy, str) else policy
        self.settings = Settings(live_fleet(clusters, clouds, cap, teams), recipe, **settings)
        self.now, self.database = now, Database(Path("state"))
        self.restart()

    def restart(self):
        """As after kill -9: only the disk and the clusters are left."""
        store = JobStore(self.database)
        store.become_only_writer()
        self.workers = {each.setup.name: self._worker(each) for each in self.clusters}
        self.loop = ControlLoop(self.settings, store, self.workers)
        self.controller, self.wake_at = self.loop.state, math.inf
        return self

    def _worker(self, backend):
        return BackendWorker(ShadowBackend(backend) if self.settings.shadow else backend, threading.Event(), lambda: 0)

    def edit(self, *clusters, **fleet):
        """As if the fleet file now had these."""
        self.clusters, self.settings = clusters, replace(self.settings, fleet=live_fleet(clusters, **fleet))
        self.workers = {each.setup.name: self.workers.get(each.setup.name) or self._worker(each) for each in clusters}
        self.loop.reconfigure(self.settings, self.workers)
        self.loop.run_once(self.now)
        return self.settle()

    def settle(self, seconds=0.0, rounds=8):
        self.now += seconds
        for _ in range(rounds):
            for worker in self.workers.values():
                worker.cycle()
            self.wake_at = self.loop.run_once(self.now)
        if self.loop.ready:
            self._check_index()
        return self

    def _check_index(self):
        state, anew = self.controller, JobIndex()
        for record in state.records.values():
            anew.update(record)
        assert vars(state.job_index) == vars(anew)
        listed, _ = UnfinishedJobs(state).find("unfinished", JobFilter())
        assert sorted(each.job.id for each in listed) == sorted(state.records)

    def submit(self, gpus, **fields):
        submission = Submission("ada", "memory", {"gpus": gpus}, **fields)
        self.controller.now = self.now
        self.loop.accept(record := self.loop.new_record(submission, specs_of(submission, self.workers)))
        self.loop.run_once(self.now)
        return record.id

    def view(self, job):
        record = self.controller.records.get(job)
        return job_view(self.controller, record) if record else self.controller.store.ended_job(job)

    @property
    def state(self):
        return self.controller.scheduler.state

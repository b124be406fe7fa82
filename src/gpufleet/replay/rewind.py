"""Brings a scheduler to the state that it had at some time of a finished run, by following the run's tables."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any

import polars as pl

from gpufleet.estimate.clairvoyant import Clairvoyant
from gpufleet.estimate.history import JOBS_LEARNED_FROM
from gpufleet.formats.run import Run
from gpufleet.model.allocation import NOTHING, Allocation, TaskAllocation, Tasks
from gpufleet.model.attempt import Attempt
from gpufleet.model.events import Adopted, Cancelled, Event, Finished, NodeChanged, Stopped
from gpufleet.model.job import Job, NodeName
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.speeds import Speeds, Throughput
from gpufleet.model.units import CPU, GPU
from gpufleet.policy import registry
from gpufleet.policy.presets import preset
from gpufleet.replay.workload import jobs_of
from gpufleet.scheduler.features.reranking import Reranking
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.starts.expected import ExpectedStarts
from gpufleet.scheduler.view import SchedulerOptions

_Row = tuple[Any, ...]
_Step = tuple[float, Callable[..., None], _Row]
_STAGES_THAT_DECIDE = ("types", "cluster", "room", "reserve", "tidy", "burst", "split")


class Rewind:
    """The scheduler is told what happened up to the time given to `advance`, and nothing later. It decides nothing.

    `starts` learns from the waits on the way. Neither knows of links, or of the jobs that are in a cloud.
    """

    def __init__(self, run: Run, until: float = math.inf) -> None:
        """With `until`, it can go no further, and a long run's earliest jobs are left out."""
        rows = run.jobs.filter(pl.col("state") == "finished", pl.col("submit_time") <= until)
        if until < math.inf and len(ends := rows.filter(pl.col("end_time") <= until)["end_time"]) > JOBS_LEARNED_FROM:
            rows = rows.filter(pl.col("end_time") >= ends.sort()[-JOBS_LEARNED_FROM])
        self.scheduler = _scheduler_of(run, rows)
        self._state, self._jobs = self.scheduler.state, {job.id: job for job in _jobs_in(rows)}
        self._numbers = {name: number for number, name in enumerate(run.fleet.node_names)}
        self._away: dict[str, tuple[int, float]] = {}  # the attempts and progress of jobs that went to a cloud
        self._classes: dict[int, RequestClass] = {}  # by their numbers in the run
        self._reasons: dict[int, Reason] = {}
        self._joined: list[Entry] = []
        self.starts = ExpectedStarts(self._state)
        self._steps = sorted(self._steps_of(run, rows.select("job_id")), key=lambda step: step[0])[::-1]

    def advance(self, time: float) -> Scheduler:
        steps = self._steps
        while steps and (now := steps[-1][0]) <= time:
            self.scheduler.apply(now, ())
            while steps and steps[-1][0] == now:
                _, take, row = steps.pop()
                take(*row)
            joined, self._joined = self._joined, []
            if joined:
                self._rerank()
            self.starts.observe(joined, now)
        self.scheduler.apply(time, ())
        self._rerank()
        return self.scheduler

    def _rerank(self) -> None:
        if reranking := self._state.find(Reranking):
            reranking.before_scheduling()

    def _steps_of(self, run: Run, jobs: pl.DataFrame) -> Iterator[_Step]:
        """In the order that they take at one instant."""

        def own(table: pl.DataFrame) -> pl.DataFrame:
            return table.join(jobs, on="job_id", how="semi", maintain_order="left")

        tasks = pl.struct("cluster", "node", "gpus", "devices", "task_group")
        stays = own(run.allocations).group_by("job_id", "run", "start_time", "end_time", maintain_order=True).agg(tasks)
        lost = run.stops.select("job_id", "run", "lost_seconds").rows_by_key(["job_id", "run"], unique=True)
        starts, machines_up = list[_Step](), {}
        for job, number, start, end, held in stays.iter_rows():
            stop = lost.get((job, number))
            if not held[0]["node"]:
                machines_up[job, number] = start
                yield end, self._leave_cloud, (job, number, start, stop)
            elif end > start:
                yield end, self._leave_nodes, (job, stop)
                starts.append((start, self._start, (job, number, held)))
            else:
                yield start, self._start, (job, number, held)
                yield end, self._leave_nodes, (job, stop)
        for cluster, node, start, end in run.outages.iter_rows():
            yield start, self._apply, (NodeChanged(self._numbers[cluster, node], up=False),)
            yield end, self._apply, (NodeChanged(self._numbers[cluster, node], up=True),)
        yield from starts
        for job, number, ordered in own(run.rentals).select("job_id", "run", "start_time").iter_rows():
            yield ordered, self._rent, (job, machines_up.get((job, number), ordered))
        for job, line, start, _ in own(run.waits).filter(pl.col("line") >= 0).iter_rows():
            yield start, self._wait, (job, line)
        for job, number, time, speed in own(run.speeds).iter_rows():
            yield time, self._set_speed, (job, number, speed)
        for line, time, cause, *details in run.reasons.filter(pl.col("line") >= 0).iter_rows():
            yield time, self._set_reason, (line, Reason(Cause(cause), *details))

    def _apply(self, event: Event) -> None:
        self.scheduler.apply(self._state.now, (event,))

    def _so_far(self, job: str) -> tuple[int, float]:
        entry = self._state.entries.get(job)
        return (entry.attempts, entry.progress) if entry else self._away.get(job, (0, 0.0))

    def _wait(self, job: str, line: int) -> None:
        if job not in self._state.entries:
            if job not in self._away:  # one that depended on others is as old as its wait in the queue
                self._jobs[job] = replace(self._jobs[job], submit_time=self._state.now)
            self._apply(Adopted(self._jobs[job], NOTHING, self._state.now, *self._so_far(job)))
        if entry := self._state.entries.get(job):  # unless only a cloud can take it
            self._joined.append(entry)
            self._classes[line] = entry.request_class
            if line in self._reasons:
                self._set_reason(line, self._reasons[line])

    def _set_reason(self, line: int, reason: Reason) -> None:
        self._reasons[line] = reason
        if line in self._classes:
            self._classes[line].reason = self._classes[line].diagnosis = reason

    def _start(self, job: str, number: int, held: list[dict[str, Any]]) -> None:
        allocation = Allocation(_tasks(self._jobs[job], held, self._numbers))
        self._apply(Adopted(self._jobs[job], allocation, self._state.now, number, self._so_far(job)[1]))
        self.starts.end_wait(job, self._state.now, started=True)

    def _set_speed(self, job: str, number: int, speed: float) -> None:
        if (entry := self._state.entries.get(job)) and entry.attempt and entry.attempt.number == number:
            entry.attempt.set_speed(self._state.now, speed)

    def _leave_nodes(self, job: str, stop: _Row | None) -> None:
        if job in self._state.entries:
            self._apply(Stopped(job, *stop) if stop else Finished(job))

    def _rent(self, job: str, start: float) -> None:
        self.starts.end_wait(job, start, started=True)
        self._away[job] = self._so_far(job)
        if job in self._state.entries:
            self._apply(Cancelled(job))

    def _leave_cloud(self, job: str, number: int, start: float, stop: _Row | None) -> None:
        attempt = Attempt(job, number, NOTHING, start, self._so_far(job)[1], self._state.restart_cost)
        self._away[job] = number + 1, attempt.close(self._state.now, *stop or ())
        if not stop:
            self._state.estimator.learn(self._jobs[job], self._away.pop(job)[1])


def _scheduler_of(run: Run, jobs: pl.DataFrame) -> Scheduler:
    how = run.summary
    changes = {
        step if name == "use" else f"{step}.{name}": value
        for step, stage in how["stages"].items()
        for name, value in stage.items()
    }
    knows = Clairvoyant(dict(jobs.select("job_id", "duration").iter_rows())) if how["clairvoyant"] else None
    recipe = registry.amend(registry.amend(preset("fifo"), changes), dict.fromkeys(_STAGES_THAT_DECIDE))
    options = SchedulerOptions(how["routing"], how["restart_cost"], how["seed"], learns=True)
    speeds = Speeds(starmap(Throughput, run.throughputs.iter_rows())) if len(run.throughputs) else None
    return Scheduler(run.fleet, registry.build(recipe, knows), options, speeds=speeds)


def _jobs_in(rows: pl.DataFrame) -> Iterator[Job]:
    """Without dependencies, since the tables say when each job joined its queue."""
    return jobs_of(
        rows.with_columns(
            gpus=(pl.col("gpus") * GPU).round().cast(pl.Int64),
            cpus=(pl.col("cpus") * CPU).round().cast(pl.Int64),
            memory="memory_bytes",
            data="data_bytes",
            workers=pl.col("workers").fill_null(0),
            depends_on=pl.lit(""),
        )
    )


def _tasks(job: Job, rows: list[dict[str, Any]], numbers: dict[NodeName, int]) -> Tasks:
    """Where an older run names no task group, a row is taken to be of the first group that has such a task left."""
    tasks, groups = [], job.request.groups
    left = [group.count for group in groups]
    for cluster, node, gpus, listed, named in (row.values() for row in rows):
        devices, amount = tuple(map(int, listed.split())), round(gpus * GPU)
        likely = (n for n, group in enumerate(groups) if left[n] and group.gpus == amount)
        number = next(likely, 0) if named is None else named
        group = groups[number]
        left[number] -= 1
        part, whole = (amount, group.gpus) if group.splits and amount else (1, 1)
        cpus, memory = (-(-each * part // whole) for each in (group.cpus, group.memory))
        share = min(amount, GPU) or GPU
        tasks.append(TaskAllocation(job.id, numbers[cluster, node], devices, share, cpus, memory, number))
    return tuple(tasks)

"""Brings one job's record, its cluster and the scheduler into agreement, whatever state each is in.

Nothing here depends on how that state came about, so the same code serves a new report, a restart
and a cluster that has come back.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from gpufleet.backends.base import JobReport, Phase, PlacedTask
from gpufleet.backends.errors import RefusedError
from gpufleet.controller.clusters.admission import job_from, specs_of
from gpufleet.controller.clusters.worker import Failure
from gpufleet.controller.reconcile.evictions import Evictor
from gpufleet.controller.reconcile.fractions import BESIDE_ANOTHER_USER, keep_users_apart
from gpufleet.controller.reconcile.progress import note_reported_progress
from gpufleet.controller.reconcile.saves import note_reported_save
from gpufleet.controller.reconcile.shares import as_granted, note_gpu_memory
from gpufleet.controller.reconcile.transitions import JobTransitions
from gpufleet.controller.records import Eviction, EvictionState, JobRecord, Run, RunState
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.outbox import DISK_FULL
from gpufleet.model.allocation import NOTHING
from gpufleet.model.errors import InputError
from gpufleet.model.events import Adopted, Submitted, Updated
from gpufleet.model.job import Request

_READ_AGAIN = 60.0  # a submission that has not been sent, since the nodes that suit it may have changed
_CANCEL_AGAIN = 30.0


class JobReconciler:
    def __init__(self, state: ControllerState, jobs: JobTransitions, evictor: Evictor) -> None:
        self._state, self._jobs, self._evictor = state, jobs, evictor

    def reconcile(self, record: JobRecord) -> None:
        worker = self._state.workers.get(record.cluster)
        if not record.cluster:
            self._unassigned(record)
        elif worker is None:  # the check of the fleet file allows this only for jobs that may be given up
            self._jobs.end(record, Phase.FAILED, f"{record.cluster} was removed, and the job was left there as it was")
        elif worker.error:
            self._unreachable(record)
        elif worker.report and not record.pending_operations:
            record.report = worker.report.jobs.get(record.name)
            if record.report:
                self._reported(record, record.report)
            else:
                self._absent(record)
        if self._state.is_current(record):
            self._update_scheduler(record)
            self._state.job_index.update(record)

    def _unassigned(self, record: JobRecord) -> None:
        state = self._state
        if record.cancelled_by:
            self._jobs.end(record, Phase.CANCELLED, f"by {record.cancelled_by}")
        elif record.submission:
            if state.now >= record.read_at + _READ_AGAIN:
                record.read_at = state.now
                try:
                    record.specs = specs_of(record.submission, state.workers)
                    self._use_spec(record, next(iter(record.specs)))
                except InputError as error:
                    record.specs, record.last_error = {}, str(error)
            state.queue.add_at(record, record.read_at + _READ_AGAIN)

    def _unreachable(self, record: JobRecord) -> None:
        """A job that may be running keeps its nodes and its rental. Nothing else is counted on."""
        if (run := record.run) and not record.pending_operations:
            if run.state is RunState.PLANNED:
                self._jobs.fail_start(record, f"{record.cluster} does not answer", never_ran=True)
            elif run.eviction and not run.stop_was_sent:
                self._evictor.give_up(record, f"{record.cluster} does not answer")

    def _absent(self, record: JobRecord) -> None:
        state, submission = self._state, record.submission
        if record.cancelled_by:  # if it is still created there, it is cancelled as a stray copy
            self._jobs.end(record, Phase.CANCELLED, f"by {record.cancelled_by}")
        elif record.held:
            if record.run:
                self._jobs.requeue(record, f"{record.cluster} does not know it")
            record.delivered = False
            state.store.save(record)
        elif record.delivered or not submission:
            self._jobs.end(record, Phase.CANCELLED, f"it is gone from {record.cluster}")
        elif state.disk_full:
            if record.run:
                self._jobs.fail_start(record, DISK_FULL, never_ran=True)
        elif state.now >= record.deliver_at:
            record.deliver_at, done = state.now + 1, partial(self._on_created, record)
            state.outbox.add_for(
                record, lambda each: each.create_held(record.name, submission), done, needs_commit=True
            )
        else:
            state.queue.add_at(record, record.deliver_at)

    def _on_created(self, record: JobRecord, failure: Failure | None) -> None:
        if isinstance(failure, RefusedError):
            self._jobs.fail_start(record, f"{record.cluster} refused it: {failure}", never_ran=True)
            record.avoids.add((record.cluster, ""))
            record.cluster, record.read_at = "", 0.0
            self._state.store.save(record)

    def _reported(self, record: JobRecord, report: JobReport) -> None:
        state = self._state
        if not record.delivered:
            record.delivered = True
            state.store.save(record)
            state.store.add_event(state.now, record, "sent", f"sent to {record.cluster} as {record.name}")
            if report.spec.rules and record.run and record.run.state is RunState.PLANNED:
                # Its rules are known only now that it is in the cluster.
                self._jobs.fail_start(record, f"it is placed again, by the rules of {record.cluster}", never_ran=True)
        if report.phase.ended:
            cancelled = record.cancelled_by and report.phase is not Phase.SUCCEEDED
            phase, why = (Phase.CANCELLED, f"by {record.cancelled_by}") if cancelled else (report.phase, report.note)
            if cancelled and report.phase is Phase.CANCELLED and report.note:
                why += f"; {report.note}"
            self._jobs.end(record, phase, why, report.ended)
            state.outbox.forget(record.cluster, record.name)
            return
        record.managed = report.managed
        if report.spec is not record.specs.get(record.cluster):
            record.specs = {record.cluster: report.spec}
            # A scheduler that knows no gangs binds the first pods before the others exist.
            grew = report.spec.job.request.workers > record.job.request.workers
            if not record.run or report.phase is Phase.WAITING or (grew and state.workers[record.cluster].simulated):
                self._use_spec(record, record.cluster)
        if self._is_abandoned_start(record, report):
            self._undo_start(record, report)
        elif report.phase not in (Phase.HELD, Phase.WAITING):
            self._on_nodes(record, report)
        elif record.run:
            note_reported_save(state, record, record.run, report.saved)
            self._not_on_nodes(record, record.run, report)
        if record.cancelled_by and not record.pending_operations:
            if state.now >= record.cancel_at:
                record.cancel_at = state.now + _CANCEL_AGAIN
                state.outbox.add_for(record, lambda backend: backend.cancel(record.name))
            state.queue.add_at(record, record.cancel_at)

    def _use_spec(self, record: JobRecord, cluster: str) -> None:
        job = job_from(record.specs[cluster], record.id, record.job.submit_time, record.submission)
        if job != record.job:
            record.job = job
            self._state.store.save(record)

    def _is_abandoned_start(self, record: JobRecord, report: JobReport) -> bool:
        """A start was given up, and the cluster has yet to undo it. The job holds nothing that could be adopted."""
        if record.run or record.held or report.tasks or not record.managed:
            return False
        return report.phase in (Phase.STARTING, Phase.STOPPING) and bool(record.submission or report.unfinished)

    def _undo_start(self, record: JobRecord, report: JobReport) -> None:
        state = self._state
        if report.phase is Phase.STARTING and not record.cancelled_by and state.now >= record.back_off_until:
            record.back_off_until = state.now + 1
            state.outbox.add_for(record, lambda backend: backend.stop(record.name, "its start was given up"))

    def _not_on_nodes(self, record: JobRecord, run: Run, report: JobReport) -> None:
        """The job has a run, but its cluster says that it holds nothing."""
        state, eviction = self._state, run.eviction
        if run.state is RunState.SIMULATED:
            if eviction:
                self._evictor.advance(record, eviction)
        elif eviction and eviction.start_failed:
            self._jobs.fail_start(record, eviction.reason)
        elif record.held:
            self._jobs.requeue(record, "the state was restored from a backup", report.ended)
        elif eviction or run.has_run:
            why = eviction.reason if eviction else f"{record.cluster} took it off its nodes"
            self._jobs.requeue(record, why, report.ended)
        elif report.declined and (run.start_was_sent or report.phase is Phase.HELD):
            self._jobs.fail_start(record, report.note, never_ran=True, back_off=False)
        elif run.start_was_sent:
            self._jobs.fail_start(record, report.note or f"{record.cluster} put it back in the queue")
        elif record.cancelled_by:
            return
        elif state.disk_full:
            self._jobs.fail_start(record, DISK_FULL, never_ran=True)
        elif report.phase is Phase.WAITING:
            if run.may_have_started or keep_users_apart(state, record, run):
                self._jobs.launch(record, run)
            else:
                self._jobs.fail_start(record, BESIDE_ANOTHER_USER, never_ran=True, back_off=False)
        elif state.now >= run.start_deadline:
            self._jobs.fail_start(record, report.note, never_ran=not run.may_have_started)
        else:
            state.queue.add_at(record, run.start_deadline)

    def _on_nodes(self, record: JobRecord, report: JobReport) -> None:
        """The cluster says that the job is starting, running or stopping."""
        state, run = self._state, record.real_run
        report = as_granted(run, report)
        if run and report.exact_devices and (tasks := _on_reported_devices(run.tasks, report.tasks)) != run.tasks:
            run.tasks = tasks
            state.store.save(record)
            state.events.adopt(record)
        if run is None or self._is_elsewhere(record, run, report):
            run = self._jobs.adopt(record, report)
        elif (tasks := _with_extra_resources(run.tasks, report.tasks)) != run.tasks:
            run.tasks = tasks
            state.events.adopt(record)
        elif report.shrunk and not run.eviction and 0 < len(report.tasks) < len(run.tasks):
            run.tasks = _still_used(run.tasks, report.tasks)
            state.store.save(record)
            state.events.adopt(record)
        elif state.workers[record.cluster].backend.resizes_jobs and report.phase is Phase.RUNNING and not run.eviction:
            self._follow_resize(record, run, report)
        run.seen_at = state.now
        if record.held:  # now it is known what has become of it
            record.held = False
            state.store.save(record)
        if run.paid_until < math.inf:
            state.queue.add_at(record, run.paid_until)  # to see whether it outstays its deadline
        if report.phase is Phase.RUNNING and not run.has_run:
            self._jobs.confirm(record, run, report)
        note_reported_save(state, record, run, report.saved)
        note_reported_progress(state, record, run, report.progress)
        note_gpu_memory(state, record, run, report.gpu_memory)
        if not record.managed or record.cancelled_by:
            return
        if not run.eviction and state.now >= record.protected_until:
            if report.phase is Phase.STARTING:
                self._starting(record, run, report)
            elif record.job.checkpointable and (drained := self._drained_node(record, run)):
                run.eviction = Eviction(f"node {drained} is drained")
        if record.run is not run or record.pending_operations:
            return
        if run.eviction:
            self._evictor.advance(record, run.eviction)
        elif state.now < run.paid_until < math.inf and run.paid_until != run.sent_deadline:
            self._jobs.extend(record, run, run.paid_until)

    def _follow_resize(self, record: JobRecord, run: Run, report: JobReport) -> None:
        """The same tasks may have other amounts, or be in other groups because a rule now tells them apart."""
        was, now = record.job.request, report.spec.job.request
        if run.share:  # it is reported as asking for the share that it was given
            return
        if was.groups != now.groups and was.workers == now.workers and _by_node(run.tasks) == _by_node(report.tasks):
            reported = list(report.tasks)
            alike = (reported.pop([each[:2] for each in reported].index(task[:2])) for task in run.tasks)
            run.tasks = tuple(each._replace(devices=task.devices) for task, each in zip(run.tasks, alike, strict=True))
            self._use_spec(record, record.cluster)
            self._state.events.adopt(record)

    def _starting(self, record: JobRecord, run: Run, report: JobReport) -> None:
        """A job that has run is starting again when one of its workers has been replaced."""
        state = self._state
        # Nothing would make its bound pods again, so a start that has gone that far is never undone.
        must_go_on = (
            report.unfinished and report.tasks and not (record.job.restartable or record.submission or run.rental)
        )
        if not run.start_was_sent:
            self._jobs.launch(record, run)
        elif not run.has_run and state.now >= run.start_deadline and not must_go_on:
            why = report.note or "it was still starting when its time for that ran out"
            run.eviction = Eviction(why, state=EvictionState.ALLOWED, start_failed=True)
        elif report.unfinished and state.now >= run.resume_at:
            run.resume_at = state.now + 1
            self._jobs.send_start(record, run)
        else:
            state.queue.add_at(record, run.resume_at if report.unfinished else run.start_deadline)

    def _drained_node(self, record: JobRecord, run: Run) -> str:
        return next((task.node for task in run.tasks if (record.cluster, task.node) in self._state.drained), "")

    def _is_elsewhere(self, record: JobRecord, run: Run, report: JobReport) -> bool:
        """A job that we run keeps all its nodes while it uses any. Another scheduler's has just what is reported."""
        worker = self._state.workers[record.cluster]
        if run.rental:
            return any((record.cluster, task.node) in self._state.nodes for task in report.tasks)
        if not record.managed or worker.simulated:
            return sorted(task[:4] for task in report.tasks) != sorted(task[:4] for task in run.tasks)
        if worker.backend.assigns_devices:
            # A run is booked on some devices even if its report names none, so only those that are named count.
            return len(report.tasks) != len(run.tasks) or any(
                theirs.node != ours.node or not set(theirs.devices) <= set(ours.devices)
                for theirs, ours in zip(report.tasks, run.tasks, strict=True)
            )
        booked = _totals(run.tasks, "gpus")
        return any(node not in booked or gpus > booked[node] for node, gpus in _totals(report.tasks, "gpus").items())

    def _update_scheduler(self, record: JobRecord) -> None:
        state, run, before = self._state, record.run, record.scheduled_as
        if run:
            state.queue.add_at(record, record.protected_until)
        elif not self._may_start(record):
            state.queue.add_at(record, record.back_off_until)
            entry = state.entries.get(record.id)
            if not (entry and entry.nomination and not record.cancelled_by):  # a job that moves is held for a moment
                state.events.withdraw(record)
            return
        elif record.avoids and state.now < record.avoids_nodes_until:
            state.queue.add_at(record, record.avoids_nodes_until)
        elif record.avoids:
            record.avoids = {(cluster, node) for cluster, node in record.avoids if not node}
        job = state.constrained(record)
        if before and not run and (_size(before.request), before.owner) != (_size(job.request), job.owner):
            state.events.withdraw(record)
        if record.scheduled_as:
            if job != before and not (run and _size(record.scheduled_as.request) != _size(job.request)):
                state.events.add(Updated(job), about=record)
                record.scheduled_as = job
        elif run:
            state.events.adopt(record)
        elif not record.rejected or record.rejected[0] != job:
            record.scheduled_as, record.rejected = job, None
            again = Adopted(job, NOTHING, state.now, record.runs, record.progress)
            state.events.add(again if record.runs else Submitted(job))

    def _may_start(self, record: JobRecord) -> bool:
        if record.held or record.cancelled_by or self._state.disk_full:
            return False
        if not record.managed or not record.specs or self._state.now < record.back_off_until:
            return False
        report = record.report
        return report is None or not (report.phase is Phase.HELD or self._is_abandoned_start(record, report))


def _size(request: Request) -> Request:
    return request.on_any_node()._replace(clusters=())


def _by_node(tasks: Sequence[PlacedTask]) -> list[tuple[str, int]]:
    return sorted(task[:2] for task in tasks)


def _totals(tasks: Sequence[PlacedTask], amount: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    for task in tasks:
        totals[task.node] += getattr(task, amount)
    return totals


def _on_reported_devices(booked: tuple[PlacedTask, ...], reported: tuple[PlacedTask, ...]) -> tuple[PlacedTask, ...]:
    """The booked tasks, with the GPUs that they really have on each node where all of them are reported."""
    tasks, positions, real = list(booked), defaultdict(list), defaultdict(list)
    for index, task in enumerate(booked):
        positions[task.node].append(index)
    for task in reported:
        real[task.node].append(task)
    for node, ours in positions.items():
        theirs = real[node]
        if len(theirs) < len(ours) or any(task.gpus and not task.devices for task in theirs):
            continue
        if sorted((booked[i].gpus, booked[i].devices) for i in ours) != sorted((t.gpus, t.devices) for t in theirs):
            for index, task in zip(ours, theirs, strict=False):
                tasks[index] = task
            tasks += theirs[len(ours) :]
    return tuple(tasks)


def _still_used(booked: tuple[PlacedTask, ...], reported: tuple[PlacedTask, ...]) -> tuple[PlacedTask, ...]:
    """For each reported task the booked one that is like it, since that has its devices and its group."""
    left, kept = list(booked), []
    for task in reported:
        alike = next((index for index, each in enumerate(left) if each[:4] == task[:4]), None)
        kept.append(task if alike is None else left.pop(alike))
    return tuple(kept)


def _with_extra_resources(booked: tuple[PlacedTask, ...], reported: tuple[PlacedTask, ...]) -> tuple[PlacedTask, ...]:
    """The booked tasks, with any CPUs and memory that the cluster gave beyond them."""
    cpus, memory = (_totals(reported, amount) - _totals(booked, amount) for amount in ("cpus", "memory"))
    if not cpus and not memory:
        return booked
    return tuple(
        task._replace(cpus=task.cpus + cpus.pop(task.node, 0), memory=task.memory + memory.pop(task.node, 0))
        for task in booked
    )

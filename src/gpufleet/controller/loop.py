"""The control loop: reports become events for the scheduler, and its decisions become operations on clusters.

It has no thread or clock of its own, and reaches clusters only through their workers.
"""

import logging
import math
import secrets
import time
from collections.abc import Mapping, Sequence

from gpufleet.backends.base import NAME_PREFIX, JobSpec, Submission
from gpufleet.backends.errors import DiskFullError
from gpufleet.controller.clusters.admission import job_from
from gpufleet.controller.clusters.worker import BackendWorker
from gpufleet.controller.reconcile.decisions import DecisionHandler
from gpufleet.controller.reconcile.evictions import Evictor
from gpufleet.controller.reconcile.nodes import NodeReconciler
from gpufleet.controller.reconcile.observer import ClusterObserver
from gpufleet.controller.reconcile.reconciler import JobReconciler
from gpufleet.controller.reconcile.route_hooks import RouteHooks
from gpufleet.controller.reconcile.shares import note_unknown_profile
from gpufleet.controller.reconcile.subnets import SubnetReconciler
from gpufleet.controller.reconcile.transitions import JobTransitions
from gpufleet.controller.records import JobRecord
from gpufleet.controller.settings import Settings
from gpufleet.controller.state.checkpoint import SchedulerCheckpoint
from gpufleet.controller.state.constraints import PlacementConstraints
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.storage.job_store import JobStore
from gpufleet.controller.storage.recovery import RENTING_HELD
from gpufleet.controller.wording import listed

log = logging.getLogger("gpufleet.live")

_MOST_ROUNDS = 50  # of reconciling and scheduling in one run, where a few are usual
_PAUSE = 1.0  # seconds, after a run that has used them all


class ControlLoop:
    def __init__(self, settings: Settings, store: JobStore, workers: Mapping[str, BackendWorker]) -> None:
        self.state = state = ControllerState(settings, store, workers)
        self.ready = False  # every cluster has been polled once
        self._routes, self._subnets = RouteHooks(state), SubnetReconciler(state)
        self._jobs, self._evictor = JobTransitions(state, self._routes), Evictor(state)
        self._observer, self._checkpoint = ClusterObserver(state), SchedulerCheckpoint(state)
        self._node_reconciler = NodeReconciler(state, self._evictor, self._subnets)
        self._job_reconciler = JobReconciler(state, self._jobs, self._evictor)
        self._decisions = DecisionHandler(state, self._jobs, self._routes)
        self._outdated = dict.fromkeys(workers)  # the clusters whose nodes must be reconciled

    def run_once(self, now: float) -> float:
        """Returns when it needs to run again, if no worker has a result before."""
        state = self.state
        state.now = max(state.now, now)  # the wall clock can step back, and the scheduler's must not
        state.queue.advance(state.now)
        # 1. Take in what the clusters report.
        self._outdated |= {name: None for name, worker in state.workers.items() if self._observer.observe(worker)}
        if not self.ready and not all(worker.polled for worker in state.workers.values()):
            return math.inf
        # 2. Tell the scheduler how the fleet has changed.
        self._outdated |= dict.fromkeys(self._subnets.take_dumps())
        if self._outdated:
            self._node_reconciler.reconcile(self._outdated)
            self._outdated = {}
        if resumes := not self.ready:
            self._resume()
        # 3. Reconcile the changed jobs and run the scheduler, until all agree.
        all_agree = self._reconcile()
        self._decisions.publish_reasons()
        joined = self._decisions.take_joined()
        if resumes:  # these waits began before, and the last service has learned from them
            self._checkpoint.restore_waits()
        else:
            state.starts.observe(joined, state.now)
        if cluster := next(iter(state.ledger.clusters.values()), None):  # they all share one queue
            state.starts.read_ahead(state.scheduler.queues.of_cluster(cluster), state.now)
        tables_at = self._routes.update_tables()
        # 4. Write it down. Only then act on it.
        self.commit()
        state.outbox.flush(state.workers, state.disk_full)
        return min(self._decisions.wake_at, state.queue.next_timer(), tables_at) if all_agree else state.now + _PAUSE

    def _reconcile(self) -> bool:
        """Returns whether all agree. If not, the rest is left for the next run, so that no job can stop the service."""
        state = self.state
        self._evictor.resume_postponed()
        for _ in range(_MOST_ROUNDS):
            for record in filter(state.is_current, changed := list(state.queue.take())):
                self._job_reconciler.reconcile(record)
                self._decisions.review_reason(record)
            if self._needs_pass():
                self._schedule()
            self._evictor.resume_postponed()
            if not state.queue and not self._needs_pass():
                return True
        jobs = listed(record.id for record in changed) or "none"
        log.warning("the scheduler and the clusters still differ after %d rounds; jobs: %s", _MOST_ROUNDS, jobs)
        return False

    def _resume(self) -> None:
        """Take up what the last service left."""
        state, self.ready = self.state, True
        self._checkpoint.restore()
        state.queue.take()
        state.queue.add_all(state.records.values())  # in order of arrival
        for record in state.records.values():
            if record.run and record.cluster in state.workers:
                self._jobs.set_start_deadline(record, record.run)

    def _needs_pass(self) -> bool:
        return bool(self.state.events) or self._decisions.wake_at <= self.state.now

    def _schedule(self) -> None:
        state, began = self.state, time.perf_counter()
        if self._decisions.wake_at <= state.now:
            self._decisions.wake_at = math.inf
        for decision in state.events.step(state.now, state.constrained):
            self._decisions.handle(decision)
        state.store.counts["passes"] += 1
        state.pass_seconds += (took := time.perf_counter() - began)
        state.histograms.passes.observe(took)

    def commit(self, closing: bool = False) -> None:
        state, was_full = self.state, self.state.disk_full
        self._checkpoint.save(force=closing)
        state.webhooks.before_commit()
        try:
            state.store.commit()
            state.webhooks.after_commit(state.now)
            state.disk_full = False
        except DiskFullError as error:
            state.disk_full = True
            if not was_full:
                log.error("%s Until then no job is accepted or started.", error)
        if state.disk_full != was_full:
            state.queue.add_all(state.records.values())
            if was_full:
                log.info("the disk has room again")

    # Changes from outside. Each takes effect in the next `run_once`.

    def reconfigure(self, settings: Settings, workers: Mapping[str, BackendWorker]) -> None:
        """Take up an edited fleet file."""
        state = self.state
        state.settings, state.workers, self._outdated = settings, workers, dict.fromkeys(workers)
        state.webhooks.configure(settings.fleet.webhooks)
        state.histograms.expect(settings.fleet.fleet.queues)
        state.constraints = PlacementConstraints(settings.fleet, state.nodes)
        state.queue.add_all(state.records.values())
        for record in state.records.values():
            record.read_at = 0.0
            if record.run and record.run.rental:  # a new cap changes until when it is paid for
                state.store.save(record)

    def new_record(self, submission: Submission, specs: dict[str, JobSpec], id: str = "") -> JobRecord:
        """The record that this job would have. Its name is unlike any that a restored backup has forgotten."""
        state = self.state
        id = id or str(state.store.get("last_job", 0) + 1)
        job = job_from(next(iter(specs.values())), id, state.now, submission)
        name = f"{NAME_PREFIX}{id}-{secrets.token_hex(4)}"
        return JobRecord(job, name, submission=submission, delivered=False, specs=specs, read_at=state.now)

    def accept(self, record: JobRecord) -> None:
        """The job is on disk when this returns."""
        self.state.store.add_job(record, self.state.now)
        note_unknown_profile(self.state, record)
        self.state.records[record.id] = record
        self._observer.expect(record)
        self.state.queue.add(record)

    def cancel(self, record: JobRecord, by: str) -> None:
        record.cancelled_by = record.cancelled_by or by
        self.state.store.save(record)
        self.state.queue.add(record)

    def release(self, records: Sequence[JobRecord], renting: bool) -> None:
        """End the holds that a restore has placed."""
        state = self.state
        for record in records:
            record.held = False
            state.store.save(record)
            state.store.add_event(state.now, record, "released", "released by an administrator")
        if renting:
            state.store.set(RENTING_HELD, False)
        state.queue.add_all(state.records.values())

    def drain(self, cluster: str, node: str, drained: bool) -> None:
        state = self.state
        (state.drained.add if drained else state.drained.discard)((cluster, node))
        state.store.set("drained", sorted(state.drained))
        state.queue.add_all(record for record in state.records_in(cluster) if record.run)
        self._outdated[cluster] = None

"""What the scheduler has learned and spent, across a restart."""

from collections.abc import Iterator
from dataclasses import replace

from gpufleet.backends.base import JobReport, JobSpec, Phase
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.speeds import type_of_run
from gpufleet.controller.state.usage import load_budgets
from gpufleet.estimate.history import JOBS_LEARNED_FROM, JobLife, learn_again
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.model.allocation import NOTHING
from gpufleet.model.attempt import Attempt
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job

_LEARNED, _PAST_WAITS = "learned", "past_waits"
_JOBS_IN_THE_MIX = 20_000
_ITEMS_PER_SECOND = 1000  # saving takes time for each job and node, so a large fleet saves less often


class SchedulerCheckpoint:
    def __init__(self, state: ControllerState) -> None:
        self._state, self._saved_at, self._saved_passes = state, 0.0, 0
        self._saved_waits = 0
        self._saved_fleet: Fleet | None = None

    def restore(self) -> None:
        """Call it once the scheduler has the nodes, and before it has any job."""
        state, accounts = self._state, self._state.ledger.accounts
        state.scheduler.apply(state.now, ())
        state.scheduler.restore(state.store.get(_LEARNED, {}))
        accounts.reset(accounts.cap, state.store.bills(), (), state.now)
        load_budgets(state)
        past = state.store.past_jobs(JOBS_LEARNED_FROM)
        for life in past[-_JOBS_IN_THE_MIX:]:
            state.scheduler.learn_from(self._constrained(life.job), None)
        # A cluster may give a later job the same name.
        past = [life._replace(job=replace(life.job, id=f" {number}")) for number, life in enumerate(past)]
        learn_again(state.scheduler.state.estimator, [*past, *self._present_lives()])

    def restore_waits(self) -> None:
        """Call it once the scheduler has the jobs."""
        self._state.starts.restore(self._state.store.get(_PAST_WAITS, []))
        self._saved_waits = self._state.starts.changes

    def _present_lives(self) -> Iterator[JobLife]:
        """Without the jobs that have ended meanwhile, which are learned from when they are reconciled."""
        state = self._state
        for record in state.records.values():
            worker = state.workers.get(record.cluster)
            report = worker.report.jobs.get(record.name) if worker and worker.report else None
            if not (report and report.phase.ended):
                yield JobLife(record.job, self._work_done(record, report), state.now, present=True)

    def _work_done(self, record: JobRecord, report: JobReport | None) -> float:
        state, run = self._state, record.run
        if not report or report.phase is not Phase.RUNNING or not (since := run.since if run else report.started):
            return record.progress
        number, restart_cost = max(0, record.runs - 1), state.settings.restart_cost
        attempt = Attempt(record.id, number, NOTHING, since, record.progress, restart_cost)
        if state.speeds and run:
            attempt.speed = state.speeds.on(record, type_of_run(record, run, state.ledger))
        return attempt.progress_at(state.now)

    def _constrained(self, job: Job) -> Job:
        """A job that was found in a cluster could go nowhere else."""
        cluster, was_found, _ = job.id.partition("/")
        specs = dict.fromkeys([cluster] if was_found else self._state.workers, JobSpec(job))
        return self._state.constraints.apply(JobRecord(job, "", specs=specs), self._state.now, may_rent=True)

    def save(self, force: bool = False) -> None:
        """As part of the next commit. The fleet is saved for `export`."""
        state, passes, fleet = self._state, self._state.store.counts["passes"], self._state.nodes.fleet
        pause = (len(state.entries) + len(state.ledger.nodes)) // _ITEMS_PER_SECOND
        if state.now < self._saved_at + pause and not force:
            return
        if state.starts.changes != self._saved_waits:
            self._saved_at, self._saved_waits = state.now, state.starts.changes
            state.store.set(_PAST_WAITS, state.starts.save())
        if passes == self._saved_passes:
            return
        self._saved_at, self._saved_passes = state.now, passes
        if (learned := state.scheduler.save()) != state.store.get(_LEARNED, {}):
            state.store.set(_LEARNED, learned)
        fleet = replace(fleet, currency=state.settings.fleet.fleet.currency)
        if fleet != self._saved_fleet and fleet.gpus:
            self._saved_fleet = fleet
            state.store.set("fleet", fleet_as_yaml(fleet))

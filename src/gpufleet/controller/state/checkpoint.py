"""What the scheduler has learned and spent, across a restart."""

from dataclasses import replace

from gpufleet.backends.base import JobSpec
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.usage import load_budgets
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job

_LEARNED = "learned"
_JOBS_LEARNED_FROM, _JOBS_IN_THE_MIX = 50_000, 20_000
_ITEMS_PER_SECOND = 1000  # saving takes time for each job and node, so a large fleet saves less often


class SchedulerCheckpoint:
    def __init__(self, state: ControllerState) -> None:
        self._state, self._saved_at, self._saved_passes = state, 0.0, 0
        self._saved_fleet: Fleet | None = None

    def restore(self) -> None:
        """Call it once the scheduler has the nodes, and before it has any job."""
        state, accounts = self._state, self._state.ledger.accounts
        state.scheduler.apply(state.now, ())
        state.scheduler.restore(state.store.get(_LEARNED, {}))
        accounts.reset(accounts.cap, state.store.bills(), (), state.now)
        load_budgets(state)
        past = state.store.past_jobs(_JOBS_LEARNED_FROM)
        for index, (job, duration) in enumerate(past):
            in_mix = len(past) - index <= _JOBS_IN_THE_MIX
            state.scheduler.learn_from(self._constrained(job) if in_mix else job, duration, counts_as_demand=in_mix)

    def _constrained(self, job: Job) -> Job:
        """A job that was found in a cluster could go nowhere else."""
        cluster, was_found, _ = job.id.partition("/")
        specs = dict.fromkeys([cluster] if was_found else self._state.workers, JobSpec(job))
        return self._state.constraints.apply(JobRecord(job, "", specs=specs), self._state.now, may_rent=True)

    def save(self, force: bool = False) -> None:
        """As part of the next commit. The fleet is saved for `export`."""
        state, passes, fleet = self._state, self._state.store.counts["passes"], self._state.nodes.fleet
        pause = (len(state.entries) + len(state.ledger.nodes)) // _ITEMS_PER_SECOND
        if passes == self._saved_passes or (state.now < self._saved_at + pause and not force):
            return
        self._saved_at, self._saved_passes = state.now, passes
        if (learned := state.scheduler.save()) != state.store.get(_LEARNED, {}):
            state.store.set(_LEARNED, learned)
        fleet = replace(fleet, currency=state.settings.fleet.fleet.currency)
        if fleet != self._saved_fleet and fleet.gpus:
            self._saved_fleet = fleet
            state.store.set("fleet", fleet_as_yaml(fleet))

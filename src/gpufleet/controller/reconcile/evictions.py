"""Stops jobs: only when all of a plan's victims can be stopped, only a few at a time, and with a time limit."""

from functools import partial
from itertools import takewhile

from gpufleet.backends.errors import RefusedError
from gpufleet.controller.clusters.worker import Failure
from gpufleet.controller.records import Eviction, EvictionState, JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.model.events import StopFailed
from gpufleet.model.reason import Cause
from gpufleet.scheduler.preemption.rights import RIGHTS

_STOP_TIMEOUT = 900.0  # after which the job's nodes are no longer counted on
_PROTECTION = 60.0  # for a job that could not be stopped, before it may be chosen again
_WHATEVER_IS_LOST = (*RIGHTS, Cause.LEASE_ENDED, Cause.BUDGET_SPENT, Cause.TERM_ENDED)


class Evictor:
    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self._in_progress: dict[JobRecord, Eviction] = {}
        self._postponed: dict[JobRecord, None] = {}

    def advance(self, record: JobRecord, eviction: Eviction) -> None:
        """Take the eviction's next step."""
        state, name = self._state, record.name
        if eviction.state is EvictionState.SENT:
            if state.now >= eviction.deadline:
                self.give_up(record, "it has not left")
            state.queue.add_at(record, eviction.deadline)
        elif eviction.state is EvictionState.REQUESTED:
            # Each victim is checked with those before it, so that only the ones beyond a shared budget are refused.
            earlier = takewhile(lambda each: each is not record, eviction.victims)
            others = [each.name for each in earlier if each.cluster == record.cluster]
            checked = partial(self._on_checked, record, eviction)
            by_class = eviction.by_priority_class
            state.outbox.add_for(record, lambda backend: backend.check_stop_with(name, others, by_class), checked)
        elif not self._may_send(record, eviction):
            self._postponed[record] = None
        elif overdue := next(filter(self._would_lose_too_much, eviction.victims), None):
            self.give_up(overdue, "it would by now lose more work than it agreed to")
        else:
            eviction.state, eviction.deadline = EvictionState.SENT, state.now + _STOP_TIMEOUT
            self._in_progress[record] = eviction
            sent = partial(self._on_sent, record, eviction)
            state.outbox.add_for(record, lambda backend: backend.stop(name, eviction.reason), sent)

    def resume_postponed(self) -> None:
        for record, sent in list(self._in_progress.items()):
            if _eviction_of(record) is not sent or sent.state is not EvictionState.SENT:
                del self._in_progress[record]
        for record in list(self._postponed):
            if not (eviction := _eviction_of(record)) or self._may_send(record, eviction):
                del self._postponed[record]
                self._state.queue.add(record)

    def give_up(self, record: JobRecord, why: str) -> None:
        """The job runs on, and the scheduler plans again without it."""
        state = self._state
        record.protected_until = state.now + _PROTECTION
        state.store.add_event(state.now, record, "refused-stop", f"could not be stopped: {why}")
        self.abandon_plan(record)
        self._cancel(record)

    def abandon_plan(self, record: JobRecord) -> None:
        """The victims of this job's plan run on, except those that have been told to stop."""
        eviction = _eviction_of(record)
        for victim in eviction.victims if eviction else ():
            if victim.run and not victim.run.stop_was_sent:
                self._cancel(victim)

    def _cancel(self, record: JobRecord) -> None:
        if record.run and record.run.eviction:
            record.run.eviction = None
            self._state.queue.add(record)
            if record.scheduled_as:
                self._state.events.add(StopFailed(record.id), about=record)

    def _may_send(self, record: JobRecord, eviction: Eviction) -> bool:
        """A stop that ends spending, or a failed start, waits for nothing."""
        if eviction.start_failed or eviction.ends_spending or (record.run and record.run.rental):
            return True
        of_plan = filter(None, map(_eviction_of, eviction.victims))
        all_allowed = all(each.state is not EvictionState.REQUESTED for each in of_plan)
        return all_allowed and len(self._in_progress) < self._state.settings.max_stops

    def _would_lose_too_much(self, record: JobRecord) -> bool:
        """It goes on working while its stop is checked, or waits for its turn."""
        state, entry = self._state, self._state.entries.get(record.id)
        if not (record.job.periodic and entry and record.run and record.run.eviction) or record.run.stop_was_sent:
            return False
        causes = {plan.leaving[entry].cause for plan in state.scheduler.state.plans if entry in plan.leaving}
        return bool(causes) and causes.isdisjoint(_WHATEVER_IS_LOST) and not entry.agrees_to_stop(state.now)

    def _on_checked(self, record: JobRecord, eviction: Eviction, failure: Failure | None) -> None:
        if not failure:
            eviction.state = EvictionState.ALLOWED
        elif isinstance(failure, RefusedError) and _eviction_of(record) is eviction:
            self.give_up(record, str(failure))

    def _on_sent(self, record: JobRecord, eviction: Eviction, failure: Failure | None) -> None:
        if isinstance(failure, RefusedError) and _eviction_of(record) is eviction:
            self.give_up(record, str(failure))
        elif failure:
            eviction.state = EvictionState.ALLOWED


def _eviction_of(record: JobRecord) -> Eviction | None:
    return record.run.eviction if record.run else None

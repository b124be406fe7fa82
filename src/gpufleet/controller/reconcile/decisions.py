"""Carries the scheduler's decisions over to job records, and shows in each cluster why its jobs wait."""

import math
from collections import defaultdict

from gpufleet.backends.base import Phase
from gpufleet.controller.reconcile.route_hooks import RouteHooks
from gpufleet.controller.reconcile.shares import grant_share
from gpufleet.controller.reconcile.transitions import JobTransitions
from gpufleet.controller.records import Eviction, JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.demand import DemandWithinLimits
from gpufleet.controller.status.jobs import reason_of
from gpufleet.controller.wording import listed
from gpufleet.model.decisions import (
    Blocked,
    Burst,
    Decision,
    Move,
    Preempt,
    Queued,
    Reject,
    Renew,
    Repartition,
    Rerouted,
    Start,
    WakeAt,
)
from gpufleet.model.reason import BUDGET_WAITS, Cause
from gpufleet.scheduler.jobs.queue import Entry

_LIMITS = {Cause.TEAM_LIMIT, Cause.OVER_TEAM_LIMIT, Cause.WEIGHTED_LIMIT, Cause.OVER_WEIGHTED_LIMIT, Cause.SPENDING_CAP}
_LIMITS |= {*BUDGET_WAITS, Cause.OVER_GPU_HOUR_BUDGET, Cause.OVER_MONEY_BUDGET, Cause.NO_TIME_LIMIT}


class DecisionHandler:
    def __init__(self, state: ControllerState, jobs: JobTransitions, routes: RouteHooks) -> None:
        self.wake_at = math.inf  # when the scheduler wants its next pass
        self._state, self._jobs, self._routes = state, jobs, routes
        self._class_of: dict[JobRecord, int] = {}
        self._waiting: defaultdict[int, dict[JobRecord, None]] = defaultdict(dict)  # by request class
        self._to_publish: dict[JobRecord, None] = {}
        self._joined: list[str] = []
        self._demand = DemandWithinLimits(state.ledger.quotas, lambda each: bool(each.scheduled_as and not each.run))

    def handle(self, decision: Decision) -> None:
        state, records = self._state, self._state.records
        match decision:
            case Start() | Burst():
                self._jobs.begin(records[decision.job])
            case Repartition():  # which has the card's MIG layout too, so `SetMigLayout` is not needed
                grant_share(state, records[decision.job], decision.to)
            case Renew():
                self._renew(records.get(decision.job))
            case Preempt() | Move():
                self._evict(records[decision.job], decision)
            case Rerouted():
                if record := records.get(decision.job):
                    self._routes.reroute(record, decision)
            case Reject():
                # It may come from a change of the fleet, and the job may have ended or been submitted again since.
                if (record := records.get(decision.job)) and record.scheduled_as and record.id not in state.entries:
                    record.rejected, record.scheduled_as = (record.scheduled_as, decision.reason), None
                    state.job_index.update(record)
                    self.review_reason(record)
            case Queued():
                self._leave_class(record := records[decision.job])
                self._class_of[record] = decision.request_class
                self._waiting[decision.request_class][record] = self._to_publish[record] = None
                self._joined.append(record.id)
            case Blocked():
                self._to_publish |= (waiting := self._waiting.get(decision.request_class, {}))
                for record in waiting if decision.reason.cause in BUDGET_WAITS else ():
                    record.published_reason = ""  # it may name a period that has ended
            case WakeAt():
                self.wake_at = decision.time

    def review_reason(self, record: JobRecord) -> None:
        self._to_publish[record] = None
        if record.run or not record.scheduled_as:
            self._leave_class(record)
            state, run = self._state, record.run
            state.starts.end_wait(record.id, run.since if run else state.now, started=run is not None)

    def take_joined(self) -> list[Entry]:
        """The jobs that have begun to wait since the last call."""
        joined, self._joined = self._joined, []
        return [*filter(None, map(self._state.entries.get, joined))]

    def publish_reasons(self) -> None:
        records, self._to_publish = self._to_publish | dict.fromkeys(self._demand.released()), {}
        for record in filter(self._state.is_current, records):
            waits = record.phase in (Phase.WAITING, Phase.HELD) and not record.run
            if waits and record.report and record.managed and not record.pending_operations:
                cause, sentence = reason_of(self._state, record)
                self._demand.withdraw(record)
                limited = cause in _LIMITS or (record.scheduled_as is not None and not self._demand.may_ask(record))
                # The numbers in the scheduler's reasons change with every start, so only a new cause is published.
                if (key := f"{cause} {limited}" if record.scheduled_as else sentence) != record.published_reason:
                    record.published_reason = key
                    self._state.outbox.set_pending_reason(record, sentence, by_limit=limited)

    def _renew(self, record: JobRecord | None) -> None:
        state = self._state
        if record and (run := record.real_run) and not state.settings.shadow:
            run.deadline = state.ledger.budgets.deadlines.get(record.id, run.deadline)
            state.store.save(record)
            state.queue.add(record)

    def _leave_class(self, record: JobRecord) -> None:
        if (number := self._class_of.pop(record, None)) is not None:
            del self._waiting[number][record]
            if not self._waiting[number]:
                del self._waiting[number]

    def _evict(self, record: JobRecord, decision: Preempt | Move) -> None:
        state, run = self._state, record.run
        assert run
        kind, reason = "preempt", str(decision.reason)
        text = f"is to stop: {reason}"
        if isinstance(decision, Move):
            nodes = listed(state.ledger.nodes[task.node].spec.name for task in decision.to.tasks)
            kind, text, reason = "move", f"is to move to {nodes}: {reason}", f"{reason}; it moves to {nodes}"
        plan = next(plan for plan in state.scheduler.state.plans if state.entries[record.id] in plan.leaving)
        if not run.stop_was_sent:
            run.eviction = Eviction(reason, [state.records[entry.job.id] for entry in plan.leaving])
            run.eviction.ends_spending = decision.reason.cause in (Cause.BUDGET_SPENT, Cause.TERM_ENDED)
            other = state.records.get(decision.reason.other) if isinstance(decision, Preempt) else None
            run.eviction.by_priority_class = other is not None and other.job.preempts_by_class(record.job)
        state.queue.add(record)
        state.store.add_event(state.now, record, kind, text)

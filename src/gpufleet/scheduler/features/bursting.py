"""Rents cloud GPUs. The stage says when a job has waited enough; this puts owned GPUs first and keeps the cap."""

import math
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.allocation import Allocation
from gpufleet.model.cloud import Quote
from gpufleet.model.decisions import Burst, Renew
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import DAY, GPU, HOUR, MINUTE
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.features.burst_stage import CloudBurstStage
from gpufleet.scheduler.features.cloud_offers import CloudOffers
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.jobs.states import RUNNING, WAITING
from gpufleet.scheduler.view import SchedulerView

_WASTED_SPOT_RUNS = 2  # after this many interruptions in a row that kept no progress, a job pays the full price
_PROGRESS = 1e-3  # seconds; less is rounding


class Bursting(Feature):
    def __init__(self, parts: SchedulerParts, stage: CloudBurstStage) -> None:
        super().__init__(parts)
        self._stage = stage
        self._rented: dict[Entry, None] = {}
        self._timers: list[tuple[float, int, Entry]] = []
        self._timer_of: dict[Entry, float] = {}
        self._refused: dict[Entry, None] = {}  # due to rent, but the clouds are full, or the cap or a budget is reached
        self._retry_at = math.inf
        self._wasted_runs: dict[Entry, int] = {}
        self._outlasted: dict[Entry, float] = {}  # the last term that ended before the job did
        self._ask_all = True

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._accounts = state.ledger.accounts
        self.offers = CloudOffers(self._accounts.clouds, self._accounts.cap, state.speeds)

    # What other stages ask.

    def may_rent(self, entry: Entry) -> bool:
        """Whether this waiting job could go to a cloud, as far as is known."""
        return entry not in self._refused and bool(self.offers.quotes(entry.job))

    def patience(self, entry: Entry) -> float:
        """The delay beyond which this job had better rent."""
        return self._stage.patience(entry) if self.may_rent(entry) else math.inf

    def should_rent_first(self, entry: Entry) -> bool:
        """Whether this job should go to a cloud sooner than delay another."""
        return not self._stage.may_delay and self.may_rent(entry)

    def retry_refused(self) -> None:
        self._retry_at = self.state.now

    # Hooks.

    def on_start(self, entry: Entry) -> None:
        self._forget(entry)
        if entry.allocation.rental:
            self._rented[entry] = None
            self._set_review(entry)

    def on_update(self, entry: Entry) -> None:
        self._refused.pop(entry, None)

    def on_stop_failed(self, entry: Entry) -> None:
        if entry.allocation.rental:
            self._set_timer(entry, self.state.now + MINUTE)

    def on_interrupt(self, entry: Entry) -> None:
        if entry.attempt and entry.allocation.rental:
            wasted = entry.progress - entry.attempt.resumed_from < _PROGRESS
            self._wasted_runs[entry] = self._wasted_runs.get(entry, 0) + 1 if wasted else 0

    def on_leave(self, entry: Entry) -> None:
        if entry.allocation.rental:
            del self._rented[entry]
            self._forget(entry)
            if self._refused:
                self.retry_refused()

    def on_end(self, entry: Entry) -> None:
        self._forget(entry)
        self._wasted_runs.pop(entry, None)
        self._outlasted.pop(entry, None)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        if (self._accounts.clouds, self._accounts.cap) != (self.offers.clouds, self.offers.cap):
            self.attach(self.state)
            self.retry_refused()
            self._ask_all = True
            for entry in self._rented:
                self._set_review(entry)

    def after_scheduling(self, queues_changed: bool) -> None:
        """The queues have been walked, so owned GPUs came first. They are walked again where a job held others up."""
        self._consider_waiting_jobs()
        reviewed = self._act_on_timers()
        if self._rented and (queues_changed or reviewed):
            self._move_home()
        changed, self.queues.changed = self.queues.changed, {}
        for queue in changed:
            self.queue_scheduler.schedule(queue)

    def next_wake(self) -> float:
        timers = self._timers
        while timers and self._timer_of.get(timers[0][2]) != timers[0][0]:
            heappop(timers)
        time = min(timers[0][0], self._stage.revise_at) if timers else math.inf
        return min(time, self._retry_at) if self._refused else time

    def _consider_waiting_jobs(self) -> None:
        asked: Iterable[Entry] = self.queues.joined
        if self._stage.revise() or self._ask_all:
            asked, self._ask_all = list(self.state.entries.values()), False
        if self._retry_at <= self.state.now:
            asked, self._refused, self._retry_at = [*self._refused, *asked], {}, math.inf
        for entry in asked:
            if entry.state is WAITING and entry not in self._refused:
                self._consider(entry)

    def _act_on_timers(self) -> bool:
        """Returns whether a rented job was reviewed."""
        reviewed = False
        while self._timers and self._timers[0][0] <= self.state.now:
            time, _, entry = heappop(self._timers)
            if self._timer_of.get(entry) == time:
                del self._timer_of[entry]
                if entry.state is WAITING:
                    self._consider(entry)
                elif entry.state is RUNNING:
                    self._review(entry)
                    reviewed = True
        return reviewed

    def _consider(self, entry: Entry) -> None:
        now = self.state.now
        if not self.offers.quotes(entry.job):
            return
        time = self._stage.leave_at(entry) if entry.shape.options else now
        if time > now:
            self._set_timer(entry, time)
        elif allocation := self.placer.permitted_fit(entry):  # the walk may have stopped short of it
            self.jobs.start(entry, allocation)
        elif refusal := self._rent(entry):
            self._timer_of.pop(entry, None)
            self._refused[entry] = None
            self._retry_at = min(self._retry_at, self._accounts.next_period(now))
            if not entry.shape.options:
                self.queues.set_reason(entry.request_class, refusal)
        else:
            self.queues.changed[entry.request_class.queue] = None

    def _rent(self, entry: Entry) -> Reason | None:
        """Send the job to the best cloud that can be had, or say why there is none."""
        state, job = self.state, entry.job
        quotes = self.offers.quotes(job)
        if self._wasted_runs.get(entry, 0) >= _WASTED_SPOT_RUNS:
            quotes = [quote for quote in quotes if not quote.spot]
        reason = Reason(Cause.CLOUD_FULL, job.request.gpus / GPU)
        for quote in filter(self._accounts.has_room, self._stage.prefer(entry, quotes)):
            if over_budget := self._over_budget(entry, quote):
                reason = over_budget
                continue
            for term in self._terms(entry, quote):
                if rental := self._accounts.open(quote, state.now, term):
                    entry.request_class.queue.remove(entry)
                    self.jobs.begin_attempt(entry, Allocation((), rental=rental), state.now + quote.cloud.startup_time)
                    self.decisions.append(Burst(job.id, quote))
                    return None
            reason = Reason(Cause.SPENDING_CAP, job.request.gpus / GPU)
        return reason

    def _over_budget(self, entry: Entry, quote: Quote) -> Reason | None:
        if not (budgets := self.state.ledger.budgets):
            return None
        charge = budgets.first_charge(entry.job, self.state.now, quote)
        return budgets.refusal(entry.job, charge) or budgets.shortfall(charge)

    def _terms(self, entry: Entry, quote: Quote) -> list[float]:
        """The seconds to commit for the job, the preferred first.

        A job with no time limit, whose lease cannot be renewed, takes half of the money that is left, so that
        it is seldom stopped and others can still rent. If a stop would lose its work, it takes more, and
        never a term that it has outlasted before.
        """
        job, cap = entry.job, self._accounts.cap
        least = self.offers.commitment(job, quote, entry.progress, self.state.restart_cost if entry.attempts else 0.0)
        if job.extendable or cap is None or (job.time_limit or 0.0) > entry.progress:
            return [least]
        left = cap.amount - self._accounts.charged_at(self.state.now) - quote.transfer
        affordable = left / quote.hourly * HOUR if quote.hourly else math.inf
        longer = 2.0 ** min(entry.attempts, 10)
        if job.checkpointable:
            return [max(least, min(affordable / 2, DAY * longer)), least]
        term = min(max(affordable / 2, min(affordable - 1.0, DAY)), 7 * DAY * longer)  # a second less, for rounding
        return [term] if term >= max(least, self._outlasted.get(entry, 0.0) + cap.lease) else []

    def _review(self, entry: Entry) -> None:
        now, rental, cap = self.state.now, entry.allocation.rental, self._accounts.cap
        assert rental
        assert entry.attempt
        may_recall = entry.job.restartable and entry.shape.options and entry.since < now
        if entry.job.periodic and not entry.agrees_to_stop(now):
            may_recall = False
        reason = self._stage.recall(entry) if may_recall else None
        if not reason and cap and rental.paid_until - entry.job.grace <= now:
            term = self.offers.renewal(entry.job, entry.attempt, now)
            if entry.job.extendable and self._accounts.renew(rental, term):
                self.decisions.append(Renew(entry.job.id, rental.paid_until))
            else:
                reason, self._outlasted[entry] = Reason(Cause.LEASE_ENDED), rental.paid_until - rental.start
        if reason:
            self.nominations.commit(PreemptionPlan({entry: reason}, {}))
        else:
            self._set_review(entry)

    def _move_home(self) -> None:
        no_room: set[RequestClass] = set()
        for entry in self._stage.to_move_home(self._rented):
            if entry.state is RUNNING and entry.since < self.state.now and entry.request_class not in no_room:
                if allocation := self.placer.permitted_fit(entry):
                    self.nominations.commit(PreemptionPlan({entry: Reason(Cause.CAME_HOME)}, {entry: allocation}))
                else:
                    no_room.add(entry.request_class)

    def _set_review(self, entry: Entry) -> None:
        assert entry.allocation.rental
        recall_at, renew_at = self._stage.recall_at(entry), entry.allocation.rental.paid_until - entry.job.grace
        self._set_timer(entry, min(renew_at, recall_at if recall_at > self.state.now else math.inf))

    def _set_timer(self, entry: Entry, time: float) -> None:
        if self._timer_of.get(entry) != time:
            self._timer_of[entry] = time
            heappush(self._timers, (time, entry.serial, entry))

    def _forget(self, entry: Entry) -> None:
        self._timer_of.pop(entry, None)
        self._refused.pop(entry, None)

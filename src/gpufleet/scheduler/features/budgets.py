"""Keeps teams within their budgets: a job commits before it starts, and is stopped when it can commit no more."""

import math
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

from gpufleet.ledger.budgets import Account
from gpufleet.ledger.nodes import NodeState
from gpufleet.model.budget import LONGEST_PERIOD, Charge, Unit
from gpufleet.model.decisions import Reject, Renew
from gpufleet.model.job import Job
from gpufleet.model.reason import BUDGET_WAITS, Cause, Reason
from gpufleet.model.units import DAY, MINUTE
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.jobs.states import RUNNING, WAITING
from gpufleet.scheduler.placement.budgeted import charge_anywhere, charge_on
from gpufleet.scheduler.view import SchedulerView

_PROGRESS = 1e-3  # seconds; less is rounding
_REMEMBERED = 2 * LONGEST_PERIOD  # from a job's submission


class _Shortfall(NamedTuple):
    """Why a job cannot commit. It stands while its accounts are unchanged and its charge ends in their periods."""

    reason: Reason
    job: Job
    shape: JobShape
    accounts: list[Account]
    charged: list[float]
    until: float


class BudgetEnforcer(Feature):
    """It comes before the features that have other limits, since no preemption can lift this one."""

    saved_as = "budgets"

    def __init__(self, parts: SchedulerParts) -> None:
        super().__init__(parts)
        self._timers: list[tuple[float, int, Entry]] = []
        self._review_at: dict[Entry, float] = {}
        self._stopped: list[Entry] = []  # since the last pass
        self._out_of_time: set[Entry] = set()  # told to stop, since they could commit no more
        self._next_period = -math.inf
        self._shortfalls: dict[RequestClass, _Shortfall] = {}  # of this period

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._budgets = state.ledger.budgets
        self._budgets.epoch, self._budgets.restart_cost = state.epoch, state.restart_cost

    def save(self) -> Any:
        """A job that was cancelled or rejected is remembered for a while, since a live one can come back."""
        budgets, now = self._budgets, self.state.now
        return {
            "spent": [[*account, amount] for account, amount in budgets.spent.items() if account[-1] > now],
            "outlasted": [[*job, term] for job, term in budgets.outlasted.items() if job[1] > now - _REMEMBERED],
            "restored_at": budgets.restored_at if budgets.restored_at > -math.inf else None,
        }

    def restore(self, saved: Any) -> None:
        budgets = self._budgets
        budgets.spent = {(team, Unit(unit), start, end): amount for team, unit, start, end, amount in saved["spent"]}
        budgets.outlasted = {(job, submitted): term for job, submitted, term in saved["outlasted"]}
        budgets.restored_at = saved["restored_at"] or -math.inf

    # Who may start.

    def check_arrival(self, job: Job) -> Reason | None:
        state, budgets = self.state, self._budgets
        if not budgets.limits_of(job.team):
            return None
        if isinstance(found := state.classifier.class_for(job), RequestClass):
            return budgets.refusal(job, charge_anywhere(job, found.shape, state.ledger, 0.0))
        bursting = state.find(Bursting)
        quotes = [quote for quote in bursting.offers.quotes(job) if not quote.spot] if bursting else []
        refusals = [budgets.refusal(job, budgets.first_charge(job, 0.0, quote)) for quote in quotes]
        return min(filter(None, refusals), key=lambda each: each.needs) if refusals and all(refusals) else None

    def check_limits(self, entry: Entry) -> Reason | None:
        """Every pass asks again for each class of a team whose budget is spent, so the answer is kept."""
        job, budgets, now = entry.job, self._budgets, self.state.now
        if not (limits := budgets.limits_of(job.team)):
            return None
        if known := self._shortfalls.get(entry.request_class):
            is_same = known.job is job and known.shape is entry.shape and now < known.until
            if is_same and known.charged == [budgets.charged(account) for account in known.accounts]:
                return known.reason
            del self._shortfalls[entry.request_class]
        charge = charge_anywhere(job, entry.shape, self.state.ledger, now)
        if (reason := budgets.shortfall(charge)) and reason.cause is not Cause.BUDGET_HELD:
            accounts = [budgets.account(limit, now) for limit in limits]
            charged = [budgets.charged(account) for account in accounts]
            until = min([account[-1] for account in accounts]) - (charge.until - now)
            self._shortfalls[entry.request_class] = _Shortfall(reason, job, entry.shape, accounts, charged, until)
        return reason

    # A job's life.

    def on_nominate(self, entry: Entry) -> None:
        if (entry.job.id, True) not in self._budgets.open and (charge := self._next_charge(entry)):
            self._budgets.commit((entry.job.id, True), charge)

    def on_start(self, entry: Entry) -> None:
        """The job may also be one that ran before its team had a budget, or before a restart."""
        job, budgets, now, rental = entry.job, self._budgets, self.state.now, entry.allocation.rental
        if entry.state is RUNNING:
            budgets.commit((job.id, True), None)
        if rental:
            charge = budgets.first_charge(job, rental.start, rental.quote)
        else:
            charge = charge_on(job, entry.allocation, self.state.ledger, entry.since)
        deadline = budgets.deadlines.get(job.id)
        if not deadline and not budgets.limits_on(charge):
            return
        self._commit(entry, charge.ending(deadline or max(charge.until, now + job.grace)))
        if not deadline and budgets.takes_leases(job):
            if not job.extendable:
                self._take_long_lease(entry)
            budgets.deadlines[job.id] = budgets.open[job.id, False].until
            if entry.since < now:
                self.decisions.append(Renew(job.id, budgets.deadlines[job.id]))

    def on_stop_failed(self, entry: Entry) -> None:
        self._out_of_time.discard(entry)
        if charge := self._budgets.open.get((entry.job.id, False)):
            self._set_review(entry, max(charge.until - entry.job.grace, self.state.now + MINUTE))

    def on_leave(self, entry: Entry) -> None:
        job, attempt, budgets, now = entry.job, entry.attempt, self._budgets, self.state.now
        assert attempt
        charge = budgets.open.get((job.id, False))
        budgets.close(job.id, charge and charge.ending(now))
        if self._review_at.pop(entry, None) is not None:
            self._retry()
        if entry.state is WAITING and budgets.limits_of(job.team):
            self._stopped.append(entry)
            if entry in self._out_of_time and entry.progress - attempt.resumed_from < _PROGRESS:
                # So short a run keeps nothing, and the job would repeat it in every period.
                budgets.outlasted[job.id, job.submit_time] = now - attempt.start + budgets.lease(job)
        self._out_of_time.discard(entry)

    def on_revoke(self, entry: Entry) -> None:
        if (entry.job.id, True) in self._budgets.open:
            self._budgets.commit((entry.job.id, True), None)
            self._retry()

    def on_finish(self, entry: Entry) -> None:
        self._budgets.outlasted.pop((entry.job.id, entry.job.submit_time), None)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self._next_period, self._shortfalls = -math.inf, {}
        for entry in self.state.entries.values():
            if entry.attempt and entry not in self._review_at:
                self.on_start(entry)
            if entry.nomination:
                self.on_nominate(entry)

    # A pass.

    def before_events(self) -> None:
        """A job that is still nominated after the time that it allowed for commits anew, or waits again."""
        for entry in [entry for plan in self.state.plans for entry in plan.starts]:
            held, charge = self._budgets.open.get((entry.job.id, True)), self._next_charge(entry)
            if held and charge and charge.until > held.until:
                if self._budgets.shortfall(charge, in_place_of=held):
                    self.jobs.cancel_nomination(entry)
                else:
                    self._budgets.commit((entry.job.id, True), charge)

    def before_scheduling(self) -> None:
        """Running jobs renew before any other can start."""
        now = self.state.now
        if now >= self._next_period:
            self._begin_period()
        while self._stopped:
            if (entry := self._stopped.pop()).state is WAITING:
                self._admit_again(entry)
        while self._timers and self._timers[0][0] <= now:
            time, _, entry = heappop(self._timers)
            if self._review_at.get(entry) == time and entry.state is RUNNING:
                self._review(entry)

    def next_wake(self) -> float:
        timers = self._timers
        while timers and self._review_at.get(timers[0][2]) != timers[0][0]:
            heappop(timers)
        return min(timers[0][0] if timers else math.inf, self._next_period if self.state.entries else math.inf)

    def _begin_period(self) -> None:
        self._next_period, self._shortfalls = self._budgets.next_period(self.state.now), {}
        self._retry()
        for request_class in {entry.request_class for entry in self.state.entries.values()}:
            if request_class.reason and request_class.reason.cause in BUDGET_WAITS:
                request_class.reason = None  # it names the period that has ended

    def _admit_again(self, entry: Entry) -> None:
        """A job that was stopped may now have to commit more, or be one that would not have been let in."""
        if refusal := self.check_arrival(entry.job):
            self.jobs.end(entry, False)
            self.decisions.append(Reject(entry.job.id, refusal))
        elif (entry.job.id, entry.job.submit_time) in self._budgets.outlasted:
            found = self.state.classifier.class_for(entry.job)
            if isinstance(found, RequestClass):
                self.jobs.update(entry, entry.job, found)

    def _review(self, entry: Entry) -> None:
        """What the job has committed is used up, but for the time that its stop would take."""
        job, budgets, now = entry.job, self._budgets, self.state.now
        charge, has_deadline = budgets.open[job.id, False], job.id in budgets.deadlines
        reason = Reason(Cause.TERM_ENDED)
        for term in self._renewals(entry) if job.extendable or not has_deadline else ():
            longer = charge.ending(now + term + job.grace)
            if shortfall := budgets.shortfall(longer, in_place_of=charge):
                reason = Reason(Cause.BUDGET_SPENT, other=shortfall.other)
            else:
                self._commit(entry, longer)
                if has_deadline:
                    budgets.deadlines[job.id] = longer.until
                    self.decisions.append(Renew(job.id, longer.until))
                return
        if has_deadline or (job.restartable and job.time_limit):
            self._out_of_time.add(entry)
            self.nominations.commit(PreemptionPlan({entry: reason}, {}))
        else:  # it cannot be stopped, or it began before there was a budget and would lose its work
            self._commit(entry, charge.ending(now + budgets.lease(job) + job.grace))

    def _renewals(self, entry: Entry) -> Iterator[float]:
        """The seconds to commit next, the longest first."""
        job, term = entry.job, self._budgets.lease(entry.job)
        if job.checkpointable and job.periodic and entry.attempt:
            until_save = max(0.0, entry.attempt.next_save(job, self.state.now) - self.state.now)
            beyond = (term - job.checkpoint_interval) / (1.0 if job.reports_saves else entry.speed)
            yield from (until_save + beyond, until_save) if until_save else (beyond,)
            return
        while term >= MINUTE:
            yield term
            term /= 2

    def _take_long_lease(self, entry: Entry) -> None:
        """The job is stopped when this ends. It takes its time limit, or else at most half of what is left."""
        job, budgets, now = entry.job, self._budgets, self.state.now
        charge = budgets.open[job.id, False]
        begin = max(now, charge.start) + job.start_timeout + job.grace
        if job.time_limit and not budgets.shortfall(whole := charge.ending(begin + job.time_limit), charge):
            self._commit(entry, whole)
            return
        term = (DAY if job.checkpointable else 7 * DAY) * 2.0 ** min(entry.attempts - 1, 5)
        while begin + term > charge.until and term >= MINUTE:
            if not budgets.shortfall(charge.ending(begin + 2 * term), in_place_of=charge):
                self._commit(entry, charge.ending(begin + term))
                return
            term /= 2

    def _next_charge(self, entry: Entry) -> Charge | None:
        assert entry.nomination
        charge = charge_on(entry.job, entry.nomination, self.state.ledger, self.state.now)
        return charge if self._budgets.limits_on(charge) else None

    def _commit(self, entry: Entry, charge: Charge) -> None:
        self._budgets.commit((entry.job.id, False), charge)
        self._set_review(entry, max(charge.until - entry.job.grace, self.state.now))

    def _set_review(self, entry: Entry, time: float) -> None:
        self._review_at[entry] = time
        heappush(self._timers, (time, entry.serial, entry))

    def _retry(self) -> None:
        self.queues.retry_all()
        if bursting := self.state.find(Bursting):
            bursting.retry_refused()

"""What each team has spent and committed of its budget, in each period.

A run counts against its team and every team above it, in the periods in which it holds its GPUs. Before it starts it
commits the most that it can use until the scheduler next has a say: all of its time limit, or else one lease.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpufleet.ledger.quotas import Quotas
from gpufleet.ledger.transaction import Transaction
from gpufleet.ledger.weights import TypeWeights
from gpufleet.model.budget import Budget, Charge, Unit
from gpufleet.model.cloud import START_TIMEOUT, Bill, Quote
from gpufleet.model.dates import is_date, to_the_minute
from gpufleet.model.fleet import ANY_GPU, GpuWeights
from gpufleet.model.job import Job
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU

_ROUNDING = 1e-12  # of a budget: what sums of floats may be out by
_LATE_SAVE = 0.1  # of the interval: how late a reported save may be and still fall within its lease


class Limit(NamedTuple):
    """A team's budget in one unit."""

    team: str
    unit: Unit
    amount: float
    budget: Budget


Account = tuple[str, Unit, float, float]
"""A team, a unit, and the start and end of a period."""

Holder = tuple[str, bool]
"""A job, and whether this is for its next run. A job that moves has committed for two runs."""


def owned_prices(given: GpuWeights) -> TypeWeights:
    """For a GPU-hour of each type. One that has no price costs nothing."""
    return TypeWeights(given, unlisted=dict(given).get(ANY_GPU), default=0.0)


class Budgets:
    """It is false if no team has a budget."""

    def __init__(self, quotas: Quotas, prices: GpuWeights, transaction: Transaction) -> None:
        self.epoch = 0.0  # the Unix time of time 0
        self.restart_cost = 0.0
        self.restored_at = -math.inf  # what was spent is in doubt in the periods that began before this
        self.spent: dict[Account, float] = {}  # by the runs that have ended
        self.open: dict[Holder, Charge] = {}
        self.deadlines: dict[str, float] = {}  # by which the running jobs that have leases must have left
        self.outlasted: dict[tuple[str, float], float] = {}  # by job and submit time: a run that was too short
        self._quotas, self._transaction = quotas, transaction
        self.follow_teams(prices)

    def follow_teams(self, prices: GpuWeights) -> None:
        """After the quotas have taken up the tree. Runs keep their prices, and what they have committed."""
        self.prices = owned_prices(prices)
        self.limits = [
            Limit(queue.name, unit, amount, queue.budget)
            for queue in self._quotas.queues.values()
            if queue.budget
            for unit, amount in queue.budget.amounts
        ]
        self._limits_of: dict[str, list[Limit]] = {}
        self._leases: dict[str, float] = {}
        self._committed: dict[Account, float] = {}
        for charge in self.open.values():
            self._add(self._committed, charge, 1)

    def __bool__(self) -> bool:
        return bool(self.limits)

    def limits_of(self, team: str) -> list[Limit]:
        """Its own first, and then those of the teams above it."""
        if team not in self._limits_of:
            names = [queue.name for queue in reversed(self._quotas.path(team))]
            self._limits_of[team] = [limit for name in names for limit in self.limits if limit.team == name]
        return self._limits_of[team]

    def limits_on(self, charge: Charge) -> list[Limit]:
        return [limit for limit in self.limits_of(charge.team) if charge.counts_in(limit.unit)]

    # What a job must commit.

    def kind_of(self, job: Job) -> object:
        """Equal for jobs that commit the same for the same GPUs."""
        if not self.limits_of(job.team):
            return None
        interval = job.checkpoint_interval if job.periodic else 0.0
        ends = job.time_limit, job.checkpointable, job.restartable, interval, job.grace, job.start_timeout
        return job.team, ends, self.outlasted.get((job.id, job.submit_time))

    def takes_leases(self, job: Job) -> bool:
        if job.checkpointable or job.time_limit:
            return job.checkpointable and job.restartable
        return job.restartable and all(limit.budget.stop_any_job for limit in self.limits_of(job.team))

    def lease(self, job: Job) -> float:
        """A periodic job's leases end with a save, or it would pay for work that it then loses."""
        if (lease := self._leases.get(job.team)) is None:
            leases = [limit.budget.lease for limit in self.limits_of(job.team)]
            lease = self._leases[job.team] = min(leases, default=Budget().lease)
        if not (job.checkpointable and job.periodic):
            return lease
        return (max(1.0, lease // job.checkpoint_interval) + _LATE_SAVE * job.reports_saves) * job.checkpoint_interval

    def first_charge(self, job: Job, now: float, price: float | Quote) -> Charge:
        """For a run that begins now: on owned GPUs at this price for a GPU-hour, or on these rented machines."""
        gpus, term, late = job.request.gpus / GPU, job.time_limit or math.inf, job.start_timeout
        if term == math.inf or self.takes_leases(job):
            term = min(term, self.lease(job) + (self.restart_cost if job.periodic else 0.0))
        term = max(term, self.outlasted.get((job.id, job.submit_time), 0.0))
        if isinstance(price, Quote):
            start, late = now + price.cloud.startup_time, late and START_TIMEOUT  # a replay's machines come on time
            charge = Charge(job.team, gpus, start, start, price.bill(now, now), price.cloud.billing_minimum)
        else:
            charge = Charge(job.team, gpus, now, now, Bill("", now, now, price * gpus))
        return charge.ending(charge.start + late + term + job.grace)

    # Whether it may.

    def refusal(self, job: Job, charge: Charge) -> Reason | None:
        """Why the job could never commit this first charge, even at the start of a period that nobody else uses."""
        for limit in self.limits_on(charge):
            if not job.time_limit and not self.takes_leases(job):
                return Reason(Cause.NO_TIME_LIMIT, other=limit.team)
            start, length = charge.bill.start, limit.budget.longest_period
            needs = max(charge.within(limit.unit, each, each + length) for each in (start, charge.start))
            if needs > limit.amount * (1 + _ROUNDING):
                cause = Cause.OVER_GPU_HOUR_BUDGET if limit.unit is Unit.GPU_HOURS else Cause.OVER_MONEY_BUDGET
                return Reason(cause, needs, limit.amount, _named(limit))
        return None

    def shortfall(self, charge: Charge, in_place_of: Charge | None = None) -> Reason | None:
        """The budget that committing this would pass. A run that goes on gives the charge that it has."""
        for limit, account, needs in self._parts(charge):
            _, unit, start, end = account
            if in_place_of:
                needs -= in_place_of.within(unit, start, end)
            elif start < self.restored_at:
                return Reason(Cause.BUDGET_HELD, other=limit.team)
            left = limit.amount - self.charged(account)
            if needs > 0 and needs > left + limit.amount * _ROUNDING:
                cause = Cause.GPU_HOUR_BUDGET if unit is Unit.GPU_HOURS else Cause.MONEY_BUDGET
                return Reason(cause, needs, max(left, 0.0), f"{_named(limit)} for the period to {self._in_words(end)}")
        return None

    # Accounts.

    def account(self, limit: Limit, now: float) -> Account:
        start, end = limit.budget.period_at(now, self.epoch)
        return limit.team, limit.unit, start, end

    def charged(self, account: Account) -> float:
        """Spent and committed."""
        return self.spent.get(account, 0.0) + self._committed.get(account, 0.0)

    def used(self, now: float) -> dict[Account, float]:
        """As `spent`, with what the running jobs have used so far."""
        used = self.spent.copy()
        for (_, is_next), charge in self.open.items():
            if not is_next:
                self._add(used, charge.ending(now), 1)
        return used

    def next_period(self, now: float, team: str | None = None) -> float:
        """When the first of this team's budgets is renewed, or else the first of all."""
        limits = self.limits if team is None else self.limits_of(team)
        return min([self.account(limit, now)[-1] for limit in limits], default=math.inf)

    def commit(self, holder: Holder, charge: Charge | None) -> None:
        """In place of what it had committed, and whatever the budget: ask `shortfall` first."""
        before = self.open.pop(holder, None)
        if self._transaction.undo is not None:
            self._transaction.undo.append((self._put_back, holder, before))
        if before:
            self._add(self._committed, before, -1)
        if charge:
            self.open[holder] = charge
            self._add(self._committed, charge, 1)

    def close(self, job: str, used: Charge | None) -> None:
        """The run has ended, and what it committed comes back. Never part of a trial."""
        self.commit((job, False), None)
        self.deadlines.pop(job, None)
        if used:
            self._add(self.spent, used, 1)

    def set_past(self, charges: Iterable[Charge]) -> None:
        """Work out anew what has been spent, from all the runs that have ended."""
        self.spent = {}
        for charge in charges:
            self._add(self.spent, charge, 1)

    def _parts(self, charge: Charge) -> Iterator[tuple[Limit, Account, float]]:
        for limit in self.limits_on(charge):
            for start, end in limit.budget.periods(charge.bill.start, charge.bill.until, self.epoch):
                yield limit, (limit.team, limit.unit, start, end), charge.within(limit.unit, start, end)

    def _add(self, totals: dict[Account, float], charge: Charge, sign: int) -> None:
        for limit, account, amount in self._parts(charge):
            before = totals.get(account, 0.0)
            if self._transaction.undo is not None:
                self._transaction.undo.append((totals.__setitem__, account, before))
            total = before + sign * amount
            totals[account] = total if total > limit.amount * _ROUNDING else 0.0

    def _put_back(self, holder: Holder, charge: Charge | None) -> None:
        if charge:
            self.open[holder] = charge
        else:
            self.open.pop(holder, None)

    def _in_words(self, time: float) -> str:
        return to_the_minute(self.epoch + time) if is_date(self.epoch + time) else f"{time:,.0f} s"


def _named(limit: Limit) -> str:
    unit = "GPU-hours" if limit.unit is Unit.GPU_HOURS else limit.budget.currency
    return f"team {limit.team}'s budget of {limit.amount:,.15g} {unit}"

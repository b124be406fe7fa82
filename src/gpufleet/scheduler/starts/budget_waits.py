"""When a team's budget has room for a waiting job: as running jobs give back what they committed and did not use."""

import math
from heapq import heapify, heappop, heappush
from itertools import islice

from gpufleet.ledger.budgets import Limit
from gpufleet.model.budget import Charge
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.placement.budgeted import charge_anywhere
from gpufleet.scheduler.starts.scenarios import DRAWN, some_of, times_left
from gpufleet.scheduler.view import SchedulerView

_JOBS_TIMED = 32  # of the running jobs so many stand for the rest, and of the waiting ones so many are followed


def budget_starts(state: SchedulerView, request_class: RequestClass, now: float) -> dict[Entry, list[float]]:
    """For the first jobs of the class, the time in each drawn scenario, in order. Infinite if not in this period."""
    waiting = list(islice(request_class.queue.in_order([request_class]), _JOBS_TIMED))
    budgets, charge = state.ledger.budgets, charge_anywhere(waiting[0].job, waiting[0].shape, state.ledger, now)
    if not budgets.shortfall(charge):  # it lacks the money to rent, which is not followed here
        return {}
    by_limit = [_starts_within(state, limit, charge, waiting, now) for limit in budgets.limits_on(charge)]
    return {entry: sorted(map(max, zip(*[each[entry] for each in by_limit], strict=True))) for entry in waiting}


def _starts_within(
    state: SchedulerView, limit: Limit, charge: Charge, waiting: list[Entry], now: float
) -> dict[Entry, list[float]]:
    """The waiting jobs start in turn. Each commits as much as `charge`, and gives back in its turn."""
    budgets = state.ledger.budgets
    account = _, unit, start, end = budgets.account(limit, now)
    holders = [
        (state.entries[job], held)
        for (job, is_next), held in budgets.open.items()
        if not is_next and limit in budgets.limits_on(held)
    ]
    read = some_of(holders, _JOBS_TIMED)
    times = {entry: times_left(state, entry, now) for entry in [*waiting, *[entry for entry, _ in read]]}

    def unused(held: Charge, entry: Entry, scenario: int) -> float:
        """Negative if the job will outlast its lease, and so takes more."""
        return held.within(unit, start, end) - held.ending(now + times[entry][scenario]).within(unit, start, end)

    starts: dict[Entry, list[float]] = {entry: [] for entry in waiting}
    needs = charge.within(unit, start, end)
    for scenario in range(DRAWN):
        ends = [
            (now + times[entry][scenario], unused(held, entry, scenario) * len(holders) / len(read))
            for entry, held in read
        ]
        heapify(ends)
        time, left = now, limit.amount - budgets.charged(account)
        for entry in waiting:
            while left < needs and ends:
                time, back = heappop(ends)
                left += back
            starts[entry].append(time if left >= needs else math.inf)
            if left >= needs:
                left -= needs
                heappush(ends, (time + times[entry][scenario], unused(charge, entry, scenario)))
    return starts

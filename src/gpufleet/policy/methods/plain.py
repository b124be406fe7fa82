"""First come first served, shortest first, and the walk in that order."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Annotated

from annotated_types import Ge, Interval

from gpufleet.model.units import GPU
from gpufleet.scheduler.features.team_order import TeamOrder
from gpufleet.scheduler.jobs.queue import Entry, SortKey, WaitQueue
from gpufleet.scheduler.many_classes import worth_trying
from gpufleet.scheduler.stages import BLOCKED, PASSED_OVER, SET_ASIDE, Order, Outcome, QueueTraversal


@dataclass
class ArrivalOrder(Order):
    """In order of arrival."""

    def rank(self, entry: Entry) -> float:
        return 0.0


@dataclass
class ShortestFirst(Order):
    """The least remaining time first."""

    uses_estimates = True

    def rank(self, entry: Entry) -> float:
        return self.state.estimator.forecast(entry.job).remaining(entry.ran(self.state.now))


@dataclass
class LeastGpuTime(Order):
    """QSSF (Hu et al., SC 2021): the least estimated GPU time first, taking this `quantile` of the estimate."""

    uses_estimates = True

    quantile: Annotated[float, Interval(ge=0, le=1)] = 0.5

    def rank(self, entry: Entry) -> float:
        return self.state.time_left(entry, self.quantile) * entry.job.request.gpus / GPU


@dataclass
class TryInOrder(QueueTraversal):
    """Try jobs in the queue's order. With `skip`, go on past those that cannot start.

    A walk looks at no more than `depth` jobs that fit but are kept out by a reservation. Once `breadth` classes
    have been blocked, it passes by those that still lack idle GPUs, unless they have a right to others' GPUs.
    """

    skip: bool = False
    depth: Annotated[int, Ge(1)] = 100
    breadth: Annotated[int, Ge(1)] | None = None

    def walk(self, queue: WaitQueue, try_start: Callable[[Entry], Outcome]) -> Entry | None:
        if len(queue.heads) == 1 and len(keys := queue.heads[0][-1].request_class.keys) == 1:  # the commonest pass
            only = keys[0][-1]
            return only if try_start(only) is BLOCKED and not self.skip else None
        teams = self.state.find(TeamOrder) if queue.standing else None
        next_of_each_class: list[SortKey] = [*(teams.heads_in_order(queue) if teams else queue.heads)]
        depth, blocked = self.depth, 0
        while next_of_each_class:
            row = heappop(next_of_each_class)
            entry: Entry = row[-1]
            if teams and teams.may_have_moved(entry) and (present := queue.sort_key(entry.key)) > row:
                heappush(next_of_each_class, present)  # a start has moved its team back
                continue
            outcome = try_start(entry)
            if outcome is SET_ASIDE:
                continue
            if outcome is BLOCKED:
                if not self.skip:
                    return entry
                blocked += 1
                if self.breadth and not blocked % self.breadth:
                    next_of_each_class = worth_trying(next_of_each_class, self.state)
                continue
            if outcome is PASSED_OVER:
                depth -= 1
                if depth <= 0 or not self.skip:
                    continue
            elif teams and entry.nomination:  # the teams of its victims have moved forward
                next_of_each_class = sorted([queue.sort_key(each[-1].key) for each in next_of_each_class])
            if entry.request_class.keys and (after := entry.request_class.after(entry.key)):
                heappush(next_of_each_class, queue.sort_key(after))
        return None

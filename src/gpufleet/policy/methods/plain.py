"""First come first served, shortest first, and the walk in that order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Interval

from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.stages import Order, Outcome, QueueTraversal
from gpufleet.scheduler.walk import walk_in_order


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
        return walk_in_order(self.state, queue, try_start, self.skip, self.depth, self.breadth)

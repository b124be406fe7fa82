"""Walks a queue again at the time that the `walk` stage asks for, although nothing in it has changed."""

import math
from abc import ABC

from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.queue import WaitQueue
from gpufleet.scheduler.stages import QueueTraversal
from gpufleet.scheduler.view import SchedulerView


class TimedTraversal(QueueTraversal, ABC):
    """A walk that does some of its work by the clock. It may set `walk_again_at` for the queue that it walks."""

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self.walk_again_at: dict[WaitQueue, float] = {}


class TimedWalks(Feature):
    def __init__(self, parts: SchedulerParts, walk: TimedTraversal) -> None:
        super().__init__(parts)
        self._walk = walk

    def before_scheduling(self) -> None:
        times = self._walk.walk_again_at
        for queue in [queue for queue, time in times.items() if time <= self.state.now]:
            del times[queue]
            self.queues.changed[queue] = None

    def next_wake(self) -> float:
        return min(self._walk.walk_again_at.values(), default=math.inf)

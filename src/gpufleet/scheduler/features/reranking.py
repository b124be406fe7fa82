"""Ranks each job again when it is due, for orders in which ranks change with time."""

import math
from heapq import heappop, heappush

from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import RUNNING, WAITING
from gpufleet.scheduler.stages import Order


class Reranking(Feature):
    def __init__(self, parts: SchedulerParts, order: Order) -> None:
        super().__init__(parts)
        self._order = order
        self._heap: list[tuple[float, int, Entry]] = []  # a row counts only while its time is the entry's `review_at`

    def on_queued(self, entry: Entry) -> None:
        time = self._order.review_at(entry)
        if time <= self.state.now:  # a rounding error in a stage would wake the pass for ever
            time = math.nextafter(self.state.now, math.inf)
        if time != entry.review_at:
            entry.review_at = time
            if time < math.inf:
                heappush(self._heap, (time, entry.serial, entry))

    def on_speed(self, entry: Entry) -> None:
        self.on_queued(entry)

    def on_start(self, entry: Entry) -> None:
        if entry.allocation.tasks:
            self.on_queued(entry)
        else:
            entry.review_at = math.inf

    def on_leave(self, entry: Entry) -> None:
        entry.review_at = math.inf

    def on_end(self, entry: Entry) -> None:
        entry.review_at = math.inf

    def before_scheduling(self) -> None:
        heap, now = self._heap, self.state.now
        while heap and heap[0][0] <= now:
            time, _, entry = heappop(heap)
            if entry.review_at != time:
                continue
            if entry.state is WAITING:
                self.queues.rerank(entry)
            elif entry.state is RUNNING:
                self.queues.retry(entry.request_class.queue)
                self.on_queued(entry)

    def next_wake(self) -> float:
        heap = self._heap
        while heap and heap[0][2].review_at != heap[0][0]:
            heappop(heap)
        return heap[0][0] if heap else math.inf

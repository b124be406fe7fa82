"""When each job is next looked at."""

import math
from heapq import heappop, heappush
from typing import Final

from gpufleet.policy.auto.order import next_review
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import SchedulerView

_SHARE_OF_AGE: Final = 1 / 6
_TO_NEAREST: Final = math.sqrt(2)  # power of two, where `next_review` would round down


class Reviews:
    def __init__(self, state: SchedulerView) -> None:
        self._state = state
        self._due: dict[Entry, None] = {}
        self._times: dict[Entry, float] = {}
        self._heap: list[tuple[float, int, Entry]] = []  # a row counts only while its time is in `_times`

    def at_once(self, entry: Entry) -> None:
        self._due[entry] = None

    def by(self, entry: Entry, time: float) -> None:
        if self._state.now < time < self._times.get(entry, math.inf):
            self._times[entry] = time
            heappush(self._heap, (time, entry.serial, entry))

    def later(self, entry: Entry, least: float) -> None:
        """At steps that grow with its age."""
        now = self._state.now
        step = max(least, (now - entry.job.submit_time) * _SHARE_OF_AGE)
        self.by(entry, next_review(now, step * _TO_NEAREST))

    def next_time(self) -> float:
        heap = self._heap
        while heap and self._times.get(heap[0][2]) != heap[0][0]:
            heappop(heap)
        return heap[0][0] if heap else math.inf

    def take_due(self) -> list[Entry]:
        while self.next_time() <= self._state.now:
            self.at_once(heappop(self._heap)[2])
        due, self._due = list(self._due), {}
        for entry in due:
            self._times.pop(entry, None)
        return due

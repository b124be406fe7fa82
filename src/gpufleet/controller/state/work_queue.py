"""The jobs that need to be reconciled, now or later."""

import math
from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import count

from gpufleet.controller.records import JobRecord


class WorkQueue:
    def __init__(self) -> None:
        self._now = 0.0
        self._ready: dict[JobRecord, None] = {}
        self._timers: list[tuple[float, int, JobRecord]] = []
        self._earliest: dict[JobRecord, float] = {}  # of a job's timers, the one that counts
        self._tickets = count()

    def __bool__(self) -> bool:
        return bool(self._ready)

    def add(self, record: JobRecord) -> None:
        self._ready[record] = None

    def add_all(self, records: Iterable[JobRecord]) -> None:
        self._ready |= dict.fromkeys(records)

    def add_at(self, record: JobRecord, time: float) -> None:
        """Does nothing if the time has passed, or if the job has an earlier timer."""
        if self._now < time < self._earliest.get(record, math.inf):
            self._earliest[record] = time
            heappush(self._timers, (time, next(self._tickets), record))

    def advance(self, now: float) -> None:
        self._now = now
        while self.next_timer() <= now:
            time, _, record = heappop(self._timers)
            if self._earliest.get(record) == time:
                del self._earliest[record]
                self.add(record)

    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def take(self) -> Iterable[JobRecord]:
        ready, self._ready = self._ready, {}
        return ready

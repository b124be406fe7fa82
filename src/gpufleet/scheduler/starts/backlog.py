"""The waiting jobs of one queue in blocks that grow toward its end, so that a long queue costs little more to read."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple

from gpufleet.scheduler.jobs.queue import Entry, RequestClass, SortKey, WaitQueue
from gpufleet.scheduler.starts.scenarios import SCENARIOS, some_of, times_left
from gpufleet.scheduler.view import SchedulerView

_BLOCK_GROWTH = 4  # a block is one job, plus those before it over this
_JOBS_COUNTED, _JOBS_TIMED = 64, 3  # of each block, so many stand for the rest
_JOBS_SORTED, _FRONT = 2000, 200

Rivalry = Callable[[list[RequestClass]], list[float]]
"""How many of the GPUs of a job of each class count against the job that asks."""


class Ahead(NamedTuple):
    """Jobs, their GPUs, and their work in each scenario."""

    jobs: int
    gpus: float
    work: list[float]


class _Block(NamedTuple):
    size: int
    classes: list[RequestClass]  # of some of its jobs
    times: list[float]  # that one of them is expected to run for, in each scenario


class Backlog:
    def __init__(self, state: SchedulerView, queue: WaitQueue, now: float) -> None:
        self._queue = queue
        self._blocks: list[_Block] = []
        self._last_keys: list[SortKey] = []
        entries, first = _in_order(queue), 0
        while block := entries[first : first + 1 + first // _BLOCK_GROWTH]:
            classes = [entry.request_class for entry in some_of(block, _JOBS_COUNTED)]
            timed = [times_left(state, entry, now) for entry in some_of(block, _JOBS_TIMED)]
            self._blocks.append(_Block(len(block), classes, [fmean(each) for each in zip(*timed, strict=True)]))
            self._last_keys.append(queue.sort_key(block[-1].key)[:-1])
            first += len(block)

    def blocks_before(self, entry: Entry) -> int:
        """The job may have come since."""
        return bisect_left(self._last_keys, self._queue.sort_key(entry.key)[:-1])

    def totals(self, rivalry: Rivalry) -> list[Ahead]:
        """Of the first n blocks, for each n."""
        totals = [Ahead(0, 0.0, [0.0] * SCENARIOS)]
        for size, classes, times in self._blocks:
            gpus = size * fmean(rivalry(classes))
            last = totals[-1]
            work = [done + gpus * time for done, time in zip(last.work, times, strict=True)]
            totals.append(Ahead(last.jobs + size, last.gpus + gpus, work))
        return totals


def _in_order(queue: WaitQueue) -> list[Entry]:
    """Behind the front of a long queue, some jobs are repeated in place of their neighbours."""
    classes = queue.classes
    keys = list(chain.from_iterable(each.keys for each in classes))
    if len(keys) <= _JOBS_SORTED:
        return queue.all_in_order()
    entries, step = list(islice(queue.in_order(classes), _FRONT)), len(keys) // _JOBS_SORTED + 1
    last = queue.sort_key(entries[-1].key)
    for key in sorted(map(queue.sort_key, keys[::step])):
        if key > last:
            entries += [key[-1]] * step
    return entries

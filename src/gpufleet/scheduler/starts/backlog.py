"""The waiting jobs of one queue in blocks that grow toward its end, so that a long queue costs little more to read."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from gpufleet.scheduler.jobs.queue import Entry, RequestClass, SortKey, WaitQueue
from gpufleet.scheduler.starts.scenarios import SCENARIOS, times_left
from gpufleet.scheduler.view import SchedulerView

_CLASS_STRIDE, _BLOCK_GROWTH = 16, 4  # a stride or a block is one job, plus those before it over this
_JOBS_TIMED = 3  # of each block


class Ahead(NamedTuple):
    """Jobs, their GPUs, and their work in each scenario."""

    jobs: int
    gpus: float
    work: list[float]


class _Block(NamedTuple):
    jobs: Counter[RequestClass]
    times: list[float]  # that one of them is expected to run for, in each scenario


class Backlog:
    def __init__(self, state: SchedulerView, queue: WaitQueue, now: float) -> None:
        self._queue = queue
        self._blocks: list[_Block] = []
        self._last_keys: list[SortKey] = []
        jobs, members, size, before = Counter[RequestClass](), list[Entry](), 0, 0
        for key, count in _in_strides(queue):
            jobs[key[-1].request_class] += count
            members.append(key[-1])
            if (size := size + count) > before // _BLOCK_GROWTH:
                timed = [times_left(state, entry, now) for entry in members[:: -(-len(members) // _JOBS_TIMED)]]
                self._blocks.append(_Block(jobs, [sum(each) / len(timed) for each in zip(*timed, strict=True)]))
                self._last_keys.append(key[:-1])
                jobs, members, size, before = Counter(), [], 0, before + size

    def blocks_before(self, entry: Entry) -> int:
        """The job may have come since."""
        return bisect_left(self._last_keys, self._queue.sort_key(entry.key)[:-1])

    def totals(self, rivalry: Callable[[RequestClass], float]) -> list[Ahead]:
        """Of the first n blocks, for each n. `rivalry` is the share of a class's GPUs that count."""
        totals = [Ahead(0, 0.0, [0.0] * SCENARIOS)]
        for jobs, times in self._blocks:
            gpus = sum([count * each.shape.gpus * rivalry(each) for each, count in jobs.items()])
            last = totals[-1]
            work = [done + gpus * time for done, time in zip(last.work, times, strict=True)]
            totals.append(Ahead(last.jobs + jobs.total(), last.gpus + gpus, work))
        return totals


def _in_strides(queue: WaitQueue) -> list[tuple[SortKey, int]]:
    """Some jobs of each class, in the queue's order, each with the number of jobs that it stands for."""
    chosen = []
    for request_class in queue.classes:
        keys, index = request_class.keys, 0
        while index < len(keys):
            count = min(1 + index // _CLASS_STRIDE, len(keys) - index)
            index += count
            chosen.append((queue.sort_key(keys[index - 1]), count))
    return sorted(chosen)

"""Waiting jobs, kept in order and grouped by what they ask for."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from itertools import groupby
from operator import itemgetter
from typing import Any, Final

from gpufleet.model.allocation import NOTHING, Allocation
from gpufleet.model.attempt import Attempt
from gpufleet.model.job import Job
from gpufleet.model.reason import Cause, Reason
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.jobs.states import WAITING

Rank = Any
"""The lowest goes first. Ours are floats. A user's stage may give others, which compiled code must not convert."""

Key = tuple[int, Rank, int, "Entry"]
"""Minus the priority, the rank, the order of arrival, and the entry, which is never compared."""

SortKey = tuple[Any, ...]
"""A key, behind its team's standing where teams have one. It ends with the entry."""

EXPIRED: Final = -math.inf

Standing = Callable[["Entry"], tuple[Any, ...]]


class Entry:
    """What the scheduler knows of one job. Only `JobLifecycle` changes its state."""

    __slots__ = (
        "allocation",
        "attempt",
        "attempts",
        "job",
        "key",
        "nomination",
        "notes",
        "notes_until",
        "progress",
        "request_class",
        "review_at",
        "serial",
        "shape",
        "since",
        "state",
        "stopped_for",
    )

    __deletable__ = ("key",)  # for mypyc

    key: Key
    notes: dict[str | float, float]

    def __init__(self, job: Job, request_class: "RequestClass", serial: int) -> None:
        self.job = job
        self.request_class = request_class
        self.shape = request_class.shape
        self.serial = serial
        self.state = WAITING
        self.since = job.submit_time  # when it last began to wait or to run
        self.stopped_for: Cause | None = None  # the last time that it was told to stop or move
        self.attempts = 0  # that have begun
        self.progress = 0.0  # seconds of work kept from the attempts that have ended
        self.attempt: Attempt | None = None
        self.allocation: Allocation = NOTHING  # of that attempt
        self.nomination: Allocation | None = None  # held for its next attempt
        self.review_at = math.inf
        self.notes_until = EXPIRED

    def drop_key(self) -> None:
        """Its key refers to it, so without this a job that has ended would stay in memory until a full collection."""
        if hasattr(self, "key"):  # one that was adopted while running has none
            del self.key

    def ran(self, now: float) -> float:
        """Seconds of work done so far."""
        attempt = self.attempt
        return self.progress if attempt is None else attempt.progress_at(now)

    def lost_by_stop(self, now: float) -> float:
        """Seconds of work that it loses if it is told to stop now."""
        return self.attempt.lost_by_stop(self.job, now) if self.attempt else 0.0

    def agrees_to_stop(self, now: float) -> bool:
        """Whether it may be stopped or moved now for the scheduler's own gain, with no right of priority or quota."""
        job = self.job
        if not job.periodic:
            return job.checkpointable
        agreed = job.checkpoint_interval if job.max_lost_work is None else job.max_lost_work
        return job.checkpointable and self.lost_by_stop(now) <= agreed

    @property
    def speed(self) -> float:
        return self.attempt.speed if self.attempt else 1.0

    @property
    def relative_speed(self) -> float:
        """Against having its links and its GPUs to itself."""
        return self.attempt.speed / self.attempt.type_speed if self.attempt else 1.0


class RequestClass:
    """The waiting jobs of one shape, and of one team where teams matter. If the first does not fit, none does."""

    __slots__ = ("diagnosis", "id", "keys", "queue", "reason", "searched", "shape", "stuck_at")

    def __init__(self, number: int, shape: JobShape, queue: "WaitQueue") -> None:
        self.id = number
        self.shape = shape
        self.queue = queue
        self.keys: list[Key] = []
        self.reason: Reason | None = None
        self.stuck_at = -1  # the queue's epoch when this shape last failed to fit
        self.diagnosis = Reason(Cause.CAPACITY)  # why it failed then
        self.searched: tuple[int, Key] | None = None  # the epoch and job of the last search that found no victims

    def after(self, key: Key) -> Key | None:
        index = bisect_right(self.keys, key)
        return self.keys[index] if index < len(self.keys) else None


class WaitQueue:
    """The classes that compete for the same clusters. `epoch` rises whenever room may have appeared there."""

    __slots__ = ("epoch", "heads", "length", "not_behind", "standing")

    def __init__(self, standing: Standing | None = None) -> None:
        self.heads: list[Key] = []  # the first of each class, in order
        self.not_behind: dict[RequestClass, None] = {}  # classes not yet told that they are behind another
        self.epoch = self.length = 0
        self.standing = standing

    def add(self, entry: Entry) -> None:
        key, request_class = entry.key, entry.request_class
        keys = request_class.keys
        if not keys:
            request_class.reason = None
            self.not_behind[request_class] = None
            _insert(self.heads, key)
        elif key < keys[0]:
            _delete(self.heads, keys[0])
            _insert(self.heads, key)
        _insert(keys, key)
        self.length += 1

    def remove(self, entry: Entry) -> None:
        key, keys = entry.key, entry.request_class.keys
        self.length -= 1
        was_first = keys[0][-1] is entry
        _delete(keys, key)
        if was_first:
            _delete(self.heads, key)
            if keys:
                _insert(self.heads, keys[0])

    @property
    def classes(self) -> list[RequestClass]:
        return [head[-1].request_class for head in self.heads]

    def sort_key(self, key: Key) -> SortKey:
        """Standings change with every start, so they are not part of keys but put before them on demand."""
        return (*self.standing(key[-1]), *key) if self.standing else key

    def in_order(self, classes: Iterable[RequestClass]) -> Iterator[Entry]:
        """The jobs of these classes. The queue must not change meanwhile."""
        for key in merge(*[each.keys for each in classes], key=self.sort_key if self.standing else None):
            yield key[-1]

    def all_in_order(self) -> list[Entry]:
        """As `in_order` of every class, but many times as fast."""
        return sorted_entries(self.key_groups())

    def key_groups(self) -> list[list[Key]]:
        """Copies of the keys of each standing and priority. The groups are in order, and their keys are not."""
        groups: dict[tuple[Any, ...], list[Key]] = {}
        for head in self.heads:
            keys = head[-1].request_class.keys
            by_priority = [keys] if keys[-1][0] == head[0] else [list(each) for _, each in groupby(keys, itemgetter(0))]
            for alike in by_priority:  # the jobs of a class and priority share a standing
                first = alike[0]
                groups.setdefault((self.standing(first[-1]) if self.standing else (), first[0]), []).extend(alike)
        return [groups[each] for each in sorted(groups)]

    def count_before(self, entry: Entry) -> int:
        """How many jobs are ahead of this one, which must be in the queue."""
        own = self.sort_key(entry.key)
        return sum(bisect_left(each.keys, own, key=self.sort_key) for each in self.classes)


def sorted_entries(groups: Iterable[list[Key]]) -> list[Entry]:
    """Of `key_groups`. Sorting by arrival and then by rank takes half as long as comparing whole keys."""
    entries: list[Entry] = []
    for group in groups:
        keys = sorted(group, key=itemgetter(2))
        keys.sort(key=itemgetter(1))
        entries.extend(map(itemgetter(3), keys))
    return entries


# Most jobs come to an empty queue and leave it at once, which needs no search.


def _insert(keys: list[Key], key: Key) -> None:
    if keys:
        insort(keys, key)
    else:
        keys.append(key)


def _delete(keys: list[Key], key: Key) -> None:
    keys.pop(0 if keys[0][-1] is key[-1] else bisect_left(keys, key))

"""A few guesses at how long each job still needs, which together stand for the whole distribution of its estimate."""

from typing import TypeVar
from zlib import crc32

from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import SchedulerView

T = TypeVar("T")

DRAWN = 7  # a prime, so that every stride visits each of them
SCENARIOS = DRAWN + 1  # in the last, every job runs until its time limit
NO_LIMIT = 1e12  # seconds; infinity would not survive subtraction


def some_of(items: list[T], most: int) -> list[T]:
    """Evenly spaced."""
    return items[:: (len(items) - 1) // most + 1 or 1]


def times_left(state: SchedulerView, entry: Entry, now: float) -> list[float]:
    """One from each seventh of the distribution, and then what its time limit leaves.

    The job's id shuffles the seven, so a restart draws the same ones.
    """
    forecast, ran, seed = state.estimator.peek(entry.job), entry.ran(now), crc32(entry.job.id.encode(errors="replace"))
    stride, first, within = 1 + seed % (DRAWN - 1), seed >> 8, ((seed >> 16) + 0.5) / 2**16
    quantiles = [((first + stride * scenario) % DRAWN + within) / DRAWN for scenario in range(DRAWN)]
    works, allowed = [forecast.remaining(ran, quantile) for quantile in quantiles], entry.job.time_limit or 0.0
    works.append(allowed - ran if allowed > ran else NO_LIMIT)
    return [state.time_for(entry, work, now) for work in works]

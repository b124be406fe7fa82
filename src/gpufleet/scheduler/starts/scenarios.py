"""A few guesses at how long each job still needs, which together stand for the whole distribution of its estimate."""

from typing import TypeVar
from zlib import crc32

from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import SchedulerView

T = TypeVar("T")

SCENARIOS = 7  # a prime, so that every stride visits each of them


def some_of(items: list[T], most: int) -> list[T]:
    """Evenly spaced."""
    return items[:: (len(items) - 1) // most + 1 or 1]


def times_left(state: SchedulerView, entry: Entry, now: float) -> list[float]:
    """One from each seventh of the distribution. The job's id shuffles them, so a restart draws the same ones."""
    forecast, ran, seed = state.estimator.peek(entry.job), entry.ran(now), crc32(entry.job.id.encode(errors="replace"))
    stride, first, within = 1 + seed % (SCENARIOS - 1), seed >> 8, ((seed >> 16) + 0.5) / 2**16
    quantiles = [((first + stride * scenario) % SCENARIOS + within) / SCENARIOS for scenario in range(SCENARIOS)]
    return [state.time_for(entry, forecast.remaining(ran, quantile), now) for quantile in quantiles]

"""Learns distributions of durations online, from jobs that have finished and from those still running.

A job belongs to ever narrower families: all jobs, its user's, its user's of this size, and so on. Each
family counts how many jobs reached each stretch of time and how many ended in it. A narrow family's
chances lean on the next wider one's until it has evidence of its own, so a new user, or a trace
with no users, still gets a forecast. Counting survivors matters: the longest jobs finish last, and an
estimator that waits for them thinks that they do not exist.
"""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Annotated

from annotated_types import Gt, Interval

from gpufleet.estimate.base import Estimator, Forecast
from gpufleet.estimate.hazard import EDGES, STRETCHES, Hazards, stretch_of
from gpufleet.model.job import Job
from gpufleet.model.units import DAY

# Before any job has been seen: a tail as heavy as GPU jobs have, which thins out after some days.
_PRIOR = [0.05 if edge < 32 else 0.17 if edge < DAY / 2 else 0.5 for edge in EDGES[:-1]]
_DIGITS = re.compile(r"\d+")


@dataclass(slots=True, eq=False)
class _Family:
    """`keep` is what remains of the counts of a stretch each time that another job passes through it."""

    wider: "_Family | None"
    keep: float
    reached: list[float] = field(default_factory=lambda: [0.0] * STRETCHES)
    ended: list[float] = field(default_factory=lambda: [0.0] * STRETCHES)
    chances: list[float] = field(default_factory=list)
    as_of: int = -1


@dataclass(slots=True)
class _Watched:
    families: list[_Family]  # widest first
    stretch: int = 0  # the first that it has not been counted in
    zero: float | None = None


@dataclass
class Learned(Estimator):
    """A wider family counts as `trust` jobs of a narrower one. A user's families remember about `memory` jobs."""

    trust: Annotated[float, Gt(0)] = 3.0
    memory: Annotated[float, Interval(gt=1)] = 15.0
    wide: float = 200.0

    def __post_init__(self) -> None:
        self._everyone = _Family(None, 1 - 1 / 2000)
        self._families: dict[tuple[_Family, Hashable], _Family] = {}
        self._jobs: dict[str, _Watched] = {}
        self._crossings: list[tuple[float, str]] = []  # when each running job reaches its next stretch
        self._observations = 0
        self.informed = False

    def forecast(self, job: Job) -> Forecast:
        return Hazards(self._chances(self._watched(job).families[-1]), job.time_limit or math.inf)

    def learn(self, job: Job, duration: float) -> None:
        watched, last = self._watched(job), stretch_of(duration)
        while watched.stretch < last:
            self._count(watched, ended=0.0)
        watched.stretch = last
        self._count(watched, ended=1.0)
        self.drop(job)

    def watch(self, job: Job, zero: float | None) -> None:
        watched = self._watched(job)
        watched.zero = zero
        if zero is not None:
            heappush(self._crossings, (zero + EDGES[watched.stretch + 1], job.id))

    def drop(self, job: Job) -> None:
        self._jobs.pop(job.id, None)

    def advance(self, now: float) -> None:
        crossings = self._crossings
        while crossings and crossings[0][0] < now:
            time, job = heappop(crossings)
            watched = self._jobs.get(job)
            if watched is None or watched.zero is None or watched.stretch == STRETCHES - 1:
                continue
            if time == watched.zero + EDGES[watched.stretch + 1]:  # else it has paused since
                self._count(watched, ended=0.0)
                heappush(crossings, (watched.zero + EDGES[watched.stretch + 1], job))

    def _watched(self, job: Job) -> _Watched:
        watched = self._jobs.get(job.id)
        if watched is None:
            families = [self._everyone]
            traits = _traits(job)
            for depth, trait in enumerate(traits):
                key = families[-1], trait
                if key not in self._families:
                    self._families[key] = _Family(
                        families[-1], 1 - 1 / (self.memory if depth == len(traits) - 1 else self.wide)
                    )
                families.append(self._families[key])
            watched = self._jobs[job.id] = _Watched(families)
        return watched

    def _count(self, watched: _Watched, ended: float) -> None:
        stretch = watched.stretch
        for family in watched.families:
            family.reached[stretch] = family.reached[stretch] * family.keep + 1
            family.ended[stretch] = family.ended[stretch] * family.keep + ended
        watched.stretch += 1
        self._observations += 1
        self.informed = True

    def _chances(self, family: _Family) -> list[float]:
        if family.as_of != self._observations:
            wider, trust = self._chances(family.wider) if family.wider else _PRIOR, self.trust
            family.chances = [
                (ended + trust * chance) / (reached + trust)
                for ended, reached, chance in zip(family.ended, family.reached, wider, strict=True)
            ]
            family.as_of = self._observations
        return family.chances


def _traits(job: Job) -> list[Hashable]:
    """What narrows a job's family at each step. With no user, its team or its cluster stands in."""
    traits: list[Hashable] = [job.user or job.team or job.cluster, job.request.gpus]
    particulars = _DIGITS.sub("", job.name), job.request.cpus, job.time_limit
    return [*traits, particulars]

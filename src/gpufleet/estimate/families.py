"""Learns distributions of durations online, from jobs that have finished and from those still running.

A job belongs to ever narrower families: all jobs, its user's, its user's of this size, and so on down to its batch,
the jobs like it that were submitted in the same few minutes. Each family counts how many jobs reached each stretch
of time and how many ended in it. A narrow family's chances lean on the next wider one's until it has evidence of
its own, so a new user, or a trace with no users, still gets a forecast. Counting survivors matters: the longest
jobs finish last, and an estimator that waits for them thinks that they do not exist.

What is learned is work, not time on the clock. With speeds, all work is counted in seconds on one type of GPU.
"""

import math
import re
from collections.abc import Hashable
from typing import Final

from gpufleet.estimate.base import Forecast, Scaled
from gpufleet.estimate.hazard import EDGES, STRETCHES, Hazards, stretch_of
from gpufleet.model.job import Job
from gpufleet.model.speeds import Speeds
from gpufleet.model.timers import Timers
from gpufleet.model.units import DAY, MINUTE

# Before any job has been seen: a tail as heavy as GPU jobs have, which thins out after half a day.
_PRIOR: Final = [0.05 if edge < 32 else 0.17 if edge < DAY / 2 else 0.5 for edge in EDGES[:-1]]
_FIRST_LOOK: Final = stretch_of(256)  # most jobs end sooner, and are counted then in one go
_DIGITS: Final = re.compile(r"\d+")
_EVERYONE_REMEMBERS: Final = 2000.0
_WIDE_FAMILIES_REMEMBER: Final = 200.0
_WIDE_FAMILIES: Final = 3
_FEW_FAMILIES: Final = 4000
_BATCH_WINDOW: Final = 10 * MINUTE


class _Count:
    """Of the jobs that reached one stretch, and of those that ended in it."""

    __slots__ = ("ended", "reached")

    def __init__(self, reached: float, ended: float) -> None:
        self.reached, self.ended = reached, ended


class _Family:
    """The counts of a stretch fade, so that they reflect about the last `memory` jobs to reach it."""

    __slots__ = ("chances", "counted", "counts", "kept", "leaning_on", "members", "memory", "stale_at")

    def __init__(self, memory: float) -> None:
        self.memory, self.kept = memory, 1 - 1 / memory
        self.counts: list[_Count] = []  # up to the furthest stretch that any job has reached
        self.counted = 0
        self.chances = _PRIOR  # of a wide family, in which one job changes little
        self.leaning_on: list[float] | None = None  # the wider family's chances when these were worked out
        self.stale_at = 0  # the value of `counted` at which there is enough news to work them out again
        self.members = 0  # of a batch, which is forgotten with the last of them

    def copy(self) -> "_Family":
        other = _Family(self.memory)
        other.counts, other.counted = [_Count(each.reached, each.ended) for each in self.counts], self.counted
        return other

    def count(self, first: int, last: int, ended: bool) -> None:
        """A job has passed the stretches from `first` to before `last`, and may have ended in that one."""
        counts, kept, stop = self.counts, self.kept, last + 1 if ended else last
        while len(counts) < stop:
            counts.append(_Count(0.0, 0.0))
        for stretch in range(min(first, last), stop):
            count = counts[stretch]
            count.reached = count.reached * kept + 1.0
            count.ended *= kept
        if ended:
            counts[last].ended += 1.0
        self.counted += 1

    def lean_on(self, wider: list[float], trust: float) -> None:
        news = (self.counted if self.counted < self.memory else self.memory) / 16
        self.leaning_on, self.stale_at = wider, self.counted + (math.ceil(news) or 1)
        self.chances = self.chances_given(wider, trust)

    def chances_given(self, wider: list[float], trust: float) -> list[float]:
        return [self.chance_given(stretch, chance, trust) for stretch, chance in enumerate(wider)]

    def chance_given(self, stretch: int, wider: float, trust: float) -> float:
        if stretch >= len(self.counts):
            return wider
        count = self.counts[stretch]
        return (count.ended + trust * wider) / (count.reached + trust)


class _Narrowed(Hazards):
    """The two narrowest families change with every job, so their chances are worked out only where they are read."""

    def __init__(self, chances: list[float], limit: float, narrow: _Family, batch: _Family, trust: float) -> None:
        super().__init__(chances, limit)
        self._narrow, self._batch, self._trust = narrow, batch, trust

    def chance(self, stretch: int) -> float:
        wider = self._narrow.chance_given(stretch, self.chances[stretch], self._trust)
        return self._batch.chance_given(stretch, wider, self._trust / 2)


class _Watched:
    def __init__(self, families: list[_Family], batch: tuple[_Family, float], scale: float) -> None:
        self.families = families  # widest first
        self.batch = batch  # the key of the last of them
        self.scale = scale  # seconds on the estimator's type of GPU for each second of the job's work
        self.stretch = 0  # the first that it has not been counted in
        self.zero, self.speed, self.next_look = 0.0, 1.0, math.inf


class Families:
    """What `Learned` knows. The methods are those of an `Estimator`."""

    def __init__(self, trust: float, memory: float) -> None:
        self.trust, self.memory = trust, memory
        self.informed = False
        self._everyone = _Family(_EVERYONE_REMEMBERS)
        self._families: dict[tuple[_Family, Hashable], _Family] = {}
        self._batches: dict[tuple[_Family, float], _Family] = {}
        self._jobs: dict[str, _Watched] = {}
        self._looks = Timers[tuple[float, str, int]]()  # when a running job reaches a stretch
        self._speeds: Speeds | None = None
        self._gpu_type = ""  # the first that any job ran on

    def use_speeds(self, speeds: Speeds) -> None:
        self._speeds = speeds

    def forecast(self, job: Job) -> Forecast:
        chances, watched = _PRIOR, self._watched(job)
        for index in range(_WIDE_FAMILIES):
            family = watched.families[index]
            if not family.counted:  # nor then has any narrower one
                break
            if family.leaning_on is not chances or family.counted >= family.stale_at:
                family.lean_on(chances, self.trust)
                if family is self._everyone:  # every other family must now be recomputed, which is costly
                    family.stale_at += max(0, len(self._families) - _FEW_FAMILIES)
            chances = family.chances
        return self._narrowed(chances, job, watched)

    def peek(self, job: Job) -> Forecast:
        chances, watched = _PRIOR, self._watched(job)
        for family in watched.families[:_WIDE_FAMILIES]:
            chances = family.chances_given(chances, self.trust)
        return self._narrowed(chances, job, watched)

    def learn(self, job: Job, duration: float) -> None:
        watched = self._watched(job)
        self._count(watched, stretch_of(duration * watched.scale), ended=True)
        self.drop(job)

    def watch(self, job: Job, zero: float | None, speed: float = 1.0) -> None:
        watched = self._watched(job)
        watched.next_look, watched.zero, watched.speed = math.inf, zero or 0.0, speed * watched.scale
        if zero is not None:
            self._look_again(job.id, watched)

    def drop(self, job: Job) -> None:
        if watched := self._jobs.pop(job.id, None):
            watched.families[-1].members -= 1
            if not watched.families[-1].members:
                del self._batches[watched.batch]

    def advance(self, now: float) -> None:
        while (look := self._looks.first_by(now)) and look[0] < now:
            self._looks.drop_first()
            time, job, stretch = look
            if (watched := self._jobs.get(job)) and watched.next_look == time:  # else it has ended or paused
                self._count(watched, stretch, ended=False)
                self._look_again(job, watched)

    def copy(self) -> "Families":
        other = Families(self.trust, self.memory)
        copies = {family: family.copy() for family in (self._everyone, *self._families.values())}
        other.informed, other._everyone = self.informed, copies[self._everyone]
        other._speeds, other._gpu_type = self._speeds, self._gpu_type
        other._families = {(copies[wider], trait): copies[family] for (wider, trait), family in self._families.items()}
        other._batches = {(copies[wider], window): each.copy() for (wider, window), each in self._batches.items()}
        return other

    def _look_again(self, job: str, watched: _Watched) -> None:
        stretch = watched.stretch + 1 if watched.stretch >= _FIRST_LOOK else _FIRST_LOOK
        if stretch < STRETCHES:
            watched.next_look = watched.zero + EDGES[stretch] / watched.speed
            self._looks.add((watched.next_look, job, stretch))

    def _watched(self, job: Job) -> _Watched:
        watched = self._jobs.get(job.id)
        if watched is None:
            families, request = [self._everyone], job.request
            for trait, memory in (
                (job.user or job.team or job.cluster, _WIDE_FAMILIES_REMEMBER),
                (request.gpus, _WIDE_FAMILIES_REMEMBER),
                ((job.name and _DIGITS.sub("", job.name), request.cpus, job.time_limit), self.memory),
            ):
                key = families[-1], trait
                families.append(self._families.get(key) or self._families.setdefault(key, _Family(memory)))
            window = families[-1], job.submit_time // _BATCH_WINDOW
            batch = self._batches.get(window) or self._batches.setdefault(window, _Family(self.memory))
            batch.members += 1
            watched = self._jobs[job.id] = _Watched(
                [*families, batch], window, self._scale_of(job) if self._speeds else 1.0
            )
        return watched

    def _scale_of(self, job: Job) -> float:
        assert self._speeds
        self._gpu_type = self._gpu_type or job.ran_on
        return 1.0 / (self._speeds.of(job, self._gpu_type) or 1.0)

    def _count(self, watched: _Watched, stretch: int, ended: bool) -> None:
        """The job has reached this stretch."""
        for family in watched.families:
            family.count(watched.stretch, stretch, ended)
        watched.stretch, self.informed = stretch, True

    def _narrowed(self, chances: list[float], job: Job, watched: _Watched) -> Forecast:
        limit = (job.time_limit or math.inf) * watched.scale
        hazards = _Narrowed(chances, limit, watched.families[-2], watched.families[-1], self.trust)
        return hazards if watched.scale == 1.0 else Scaled(hazards, watched.scale)

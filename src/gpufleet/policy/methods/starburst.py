"""Starburst's waiting policies (Luo et al., USENIX ATC 2024): a job waits so long, then runs in the cloud to its end.

Coefficients follow from `budget` and the means of the jobs seen so far, unless they are given.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt

from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU, MINUTE
from gpufleet.scheduler.features.burst_stage import CloudBurstStage
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import SchedulerView

Amount = Annotated[float, Ge(0)]


@dataclass
class NoWait(CloudBurstStage):
    """A job that does not fit goes at once."""

    def leave_at(self, entry: Entry) -> float:
        return entry.since


@dataclass
class FixedWaitBeforeRenting(CloudBurstStage):
    """A job that would make more than `queue_cap` wait goes at once. 0 means no cap."""

    saved_as = "fixed-wait"

    budget: Amount = 0.25
    queue_cap: Annotated[int, Ge(0)] = 30

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._limits: dict[Entry, float] = {}
        self._arrived = self._gpus = self._finished = self._seconds = 0.0

    def save(self) -> list[float]:
        return [self._arrived, self._gpus, self._finished, self._seconds]

    def restore(self, saved: list[float]) -> None:
        self._arrived, self._gpus, self._finished, self._seconds = saved

    @abstractmethod
    def wait_limit(self, entry: Entry) -> float: ...

    def leave_at(self, entry: Entry) -> float:
        if entry not in self._limits:
            self._limits[entry] = entry.since + (0.0 if self.full else self.wait_limit(entry))
        return self._limits[entry]

    def on_arrive(self, entry: Entry) -> None:
        self._arrived, self._gpus = self._arrived + 1, self._gpus + entry.job.request.gpus / GPU

    def on_start(self, entry: Entry) -> None:
        self._limits.pop(entry, None)

    def on_end(self, entry: Entry) -> None:
        self._limits.pop(entry, None)
        self._finished, self._seconds = self._finished + 1, self._seconds + entry.progress

    @property
    def full(self) -> bool:
        return 0 < self.queue_cap <= len(self._limits)

    @property
    def mean_gpus(self) -> float:
        return self._gpus / (self._arrived or 1) or 1.0

    @property
    def mean_duration(self) -> float:
        return self._seconds / (self._finished or 1)


@dataclass
class ConstantWait(FixedWaitBeforeRenting):
    """Every job waits `wait` seconds."""

    queue_cap: Annotated[int, Ge(0)] = 0
    wait: Amount | None = None

    def wait_limit(self, entry: Entry) -> float:
        return self.budget * self.mean_duration if self.wait is None else self.wait


@dataclass
class ComputeWait(FixedWaitBeforeRenting):
    """A job waits `k` times its GPU-seconds."""

    uses_estimates = True

    k: Amount | None = None

    def wait_limit(self, entry: Entry) -> float:
        k = self.budget / self.mean_gpus if self.k is None else self.k
        return k * entry.job.request.gpus / GPU * self.state.estimator.forecast(entry.job).remaining(entry.progress)


@dataclass
class StarWait(FixedWaitBeforeRenting):
    """A job goes at once, for `probe` seconds. If it outlasts that, it loses its progress and waits 3·`k` a GPU."""

    k: Amount | None = None
    probe: Annotated[float, Gt(0)] = 15 * MINUTE

    def wait_limit(self, entry: Entry) -> float:
        k = self.budget * self.mean_duration / self.mean_gpus if self.k is None else self.k
        return 3 * k * entry.job.request.gpus / GPU if entry.attempts else 0.0

    def recall_at(self, entry: Entry) -> float:
        return entry.since + self.probe if entry.attempts == 1 else math.inf

    def recall(self, entry: Entry) -> Reason | None:
        # With the queue full it would only be sent straight back.
        return Reason(Cause.PROBE_ENDED) if self.state.now == self.recall_at(entry) and not self.full else None

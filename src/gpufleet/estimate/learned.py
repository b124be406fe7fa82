"""The estimator that learns from the jobs it sees. `families.py` has the method."""

from dataclasses import dataclass, replace
from typing import Annotated

from annotated_types import Gt

from gpufleet.estimate.base import Estimator, Forecast
from gpufleet.estimate.families import Families
from gpufleet.model.job import Job
from gpufleet.model.speeds import Speeds


@dataclass
class Learned(Estimator):
    """A wider family counts as `trust` jobs of a narrower one. The narrowest remembers about `memory` jobs.

    The jobs of a batch are most alike, so against them it counts for half of that.
    """

    trust: Annotated[float, Gt(0)] = 3.0
    memory: Annotated[float, Gt(1)] = 15.0

    def __post_init__(self) -> None:
        self._families = Families(self.trust, self.memory)

    @property
    def informed(self) -> bool:
        return self._families.informed

    def use_speeds(self, speeds: Speeds) -> None:
        self._families.use_speeds(speeds)

    def forecast(self, job: Job) -> Forecast:
        return self._families.forecast(job)

    def peek(self, job: Job) -> Forecast:
        return self._families.peek(job)

    def learn(self, job: Job, duration: float) -> None:
        self._families.learn(job, duration)

    def watch(self, job: Job, zero: float | None, speed: float = 1.0) -> None:
        self._families.watch(job, zero, speed)

    def drop(self, job: Job) -> None:
        self._families.drop(job)

    def advance(self, now: float) -> None:
        self._families.advance(now)

    def copy(self) -> Estimator:
        other = replace(self)
        other._families = self._families.copy()
        return other

"""The estimator that knows. Only a replay can make one, and every output then says so."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpufleet.estimate.base import Estimator, Forecast
from gpufleet.model.job import Job


@dataclass(slots=True)
class Certain(Forecast):
    duration: float

    def remaining(self, ran: float, quantile: float = 0.5) -> float:
        return max(0.0, self.duration - ran)


@dataclass
class Clairvoyant(Estimator):
    durations: Mapping[str, float]

    def forecast(self, job: Job) -> Forecast:
        return Certain(self.durations[job.id])

    def learn(self, job: Job, duration: float) -> None:
        pass

    def copy(self) -> Estimator:
        return self

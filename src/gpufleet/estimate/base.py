"""What every estimator offers."""

from abc import ABC, abstractmethod

from gpufleet.model.job import Job


class Forecast(ABC):
    """A belief about one job's duration. `ran` is the progress that it has made, in seconds."""

    __slots__ = ()

    @abstractmethod
    def remaining(self, ran: float, quantile: float = 0.5) -> float:
        """The time that the job still needs, exceeded with probability 1 - `quantile`."""


class Estimator(ABC):
    @abstractmethod
    def forecast(self, job: Job) -> Forecast: ...

    @abstractmethod
    def learn(self, job: Job, duration: float) -> None:
        """The job has ended."""

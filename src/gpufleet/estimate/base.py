"""What every estimator offers."""

from abc import ABC, abstractmethod

from gpufleet.model.job import Job
from gpufleet.model.speeds import Speeds


class Forecast(ABC):
    """A belief about one job's duration. `ran` is the progress that it has made, in seconds."""

    __slots__ = ()

    @abstractmethod
    def remaining(self, ran: float, quantile: float = 0.5) -> float:
        """The time that the job still needs, exceeded with probability 1 - `quantile`."""

    def mean_remaining(self, ran: float, horizon: float) -> float:
        """The mean of the time still needed, with anything beyond `horizon` counted as `horizon`."""
        return min(self.remaining(ran), horizon)

    def time_per_finish(self, ran: float, overhead: float) -> float:
        """The least expected time spent for each job finished, if the job may be given up on at any point.

        This is the reciprocal of the Gittins index. Every try also costs `overhead`.
        """
        return self.remaining(ran) + overhead


class Scaled(Forecast):
    """A forecast in other units, of which `scale` make one of the job's seconds."""

    __slots__ = ("_forecast", "_scale")

    def __init__(self, forecast: Forecast, scale: float) -> None:
        self._forecast, self._scale = forecast, scale

    def remaining(self, ran: float, quantile: float = 0.5) -> float:
        return self._forecast.remaining(ran * self._scale, quantile) / self._scale

    def mean_remaining(self, ran: float, horizon: float) -> float:
        return self._forecast.mean_remaining(ran * self._scale, horizon * self._scale) / self._scale

    def time_per_finish(self, ran: float, overhead: float) -> float:
        return self._forecast.time_per_finish(ran * self._scale, overhead * self._scale) / self._scale


class Estimator(ABC):
    @property
    def informed(self) -> bool:
        """Whether its forecasts differ between jobs yet."""
        return True

    @abstractmethod
    def forecast(self, job: Job) -> Forecast:
        """It may change as the estimator learns more, so read it at once and do not keep it for a later pass."""

    def peek(self, job: Job) -> Forecast:
        """A forecast for a question from outside the pass. It depends on no earlier question, and changes no later."""
        return self.forecast(job)

    @abstractmethod
    def learn(self, job: Job, duration: float) -> None:
        """The job has finished."""

    def use_speeds(self, speeds: Speeds) -> None:  # noqa: B027 (most estimators ignore this)
        """Jobs may count their work in seconds on different types of GPU. Called before any job is seen."""

    def watch(self, job: Job, zero: float | None, speed: float = 1.0) -> None:  # noqa: B027
        """The job runs at this speed, as if it had begun at `zero` and never paused. With None, it no longer runs."""

    def drop(self, job: Job) -> None:  # noqa: B027
        """The job is gone, finished or not."""

    def advance(self, now: float) -> None:  # noqa: B027
        """Time has passed for the jobs being watched."""

    @abstractmethod
    def copy(self) -> "Estimator":
        """One that gives the same forecasts, and that another thread may use."""

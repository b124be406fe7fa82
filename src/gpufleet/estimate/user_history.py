"""The plain estimate that backfilling uses: a job's time limit, or else its user's finished jobs."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import Annotated

from annotated_types import Ge

from gpufleet.estimate.base import Estimator, Forecast
from gpufleet.estimate.clairvoyant import Certain
from gpufleet.model.job import Job
from gpufleet.model.units import HOUR


class Sample(Forecast):
    """Recent durations, taken as they are."""

    def __init__(self) -> None:
        self.recent: deque[float] = deque()
        self._sorted: list[float] = []

    def copy(self) -> "Sample":
        other = Sample()
        other.recent, other._sorted = self.recent.copy(), self._sorted.copy()
        return other

    def add(self, duration: float, keep: int) -> None:
        self.recent.append(duration)
        insort(self._sorted, duration)
        if len(self.recent) > keep:
            del self._sorted[bisect_left(self._sorted, self.recent.popleft())]

    def remaining(self, ran: float, quantile: float = 0.5) -> float:
        first = bisect_right(self._sorted, ran)
        longer = len(self._sorted) - first
        if not longer:
            return max(ran, HOUR)  # it has outlived every example: expect as long again
        return self._sorted[first + min(int(quantile * longer), longer - 1)] - ran


@dataclass
class UserHistory(Estimator):
    """The time limit; else the user's last `keep` finished jobs; else, until there are `least` of those, everyone's."""

    keep: Annotated[int, Ge(1)] = 1000
    least: Annotated[int, Ge(1)] = 3

    def __post_init__(self) -> None:
        self._everyone = Sample()
        self._users: defaultdict[str, Sample] = defaultdict(Sample)

    def forecast(self, job: Job) -> Forecast:
        if job.time_limit is not None:
            return Certain(job.time_limit)
        own = self._users[job.user]
        return own if len(own.recent) >= self.least else self._everyone

    def learn(self, job: Job, duration: float) -> None:
        self._everyone.add(duration, self.keep)
        self._users[job.user].add(duration, self.keep)

    def copy(self) -> Estimator:
        other = replace(self)
        other._everyone = self._everyone.copy()
        other._users.update({user: sample.copy() for user, sample in self._users.items()})
        return other

"""How much a second of a job's wait counts, by its size and age, and the ranks that follow from that."""

from typing import Final

from gpufleet.model.job import LARGE_JOB_GPUS
from gpufleet.model.units import GPU, MINUTE
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import SchedulerView

LARGE_JOB_WEIGHT: Final = 40.0
_SMALLEST_GPUS: Final = 0.1


def size_weight(entry: Entry, large: float) -> float:
    """Large jobs are few, so the mean delay alone would put them last.

    The weight stops growing there, or one job of the whole fleet would be worth draining it for days.
    """
    return large if entry.shape.whole_gpus >= LARGE_JOB_GPUS else 1.0


def urgency(waited: float, early: float, ceiling: float, late: float) -> float:
    """1 for a new job. It doubles after `early` seconds, up to `ceiling`, and again after `late`, without bound.

    The early rise gets a gang past the small jobs of a passing crowd. It is capped because in a queue
    that is days long it would swamp the estimates and leave first come, first served. The late rise
    sees to it that nobody starves.
    """
    rise = 1.0 + (waited / early) ** 2
    return (rise if rise < ceiling else ceiling) * (1.0 + (waited / late) ** 2)


class Ranks:
    """Those of `ExpectedWork`, which says what the settings mean."""

    def __init__(
        self, state: SchedulerView, size: float, early: float, ceiling: float, late: float, horizon: float, large: float
    ) -> None:
        self._state, self._size, self._horizon, self._large = state, size, horizon, large
        self._early, self._ceiling, self._late = early, ceiling, late

    def of(self, entry: Entry) -> float:
        if not entry.allocation.tasks:
            return self._now(entry)
        notes = self._state.notes(entry)
        return notes.get("rank") or notes.setdefault("rank", self._now(entry))

    def _now(self, entry: Entry) -> float:
        state, job = self._state, entry.job
        ran, forecast = entry.ran(state.now), state.estimator.forecast(job)
        size: float = max(entry.shape.gpus / GPU, _SMALLEST_GPUS) ** self._size
        if job.checkpointable:
            work = (1 + forecast.time_per_finish(ran, state.restart_cost)) * size
        else:
            work = (1 + forecast.mean_remaining(ran, self._horizon)) * size**2 / size_weight(entry, self._large)
        waited = max(0.0, state.now - job.submit_time - ran)
        if waited < MINUTE and not hasattr(entry, "key") and not job.depends_on:  # it joins its first queue
            waited = 0.0  # or like jobs would be ordered by how long each took to reach the service's scheduler
        return work / urgency(waited, self._early, self._ceiling, self._late)

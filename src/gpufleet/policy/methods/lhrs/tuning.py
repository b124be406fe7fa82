"""Keeps the promise that total delay stays within a share of total run time, and spends what it allows evenly."""

import math
from collections import OrderedDict
from typing import Any

from gpufleet.model.units import DAY
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import SchedulerView

_SURE = 0.1  # the quantile of a job's estimate that is counted on before it has run that long
_MEMORY = 30 * DAY  # the reserve and the overdraft are shares of what is earned in this time
_RESERVE = _OVERDRAFT = 0.05
_MOST_EASE = 2.0
_REMEMBERED_JOBS = 10_000
_FIRST_STEP, _STEPS_TO_HALVE = 0.002, 50
_MOST_DRIFT = math.log(100)  # of θ from where it began


class DelayBudget:
    """Each second of work earns `delay_budget` seconds. Waits, restarts, slowdown and lost work all spend them."""

    def __init__(self, state: SchedulerView) -> None:
        self._state = state
        self._counted_on: dict[Entry, float] = {}
        self._restored: dict[str, float] = {}  # the same, for jobs that have yet to be adopted
        # The last jobs to leave. One that was only held, or backed off, comes back and must not count twice.
        self._withdrawn: OrderedDict[tuple[str, float], tuple[float, float]] = OrderedDict()
        self._past_work = self._past_delay = 0.0
        self._opened = math.inf

    def save(self) -> dict[str, Any]:
        present = {entry.job.id: sure for entry, sure in self._counted_on.items()}
        opened = self._opened if self._opened < math.inf else None
        return {"work": self._past_work, "delay": self._past_delay, "opened": opened, "present": present}

    def restore(self, saved: dict[str, Any]) -> None:
        self._past_work, self._past_delay, self._restored = saved["work"], saved["delay"], dict(saved["present"])
        if saved["opened"] is not None:
            self._opened = min(self._opened, saved["opened"])
        for entry, sure in self._counted_on.items():
            self._counted_on[entry] = self._restored.pop(entry.job.id, sure)

    def open(self, entry: Entry) -> None:
        sure = self._state.estimator.forecast(entry.job).remaining(0.0, _SURE)
        self._counted_on[entry] = self._restored.pop(entry.job.id, sure)
        self._opened = min(self._opened, entry.job.submit_time)
        work, delay = self._withdrawn.pop((entry.job.id, entry.job.submit_time), (0.0, 0.0))
        self._past_work -= work
        self._past_delay -= delay

    def close(self, entry: Entry) -> None:
        del self._counted_on[entry]
        work, delay = entry.progress, self._state.now - entry.job.submit_time - entry.progress
        self._past_work += work
        self._past_delay += delay
        self._withdrawn[entry.job.id, entry.job.submit_time] = work, delay
        if len(self._withdrawn) > _REMEMBERED_JOBS:
            self._withdrawn.popitem(last=False)

    def balance(self) -> tuple[float, float]:
        """The seconds that may still be spent, overdraft included, and what that would be with a full reserve."""
        now, work, delay = self._state.now, self._past_work, self._past_delay
        for entry, sure in self._counted_on.items():
            ran = entry.ran(now)
            work += ran if ran > sure else sure
            delay += now - entry.job.submit_time - ran
        earned = self._state.delay_budget * work
        lately = earned * _MEMORY / max(now - self._opened, _MEMORY)
        return earned - delay + _OVERDRAFT * lately, (_RESERVE + _OVERDRAFT) * lately


class WaitLimitTuner:
    """θ is a slow part, found by Robbins-Monro steps on its logarithm, times the ease of the account.

    Ease is 1 with a full reserve and 0 when the overdraft is used up. It has to fall smoothly, so that small
    jobs stop waiting first: an account that is simply shut when empty sends the dearest jobs to the cloud too.
    """

    def __init__(self, start: float, least_step: float) -> None:
        self.ease = 0.0
        self._start, self._least_step = start, least_step
        self._drift, self._steps = 0.0, 0

    @property
    def theta(self) -> float:
        return self._start * math.exp(self._drift) * self.ease

    def save(self) -> dict[str, Any]:
        return {"ease": self.ease, "drift": self._drift, "steps": self._steps}

    def restore(self, saved: dict[str, float]) -> None:
        self.ease, self._drift, self._steps = saved["ease"], saved["drift"], int(saved["steps"])

    def observe(self, left: float, full: float) -> None:
        self.ease = min(max(left / full, 0.0), _MOST_EASE) if full else 0.0

    def step(self) -> None:
        """Towards the θ at which the reserve is just full."""
        self._steps += 1
        size = max(self._least_step, _FIRST_STEP / (1 + self._steps / _STEPS_TO_HALVE))
        error = math.log(max(self.ease, 1 / _MOST_EASE))
        self._drift = min(max(self._drift + size * error, -_MOST_DRIFT), _MOST_DRIFT)

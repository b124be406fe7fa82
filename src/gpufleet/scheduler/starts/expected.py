"""The expected starts of one scheduler's jobs. A replay and the service use it alike."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from heapq import heappop, heappush
from statistics import median
from typing import Any, NamedTuple

from gpufleet.model.reason import Cause
from gpufleet.model.units import MINUTE
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.starts.budget_waits import budget_starts
from gpufleet.scheduler.starts.calibration import Calibration, Situation, situation_of
from gpufleet.scheduler.starts.closed_nodes import needs_closed_nodes
from gpufleet.scheduler.starts.rough import RoughWait, RoughWaits
from gpufleet.scheduler.view import SchedulerView

_BURST = 30 * MINUTE  # waits that begin alike within this time are one example, or a job array would fill the memory
_FIRST_FOLLOW_UP, _FOLLOW_UP_GROWTH = 10 * MINUTE, 7
_JOBS_PER_SECOND = 2000  # what was read of a large fleet is reused, for a second for each so many jobs
_READ_AHEAD_FROM, _READ_AHEAD_BY = 20_000, 2.0  # jobs, and seconds


class StartRange(NamedTuple):
    earliest: float
    likeliest: float
    latest: float

    @classmethod
    def at(cls, time: float) -> "StartRange":
        return cls(time, time, time)


def fields_of(expected: StartRange | None) -> dict[str, Any]:
    """Under the names that answers give them."""
    names = "expected_start_earliest", "expected_start", "expected_start_latest"
    return dict(zip(names, expected or (None, None, None), strict=True))


class _Reading:
    """The fleet as it was at about one time, and what has been worked out from that."""

    def __init__(self, state: SchedulerView, now: float, kept_for: float) -> None:
        self.rough, self.until = RoughWaits(state, now), now + kept_for
        self.waits: dict[tuple[RoughWait, Situation], list[float]] = {}
        self.budget_starts: dict[RequestClass, dict[Entry, list[float]]] = {}


class ExpectedStarts:
    """The driver tells it when waits begin and end. It changes no decision."""

    def __init__(self, state: SchedulerView) -> None:
        self._state, self._calibration = state, Calibration()
        self._reading = _Reading(state, -math.inf, 0.0)
        self._burst = -math.inf
        self._taken: set[tuple[RequestClass, int, int, bool]] = set()  # the kinds of example, in this burst
        self._follow_ups: list[tuple[float, str]] = []

    def ranges(self, jobs: Iterable[str], now: float) -> dict[str, StartRange]:
        """Without those that are not in a queue, and those that cannot start until a closed node opens."""
        entries = [entry for entry in map(self._state.entries.get, jobs) if entry and _can_be_told(entry)]
        stuck = {shape: needs_closed_nodes(shape, self._state.ledger) for shape in {each.shape for each in entries}}
        reading = self._read(now) if entries else self._reading
        return {entry.job.id: self._range(entry, reading, now) for entry in entries if not stuck[entry.shape]}

    def _range(self, entry: Entry, reading: _Reading, now: float) -> StartRange:
        rough = reading.rough.of(entry)
        situation = situation_of(entry, rough, _waited(entry, now))
        if (key := (rough, situation)) not in reading.waits:
            reading.waits[key] = self._calibration.waits(situation, rough, now)
        shortest, likeliest, longest = reading.waits[key]
        if (renewal := self._renewal(entry, now)) is not None:
            times = [min(max(time, now), renewal) for time in self._budget_starts(entry, reading, now)] or [renewal]
            return StartRange(min(now + shortest, times[0]), median(times), times[-1] + longest)
        return StartRange(now + shortest, now + likeliest, now + longest)

    def _budget_starts(self, entry: Entry, reading: _Reading, now: float) -> list[float]:
        """Empty where nothing is known but that the period will end."""
        request_class = entry.request_class
        if request_class.reason and request_class.reason.cause is Cause.SPENDING_CAP:
            return []
        if request_class not in reading.budget_starts:
            reading.budget_starts[request_class] = budget_starts(self._state, request_class, now)
        return reading.budget_starts[request_class].get(entry, [])

    def _renewal(self, entry: Entry, now: float) -> float | None:
        """When the period ends, for a job that waits for a budget or the spending cap."""
        reason, ledger = entry.request_class.reason, self._state.ledger
        time = math.inf
        if reason and reason.cause is Cause.SPENDING_CAP:
            time = ledger.accounts.next_period(now)
        elif reason and reason.cause in (Cause.GPU_HOUR_BUDGET, Cause.MONEY_BUDGET):
            time = ledger.budgets.next_period(now, entry.job.team)
        return time if time < math.inf else None

    def read_ahead(self, queue: WaitQueue, now: float) -> None:
        """In a large fleet, read the queue before the last reading is too old, so that no question waits for that."""
        if len(self._state.entries) >= _READ_AHEAD_FROM and now >= self._reading.until - _READ_AHEAD_BY:
            self._reading.until = now
            self._read(now).rough.backlog(queue)

    def _read(self, now: float) -> _Reading:
        if now >= self._reading.until:
            self._state.estimator.advance(now)  # no pass may have run for hours
            self._reading = _Reading(self._state, now, len(self._state.entries) // _JOBS_PER_SECOND)
        return self._reading

    # Learning.

    def observe(self, joined: Iterable[Entry], now: float) -> None:
        """After a pass, with the jobs that have begun to wait. Some become examples, and again as they grow older."""
        if now // _BURST != self._burst:
            self._burst, self._taken = now // _BURST, set()
        entries, waiting, follow_ups = [*joined], self._calibration.waiting, self._follow_ups
        for entry in entries:  # so that under any policy it learns from the jobs that were submitted with it
            if entry.state is WAITING:
                self._state.estimator.watch(entry.job, None)
        while follow_ups and follow_ups[0][0] <= now:
            job = heappop(follow_ups)[1]
            if job in waiting and job in self._state.entries:
                entries.append(self._state.entries[job])
        chosen = [entry for entry in entries if _can_be_told(entry) and self._is_new_example(entry, now)]
        reading = self._read(now) if chosen else self._reading
        for entry in chosen:
            rough = reading.rough.of(entry)
            self._calibration.add(entry.job.id, situation_of(entry, rough, _waited(entry, now)), now, rough.at_limits)
            self._follow_up(entry, now)

    def end_wait(self, job: str, time: float, started: bool) -> None:
        self._calibration.end(job, time, started)

    def _is_new_example(self, entry: Entry, now: float) -> bool:
        place, age = bisect_left(entry.request_class.keys, entry.key), int(_waited(entry, now) // _FIRST_FOLLOW_UP)
        kind = entry.request_class, place.bit_length(), age.bit_length(), bool(entry.attempts)
        if kind in self._taken:
            return False
        self._taken.add(kind)
        return self._renewal(entry, now) is None and not needs_closed_nodes(entry.shape, self._state.ledger)

    def _follow_up(self, entry: Entry, seen: float) -> None:
        time = seen + max(_FIRST_FOLLOW_UP, _FOLLOW_UP_GROWTH * _waited(entry, seen))
        if time > self._state.now:
            heappush(self._follow_ups, (time, entry.job.id))

    @property
    def changes(self) -> int:
        """It rises whenever `save` would give something else."""
        return self._calibration.changes

    def save(self) -> Any:
        return self._calibration.save()

    def restore(self, saved: Any) -> None:
        """Call it once the scheduler has its jobs. How the wait of any other ended is not known."""
        calibration = self._calibration = Calibration()
        calibration.restore(saved)
        for job in [*calibration.waiting]:
            entry, seen = self._state.entries.get(job), calibration.last_seen(job)
            if entry and not entry.attempt:
                self._follow_up(entry, seen)
            else:
                calibration.end(job, entry.since if entry else seen, started=entry is not None)


def _can_be_told(entry: Entry) -> bool:
    """Nobody knows when an administrator will release a budget that a restore has held."""
    reason = entry.request_class.reason
    return entry.state is WAITING and not (reason and reason.cause is Cause.BUDGET_HELD)


def _waited(entry: Entry, now: float) -> float:
    return max(0.0, now - entry.job.submit_time - entry.progress)

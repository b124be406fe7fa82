"""Moves the clock from event to event, asks the pass, and carries out its decisions."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from random import Random

from gpufleet.formats.routes.stored import Cells, cells_of
from gpufleet.model.cloud import Quote
from gpufleet.model.decisions import (
    Blocked,
    Burst,
    Decision,
    Move,
    Preempt,
    Queued,
    Reject,
    Repartition,
    Speed,
    Start,
    WakeAt,
)
from gpufleet.model.events import Event, Finished, NodeChanged, Stopped, Submitted
from gpufleet.model.job import Job
from gpufleet.model.placement import Placement
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.wiring import Wired
from gpufleet.policy.scheduler import Scheduler
from gpufleet.replay.accuracy import QUANTILES, Guess
from gpufleet.replay.outages import NodeChange

Progress = Callable[[float], None]
"""Told from time to time what share of the work is done."""

_JOBS_BETWEEN_REPORTS = 2048
_JOBS_BETWEEN_GUESSES = 8
_CUT_SHORT = -1
_NO_LINE = -1  # of a job that waits for its machines to start


@dataclass(slots=True)
class Stay:
    """One unbroken run of a job. `end` is when it would finish, until it is cut short."""

    job: str
    number: int
    placement: Placement
    start: float
    end: float
    done: float  # seconds of work kept from earlier runs
    ticket: int  # of its entries in the heap of ends, the one that counts; none once it is cut short
    speed: float = 1.0
    slowdown: float = 0.0  # seconds by which speeds below 1 have lengthened it, up to `end`


@dataclass
class History:
    """What happened, as plain rows."""

    stays: list[Stay] = field(default_factory=list)
    waits: list[tuple[str, int, float, float]] = field(default_factory=list)  # job, line, from, until
    reasons: list[tuple[int, float, Reason]] = field(default_factory=list)  # line, time, reason
    stops: list[tuple[str, int, float, bool, float, Reason]] = field(default_factory=list)  # as in stops.csv
    speeds: list[tuple[str, int, float, float]] = field(default_factory=list)  # job, run, time, speed
    shares: list[tuple[str, int, float, int, int]] = field(default_factory=list)  # job, run, time, share, floor
    routes: list[tuple[str, int, Cells]] = field(default_factory=list)  # job, run, links
    rentals: list[tuple[Stay, Quote]] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    rejected: dict[str, Reason] = field(default_factory=dict)


class Replay:
    """`jobs` are in order of submission."""

    def __init__(
        self,
        scheduler: Scheduler,
        jobs: Sequence[Job],
        durations: Mapping[str, float],
        node_changes: Sequence[NodeChange] = (),
        checkpoint_interval: float = math.inf,
    ) -> None:
        self._node_changes = [(math.inf, 0, True), *reversed(node_changes)]
        self._checkpoint_interval = checkpoint_interval
        self._scheduler = scheduler
        self._jobs = jobs
        self._durations = durations
        self._restart_cost = scheduler.state.restart_cost
        self._history = History()
        self._ends: list[tuple[float, int, Stay]] = []
        self._latest: dict[str, Stay] = {}
        self._kept: dict[str, float] = {}  # the work done by jobs that are stopped
        self._waiting: dict[str, tuple[int, float]] = {}
        self._wake_at = math.inf
        self._tickets = count()
        self._spot_clouds: dict[str, str] = {}  # of the jobs that are going to be interrupted

    def run(self, progress: Progress | None = None) -> History:
        jobs, ends, latest, step = self._jobs, self._ends, self._latest, self._scheduler.step
        times = [job.submit_time for job in jobs] + [math.inf]
        state, node_changes = self._scheduler.state, self._node_changes
        unfinished = state.entries
        arrived, next_report = 0, _JOBS_BETWEEN_REPORTS
        while True:  # Python 3.11 never specialises a function that is called once and loops only on a condition
            if not unfinished and arrived == len(jobs):
                return self._history
            # A pass at the time when a stopped job would have ended would give its duration away.
            while ends and ends[0][1] != ends[0][2].ticket:
                heappop(ends)
            now = times[arrived]
            if ends and ends[0][0] < now:
                now = ends[0][0]
            if node_changes[-1][0] < now:
                now = node_changes[-1][0]
            if self._wake_at <= now:
                now, self._wake_at = self._wake_at, math.inf
                if now == math.inf:
                    raise RuntimeError(f"The policy left job {next(iter(unfinished))} waiting on an idle fleet.")

            events: list[Event] = []
            while ends and ends[0][0] == now:
                _, ticket, stay = heappop(ends)
                if ticket == stay.ticket:
                    if stay.end > now:
                        events.append(self._interrupt(stay, now))
                    else:
                        del latest[stay.job]
                        events.append(Finished(stay.job))
            while node_changes[-1][0] == now:
                events += self._change_node(*node_changes.pop())
            while times[arrived] == now:
                if state.learns and not arrived % _JOBS_BETWEEN_GUESSES:
                    self._note_guess(jobs[arrived])
                events.append(Submitted(jobs[arrived]))
                arrived += 1

            # Jobs stop at once here, so the pass hears of it at the same instant.
            while (decisions := step(now, events)) and (events := self._carry_out(decisions, now)):
                pass

            if progress and len(self._history.stays) >= next_report:
                next_report += _JOBS_BETWEEN_REPORTS
                progress((arrived - len(unfinished)) / len(jobs))

    def _carry_out(self, decisions: list[Decision], now: float) -> list[Event]:
        events: list[Event] = []
        for decision in decisions:
            if type(decision) is Start:
                self._start(decision.job, decision.placement, now)
            elif type(decision) is Queued:
                self._waiting[decision.job] = decision.line, now
            elif type(decision) is Blocked:
                self._history.reasons.append((decision.line, now, decision.reason))
            elif type(decision) is WakeAt:
                self._wake_at = decision.time
            elif type(decision) is Preempt or type(decision) is Move:
                events.append(self._stop(decision.job, now, decision.reason, moved=type(decision) is Move))
            elif type(decision) is Burst:
                self._rent(decision.job, decision.quote, now)
            elif type(decision) is Speed:
                self._change_speed(self._latest[decision.job], decision.speed, now)
            elif type(decision) is Repartition:
                run = self._latest[decision.job].number
                self._history.shares.append((decision.job, run, now, decision.share, decision.floor))
            elif type(decision) is Reject:
                self._history.rejected[decision.job] = decision.reason
        return events

    def _start(self, job: str, placement: Placement, now: float) -> None:
        history, left, ticket = self._history, self._durations[job], next(self._tickets)
        if job in self._kept:
            done, number = self._kept.pop(job), self._latest[job].number + 1
            stay = Stay(job, number, placement, now, now + self._restart_cost + left - done, done, ticket)
        else:
            stay = Stay(job, 0, placement, now, now + left, 0.0, ticket)
        if type(placement) is Wired:
            history.routes.append((job, stay.number, cells_of(placement.wiring)))
            stay.placement = tuple(placement)  # the flows of every run would fill the memory
        self._latest[job] = stay
        history.stays.append(stay)
        heappush(self._ends, (stay.end, ticket, stay))
        if (wait := self._waiting.pop(job, None)) and wait[1] < now:
            history.waits.append((job, *wait, now))

    def _rent(self, job: str, quote: Quote, now: float) -> None:
        history, up = self._history, now + quote.cloud.startup_time
        if (wait := self._waiting.pop(job, None)) and wait[1] < now:
            history.waits.append((job, *wait, now))
        self._waiting[job] = _NO_LINE, now
        self._start(job, (), up)
        stay = self._latest[job]
        history.rentals.append((stay, quote))
        if quote.spot:
            random = Random(f"spot {self._scheduler.state.seed} {job} {stay.number}")
            taken = up + round(random.expovariate(1 / quote.cloud.spot_lifetime), 3)
            if taken < stay.end:
                self._spot_clouds[job] = quote.cloud.name
                heappush(self._ends, (taken, stay.ticket, stay))

    def _interrupt(self, stay: Stay, now: float) -> Stopped:
        return self._stop(stay.job, now, Reason(Cause.INTERRUPTED, other=self._spot_clouds.pop(stay.job)))

    def _change_speed(self, stay: Stay, speed: float, now: float) -> None:
        if stay.ticket != _CUT_SHORT:
            later = self._working_time_left(stay, now) * (stay.speed / speed - 1)
            stay.end, stay.slowdown = max(now, stay.end + later), stay.slowdown + later
            stay.speed, stay.ticket = speed, next(self._tickets)
            heappush(self._ends, (stay.end, stay.ticket, stay))
            self._history.speeds.append((stay.job, stay.number, now, speed))

    def _working_time_left(self, stay: Stay, now: float) -> float:
        return stay.end - max(now, stay.start + (self._restart_cost if stay.number else 0.0))

    def _stop(self, job: str, now: float, reason: Reason, moved: bool = False) -> Stopped:
        stay, lost = self._latest[job], 0.0
        stay.slowdown -= self._working_time_left(stay, now) * (1 - stay.speed)
        worked = max(0.0, now - stay.start - (self._restart_cost if stay.number else 0.0) - stay.slowdown)
        if not self._scheduler.state.entries[job].job.checkpointable or reason.cause is Cause.PROBE_ENDED:
            lost = worked
        elif reason.cause in (Cause.NODE_FAILED, Cause.INTERRUPTED):
            lost = worked % self._checkpoint_interval
        self._kept[job] = min(stay.done + worked - lost, self._durations[job])
        stay.end, stay.ticket = now, _CUT_SHORT
        self._history.stops.append((job, stay.number, now, moved, lost, reason))
        return Stopped(job, lost)

    def _change_node(self, now: float, number: int, up: bool) -> list[Event]:
        node = self._scheduler.state.ledger.nodes[number]
        events: list[Event] = [NodeChanged(number, up)]
        for slot in () if up else node.slots:
            if (stay := self._latest.get(slot.job)) and stay.ticket != _CUT_SHORT and stay.placement:
                events.append(self._stop(slot.job, now, Reason(Cause.NODE_FAILED, other=node.spec.name)))
        return events

    def _note_guess(self, job: Job) -> None:
        forecast = self._scheduler.state.estimator.forecast(job)
        self._history.guesses.append((self._durations[job.id], *(forecast.remaining(0.0, q) for q in QUANTILES)))


@contextmanager
def rare_collections() -> Iterator[None]:
    """A replay keeps millions of small objects and makes next to no cycles, so scanning them is wasted time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(2_000_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

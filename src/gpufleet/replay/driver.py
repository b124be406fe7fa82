"""Moves the clock from event to event, asks the pass, and carries out its decisions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Final

from gpufleet.formats.routes.stored import Cells, cells_of
from gpufleet.formats.trace.failures import Failing
from gpufleet.model.allocation import Allocation
from gpufleet.model.attempt import Attempt
from gpufleet.model.cloud import Quote
from gpufleet.model.decisions import (
    Blocked,
    Burst,
    Decision,
    Move,
    Outcome,
    Preempt,
    Queued,
    Reject,
    Repartition,
    Rerouted,
    Speed,
    Start,
    WakeAt,
)
from gpufleet.model.events import Event, Finished, LinkChanged, NodeChanged, Stopped, Submitted
from gpufleet.model.job import Job
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.timers import Timers
from gpufleet.replay.accuracy import QUANTILES, Guess
from gpufleet.replay.outages import Change
from gpufleet.scheduler.features.learning import RunTimeLearning
from gpufleet.scheduler.scheduler import Scheduler

Progress = Callable[[float], None]
"""Told from time to time what share of the work is done."""

_JOBS_BETWEEN_REPORTS: Final = 64
_JOBS_BETWEEN_GUESSES: Final = 8
_NO_CLASS: Final = -1  # of a job that waits for its machines to start


@dataclass
class History:
    """What happened, as plain rows. `attempts` are those that began, and some may not have ended yet."""

    attempts: list[Attempt] = field(default_factory=list)
    waits: list[tuple[str, int, float, float]] = field(default_factory=list)  # job, request class, from, until
    reasons: list[tuple[int, float, Reason]] = field(default_factory=list)  # request class, time, reason
    stops: list[tuple[str, int, float, bool, float, Reason]] = field(default_factory=list)  # as in stops.csv
    speeds: list[tuple[str, int, float, float]] = field(default_factory=list)  # job, attempt, time, speed
    shares: list[tuple[str, int, float, int, int]] = field(default_factory=list)  # job, attempt, time, share, floor
    routes: list[tuple[str, int, Cells]] = field(default_factory=list)  # job, attempt, links
    reroutes: list[tuple[str, int, float, str, str, Cells]] = field(default_factory=list)  # as in reroutes.csv
    guesses: list[Guess] = field(default_factory=list)
    finished: list[str] = field(default_factory=list)
    rejected: dict[str, Reason] = field(default_factory=dict)


class Replay:
    """Runs in chunks, so that only the jobs and the history of one chunk need be held as objects.

    `durations` is the caller's to fill, and must have every job that is submitted and has not ended.
    """

    def __init__(self, scheduler: Scheduler, durations: dict[str, float], changes: Sequence[Change] = ()) -> None:
        self._changes: list[Change] = [(math.inf, 0, True), *reversed(changes)]
        self._scheduler, self._entries = scheduler, scheduler.state.entries
        self._durations = durations
        self._history = History()
        self._arrived = 0
        self._ends = Timers[tuple[float, int, str, bool]]()  # time, ticket, job, and whether it finishes then
        self._running: dict[str, int] = {}  # the ticket of each running job's rows in `_ends` that still count
        self._waiting: dict[str, tuple[int, float]] = {}
        self._wired: list[Attempt] = []
        self._cut: list[Rerouted] = []
        self._wake_at = math.inf
        self._tickets = 0

    def run(self, jobs: list[Job], until: float = math.inf, report: Callable[[int], None] | None = None) -> History:
        """Go on to just before `until`, or until every job has ended if that is infinite, and return what happened.

        `jobs` are those submitted in that time, in order. `report` is told from time to time how many have ended.
        """
        to_come, running = jobs[::-1], self._running
        step = self._scheduler.step  # looked up by name even in compiled code, so that tests can watch each pass
        history = self._history = History()
        unfinished, changes, attempts = self._entries, self._changes, history.attempts
        learns = self._scheduler.state.find(RunTimeLearning)
        next_report, next_change = _JOBS_BETWEEN_REPORTS, changes[-1][0]
        next_submit = to_come[-1].submit_time if to_come else until
        while True:  # Python 3.11 never specialises a function that is called once and loops only on a condition
            if not unfinished and next_submit == math.inf:
                return history
            now = min(min(next_submit, next_change), self._wake_at)
            if end := self._first_end_by(now):
                now = end[0]
            if now == until:
                if now == math.inf:
                    raise RuntimeError(f"The policy left job {next(iter(unfinished))} waiting on an idle fleet.")
                return history
            if now == self._wake_at:
                self._wake_at = math.inf

            events: list[Event] = []
            while end:
                _, _, job, finishes = end
                self._ends.drop_first()
                if finishes:
                    del running[job]
                    history.finished.append(job)
                    events.append(Finished(job))
                else:
                    events.append(self._interrupt(job, now))
                end = self._first_end_by(now)
            while next_change == now:
                events += self._change(*changes.pop())
                next_change = changes[-1][0]
            while next_submit == now:
                if learns and not self._arrived % _JOBS_BETWEEN_GUESSES:
                    self._note_guess(to_come[-1])
                events.append(Submitted(to_come.pop()))
                self._arrived += 1
                next_submit = to_come[-1].submit_time if to_come else until

            # Jobs stop at once here, so the pass hears of it at the same instant.
            while (decisions := step(now, events)) and (events := self._carry_out(decisions, now)):
                pass

            if report and len(attempts) >= next_report:
                next_report += _JOBS_BETWEEN_REPORTS
                report(self._arrived - len(unfinished))

    def _first_end_by(self, time: float) -> tuple[float, int, str, bool] | None:
        """A pass at the time when a stopped job would have ended would give its duration away."""
        while (end := self._ends.first_by(time)) and end[1] != self._running.get(end[2]):
            self._ends.drop_first()
        return end

    def _carry_out(self, decisions: list[Decision], now: float) -> list[Event]:
        events: list[Event] = []
        for decision in decisions:
            if type(decision) is Start:
                self._start(decision.job)
            elif type(decision) is Queued:
                if (wait := self._waiting.get(decision.job)) and wait[1] < now:
                    self._history.waits.append((decision.job, *wait, now))
                self._waiting[decision.job] = decision.request_class, now
            elif type(decision) is Blocked:
                self._history.reasons.append((decision.request_class, now, decision.reason))
            elif type(decision) is WakeAt:
                self._wake_at = decision.time
            elif type(decision) is Preempt or type(decision) is Move:
                events.append(self._stop(decision.job, now, decision.reason, moved=type(decision) is Move))
            elif type(decision) is Burst:
                self._rent(decision.job, decision.quote, now)
            elif type(decision) is Speed and decision.job in self._running:
                attempt = self._attempt(decision.job)
                self._expect_end(attempt, now)
                self._history.speeds.append((attempt.job, attempt.number, now, decision.speed))
            elif type(decision) is Repartition:
                number = self._attempt(decision.job).number
                self._history.shares.append((decision.job, number, now, decision.to.share, decision.to.floor))
            elif type(decision) is Reject:
                self._history.rejected[decision.job] = decision.reason
            elif type(decision) is Rerouted:
                self._note_reroute(decision, now)
        while self._cut:
            if (cut := self._cut.pop()).job in self._running:  # unless the same pass has stopped it
                events.append(self._stop(cut.job, now, Reason(Cause.LINK_FAILED, other=cut.part)))
        return events

    def _note_reroute(self, decision: Rerouted, now: float) -> None:
        attempt = self._attempt(decision.job)
        cells = cells_of(wiring) if (wiring := attempt.allocation.wiring) else Cells("", "", "", "")
        self._history.reroutes.append((attempt.job, attempt.number, now, decision.part, decision.outcome.value, cells))
        if decision.outcome is Outcome.CUT:
            self._cut.append(decision)

    def _attempt(self, job: str) -> Attempt:
        attempt = self._entries[job].attempt
        assert attempt
        return attempt

    def _start(self, job: str) -> None:
        history, attempt = self._history, self._entries[job].attempt
        assert attempt
        history.attempts.append(attempt)
        self._expect_end(attempt, attempt.start)
        if self._scheduler.state.speeds:
            history.speeds.append((job, attempt.number, attempt.start, attempt.type_speed))
        if job in self._waiting and (wait := self._waiting.pop(job))[1] < attempt.start:
            history.waits.append((job, *wait, attempt.start))
        if wiring := attempt.allocation.wiring:
            history.routes.append((job, attempt.number, cells_of(wiring)))
            self._drop_old_wiring()
            self._wired.append(attempt)

    def _expect_end(self, attempt: Attempt, now: float) -> None:
        end = attempt.time_of(self._durations[attempt.job])
        ticket = self._running[attempt.job] = self._tickets = self._tickets + 1
        self._ends.add((end if end > now else now, ticket, attempt.job, True))

    def _drop_old_wiring(self) -> None:
        """The flows of every attempt would fill the memory."""
        for attempt in self._wired:
            if attempt.end < math.inf:
                attempt.allocation = Allocation(attempt.allocation.tasks)
        self._wired = [attempt for attempt in self._wired if attempt.allocation.wiring]

    def _rent(self, job: str, quote: Quote, now: float) -> None:
        if (wait := self._waiting.pop(job, None)) and wait[1] < now:
            self._history.waits.append((job, *wait, now))
        self._waiting[job] = _NO_CLASS, now
        self._start(job)
        if quote.spot:
            attempt = self._attempt(job)
            random = Random(f"spot {self._scheduler.state.seed} {job} {attempt.number}")
            taken = attempt.start + round(random.expovariate(1 / quote.cloud.spot_lifetime), 3)
            if taken < attempt.time_of(self._durations[job]):
                self._ends.add((taken, self._running[job], job, False))

    def _interrupt(self, job: str, now: float) -> Stopped:
        rental = self._attempt(job).allocation.rental
        assert rental
        return self._stop(job, now, Reason(Cause.INTERRUPTED, other=rental.quote.cloud.name))

    def _stop(self, job: str, now: float, reason: Reason, moved: bool = False) -> Stopped:
        attempt, spec = self._attempt(job), self._entries[job].job
        if reason.cause in (Cause.NODE_FAILED, Cause.LINK_FAILED, Cause.INTERRUPTED):
            lost = attempt.unsaved_work(spec, now)
        elif reason.cause is Cause.PROBE_ENDED and not spec.periodic:
            lost = attempt.work_done(now)
        else:
            lost = attempt.lost_by_stop(spec, now)
        del self._running[job]
        self._history.stops.append((job, attempt.number, now, moved, lost, reason))
        return Stopped(job, lost)

    def _change(self, now: float, what: Failing, up: bool) -> list[Event]:
        return self._change_node(now, what, up) if isinstance(what, int) else [LinkChanged(*what, up)]

    def _change_node(self, now: float, number: int, up: bool) -> list[Event]:
        node = self._scheduler.state.ledger.nodes[number]
        events: list[Event] = [NodeChanged(number, up)]
        for task in () if up else node.tasks:
            if task.job in self._running and self._attempt(task.job).allocation.tasks:
                events.append(self._stop(task.job, now, Reason(Cause.NODE_FAILED, other=node.spec.name)))
        return events

    def _note_guess(self, job: Job) -> None:
        forecast = self._scheduler.state.estimator.forecast(job)
        self._history.guesses.append((self._durations[job.id], *[forecast.remaining(0.0, q) for q in QUANTILES]))

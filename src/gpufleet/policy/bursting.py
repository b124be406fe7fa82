"""The part of the pass that rents. The stage says when a job has waited enough; the rules of renting are here."""

import math
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from gpufleet.model.accounts import Rental
from gpufleet.model.cloud import Quote
from gpufleet.model.decisions import Burst, Renew
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import DAY, GPU, HOUR, MINUTE
from gpufleet.policy.market import Market
from gpufleet.policy.plan import Plan
from gpufleet.policy.queue import GONE, RUNNING, WAITING, Entry, Line
from gpufleet.policy.stage import Rent

if TYPE_CHECKING:
    from gpufleet.policy.state import State

_VAIN_SPOT_RUNS = 2  # after this many interruptions in a row that kept no progress, a job pays the full price
_PROGRESS = 1e-3  # seconds; less is rounding


class Bursting:
    def __init__(self, state: "State", stage: Rent) -> None:
        self.market = Market(state.fleet)
        self.away: dict[Entry, None] = {}  # the jobs in a cloud
        self._state, self._stage, self._accounts = state, stage, state.ledger.accounts
        self._alarms: list[tuple[float, int, Entry]] = []
        self._alarm_of: dict[Entry, float] = {}
        self._refused: dict[Entry, None] = {}  # their time has come, but the clouds are full or the money is gone
        self._retry_at = math.inf
        self._vain_runs: dict[Entry, int] = {}

    def decide(self, walked: bool) -> None:
        """Called once the queues have been walked, so that owned GPUs come first."""
        state, stage = self._state, self._stage
        asked: Iterable[Entry] = state.joined
        if stage.revise():
            asked = [entry for entry in state.entries.values() if entry.status is WAITING]
        if self._retry_at <= state.now:
            asked, self._refused, self._retry_at = [*self._refused, *asked], {}, math.inf
        for entry in asked:
            if entry.status is WAITING and entry not in self._refused:
                self._consider(entry)
        reviewed = False
        while self._alarms and self._alarms[0][0] <= state.now:
            time, _, entry = heappop(self._alarms)
            if self._alarm_of.get(entry) == time:
                del self._alarm_of[entry]
                if entry.status is WAITING:
                    self._consider(entry)
                elif entry.status is RUNNING:
                    self._review(entry)
                    reviewed = True
        if self.away and (walked or reviewed):
            self._bring_home()

    def next_wake(self) -> float:
        alarms = self._alarms
        while alarms and self._alarm_of.get(alarms[0][2]) != alarms[0][0]:
            heappop(alarms)
        time = min(alarms[0][0], self._stage.revise_at) if alarms else math.inf
        return min(time, self._retry_at) if self._refused else time

    def is_open_to(self, entry: Entry) -> bool:
        """Whether this waiting job could go to a cloud, as far as is known."""
        return entry not in self._refused and bool(self.market.quotes(entry.job))

    def patience(self, entry: Entry) -> float:
        """The delay beyond which this job had better rent."""
        return self._stage.patience(entry) if self.is_open_to(entry) else math.inf

    def spares(self, entry: Entry) -> bool:
        """Whether this job should go to a cloud sooner than delay another."""
        return not self._stage.may_delay and self.is_open_to(entry)

    def forget(self, entry: Entry) -> None:
        """The job no longer waits."""
        self._alarm_of.pop(entry, None)
        self._refused.pop(entry, None)

    def note_interruption(self, entry: Entry, gained: float) -> None:
        """The job lost its machines, with `gained` seconds more work kept than when it got them."""
        self._vain_runs[entry] = self._vain_runs.get(entry, 0) + 1 if gained < _PROGRESS else 0

    def adopt(self, entry: Entry, rental: Rental, since: float) -> None:
        """The job was in a cloud before the pass's time."""
        self._accounts.rented[rental.quote.cloud.name] += rental.quote.gpus
        entry.rental, self.away[entry] = rental, None
        self._state.run(entry, (), since)
        self._arm(entry)

    def keep(self, entry: Entry) -> None:
        """The job could not be stopped, so it is looked at again a little later."""
        self._set_alarm(entry, self._state.now + MINUTE)

    def set_up(self, cloud: str, up: bool) -> None:
        if up:
            self._accounts.down.discard(cloud)
            self._retry_at = self._state.now
        else:
            self._accounts.down.add(cloud)

    def give_back(self, entry: Entry) -> None:
        assert entry.rental
        self._accounts.close(entry.rental, self._state.now)
        if entry.status is GONE:
            self._vain_runs.pop(entry, None)
        del self.away[entry]
        self.forget(entry)
        entry.rental = None
        if self._refused:
            self._retry_at = self._state.now

    def _consider(self, entry: Entry) -> None:
        state = self._state
        if not self.market.quotes(entry.job):
            return
        time = self._stage.leave_at(entry) if entry.shape.options else state.now
        if time > state.now:
            self._set_alarm(entry, time)
        elif placement := state.unreserved_fit(entry):  # the walk may have stopped short of it
            state.start(entry, placement)
        elif refusal := self._rent(entry):
            self._alarm_of.pop(entry, None)
            self._refused[entry] = None
            self._retry_at = min(self._retry_at, self._accounts.next_period(state.now))
            if not entry.shape.options:
                state.say(entry.line, refusal)
        else:
            state.dirty[entry.line.queue] = None  # it may have held others up
            self._arm(entry)

    def _rent(self, entry: Entry) -> Reason | None:
        """Send the job to the best cloud that can be had, or say why there is none."""
        state, job = self._state, entry.job
        quotes = self.market.quotes(job)
        if self._vain_runs.get(entry, 0) >= _VAIN_SPOT_RUNS:
            quotes = [quote for quote in quotes if not quote.spot]
        cause = Cause.CLOUD_FULL
        for quote in filter(self._accounts.has_room, self._stage.prefer(entry, quotes)):
            seconds = self.market.commitment(job, quote, entry.progress, state.restart_cost if entry.runs else 0.0)
            terms = max(seconds, self._fixed_term(entry, quote)), seconds
            if rental := next(filter(None, (self._accounts.open(quote, state.now, term) for term in terms)), None):
                entry.line.queue.remove(entry)
                entry.rental, entry.review_at, self.away[entry] = rental, math.inf, None
                state.run(entry, (), state.now + quote.cloud.startup_time)
                state.decisions.append(Burst(job.id, quote))
                return None
            cause = Cause.SPENDING_CAP
        return Reason(cause, job.request.gpus / GPU)

    def _fixed_term(self, entry: Entry, quote: Quote) -> float:
        """The seconds to commit for a job that has no time limit and whose lease cannot be renewed.

        It takes up to half of the money that is left, so that it is seldom stopped and others can still rent.
        The upper limit doubles with each run, so that a job that cannot checkpoint finishes in the end.
        """
        job, cap = entry.job, self._accounts.cap
        if job.extendable or cap is None or (job.time_limit or 0.0) > entry.progress:
            return 0.0
        left = cap.amount - self._accounts.charged[int(self._state.now // cap.period)]
        longest = DAY * 2.0 ** min(entry.runs, 10)
        return min(left / 2 / quote.hourly * HOUR, longest) if quote.hourly else longest

    def _review(self, entry: Entry) -> None:
        state, rental, cap = self._state, entry.rental, self._accounts.cap
        assert rental
        may_recall = entry.job.restartable and entry.shape.options and entry.since < state.now
        reason = self._stage.recall(entry) if may_recall else None
        if not reason and cap and rental.paid_until - entry.job.grace <= state.now:
            if entry.job.extendable and self._accounts.renew(rental, cap.lease):
                state.decisions.append(Renew(entry.job.id, rental.paid_until))
            else:
                reason = Reason(Cause.LEASE_ENDED)
        if reason:
            state.promises.commit(Plan({entry: reason}, {}))
        else:
            self._arm(entry)

    def _bring_home(self) -> None:
        state, failed = self._state, set[Line]()
        for entry in self._stage.homeward(self.away):
            if entry.status is RUNNING and entry.since < state.now and entry.line not in failed:
                if placement := state.unreserved_fit(entry):
                    state.promises.commit(Plan({entry: Reason(Cause.CAME_HOME)}, {entry: placement}))
                else:
                    failed.add(entry.line)

    def _arm(self, entry: Entry) -> None:
        assert entry.rental
        recall_at = self._stage.recall_at(entry)
        renew_at = entry.rental.paid_until - entry.job.grace
        self._set_alarm(entry, min(renew_at, recall_at if recall_at > self._state.now else math.inf))

    def _set_alarm(self, entry: Entry, time: float) -> None:
        if self._alarm_of.get(entry) != time:
            self._alarm_of[entry] = time
            heappush(self._alarms, (time, entry.serial, entry))

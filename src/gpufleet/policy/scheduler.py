"""The scheduling pass: events and the time go in, decisions come out."""

import math
from collections.abc import Iterable

from gpufleet.model.decisions import Blocked, Decision, Queued, Reject, WakeAt
from gpufleet.model.events import Cancelled, Event, Finished, Found, NodeChanged, Stopped, Submitted
from gpufleet.model.fleet import Fleet
from gpufleet.model.reason import Cause, Reason
from gpufleet.policy.catalog import Routing
from gpufleet.policy.diagnose import why_not_now
from gpufleet.policy.queue import PROMISED, RUNNING, WAITING, Entry, Line, Queue
from gpufleet.policy.stage import BLOCKED, PASSED_OVER, STARTED, Outcome
from gpufleet.policy.state import Stages, State


class Scheduler:
    """One policy on one fleet. It has no clock and does no I/O: a driver calls `step` and acts on the result."""

    def __init__(
        self, fleet: Fleet, stages: Stages, routing: Routing = "any", restart_cost: float = 60.0, seed: int = 0
    ) -> None:
        self.state = State(fleet, stages, routing, restart_cost, seed)
        self._stages = stages
        self._wake_at = math.inf

    def step(self, now: float, events: Iterable[Event] = ()) -> list[Decision]:
        state = self.state
        state.now = now
        decisions = state.decisions = []

        # 1. Take in what has happened.
        for event in events:
            self._take(event)
        # 2. Start the jobs whose room has been cleared.
        if state.plans:
            state.keep_promises()
        # 3. Rank again the jobs that have aged.
        if state.reviews:
            state.review_due()
        # 4. Walk each queue in which something changed.
        queues, state.dirty = state.dirty, {}
        for queue in queues:
            if queue.heads:
                self._serve(queue)
        # 5. Say who is left waiting, and when to look again.
        if state.joined:
            for entry in state.joined:
                if entry.status is WAITING or entry.status is PROMISED:
                    decisions.append(Queued(entry.job.id, entry.line.id))
            state.joined.clear()
        if state.reviews and (time := state.next_review()) != self._wake_at:
            self._wake_at = time
            decisions.append(WakeAt(time))
        return decisions

    def reason(self, job: str) -> Reason | None:
        """Why this job waits, or None if it does not."""
        entry = self.state.entries[job]
        if entry.status is WAITING:
            return entry.line.reason
        return None if entry.status is RUNNING else Reason(Cause.DRAINING)

    def _take(self, event: Event) -> None:
        state = self.state
        if type(event) is Submitted:
            line = state.catalog.line_for(event.job)
            if isinstance(line, Line):
                state.enqueue(state.admit(event.job, line))
            else:
                state.decisions.append(Reject(event.job.id, line))
        elif type(event) is Finished:
            state.finish(state.entries[event.job])
        elif type(event) is Cancelled:
            state.forget(state.entries[event.job])
        elif type(event) is Stopped:
            state.stop(state.entries[event.job], event.lost)
        elif type(event) is NodeChanged:
            state.set_up(event.node, event.up)
        elif type(event) is Found:
            queue = state.catalog.queue_of[state.ledger.cluster_of(event.placement)]
            line = state.catalog.line_for(event.job)
            if not isinstance(line, Line) or line.queue is not queue:
                line = state.catalog.line_to_nowhere(event.job, queue)
            state.ledger.book(event.placement)
            state.run(state.admit(event.job, line), event.placement, event.since)

    def _serve(self, queue: Queue) -> None:
        if self._stages.reserve:
            self._stages.reserve.begin(queue)
        blocker = self._stages.walk.walk(queue, self._attempt)
        if blocker and len(queue.not_behind) > 1:
            behind = Reason(Cause.BEHIND, other=blocker.job.id)
            for line in queue.not_behind:
                if line.keys and line is not blocker.line:
                    self._say(line, behind)
            queue.not_behind = {blocker.line: None}

    def _attempt(self, entry: Entry) -> Outcome:
        """Start the job if it fits; else make room for it; else reserve for it and say why it waits."""
        state, line, reserve = self.state, entry.line, self._stages.reserve
        epoch = line.queue.epoch
        if line.stuck_at != epoch:
            offer = state.offer(entry)
            if offer and reserve and (held := reserve.barred(entry)):
                offer = state.offer(entry, held[0])
                if offer is None:
                    self._say(line, held[1])
                    return PASSED_OVER
            if offer:
                state.start(entry, offer[1])
                return STARTED

        room = self._stages.room
        if room and line.searched != (epoch, entry.key):
            if plan := room.plan(entry):
                state.commit(plan)
                return STARTED
            line.searched = epoch, entry.key

        if reserve:
            reserve.consider(entry)
        if line.stuck_at != epoch:
            line.stuck_at, line.diagnosis = epoch, why_not_now(entry.shape, state.ledger)
        self._say(line, line.diagnosis)
        return BLOCKED

    def _say(self, line: Line, reason: Reason) -> None:
        if line.reason is None or line.reason.cause is not reason.cause:
            line.reason = reason
            line.queue.not_behind[line] = None
            self.state.decisions.append(Blocked(line.id, reason))

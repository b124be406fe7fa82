"""Every change of a job's state, with what it does to the ledger and the queues, and which hooks hear of it."""

from gpufleet.model.allocation import NOTHING, Allocation
from gpufleet.model.attempt import Attempt
from gpufleet.model.decisions import Decision, Move, Preempt, Speed, Start
from gpufleet.model.job import Job
from gpufleet.model.reason import Reason
from gpufleet.scheduler.hooks import Hooks
from gpufleet.scheduler.jobs import states
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import EXPIRED, Entry, RequestClass
from gpufleet.scheduler.jobs.states import RUNNING, WAITING
from gpufleet.scheduler.view import SchedulerView
from gpufleet.scheduler.wait_queues import WaitQueues


class JobLifecycle:
    def __init__(self, state: SchedulerView, queues: WaitQueues, hooks: Hooks, decisions: list[Decision]) -> None:
        self._state, self._ledger, self._queues = state, state.ledger, queues
        self._hooks, self._decisions = hooks, decisions
        self._arrivals = 0

    def admit(self, job: Job, request_class: RequestClass) -> Entry:
        """The caller goes on to put it in its queue, or to `begin_attempt`."""
        entry = self._state.entries[job.id] = Entry(job, request_class, self._arrivals)
        self._arrivals += 1
        if self._hooks.on_arrive:
            self._hooks.on_arrive(entry)
        return entry

    def readmit(self, entry: Entry, job: Job, request_class: RequestClass) -> None:
        """As `admit`, for a job that is here already. It gives up what it holds, and does not arrive a second time."""
        if entry.nomination:
            self.cancel_nomination(entry)
        if entry.attempt:
            self.stop(entry, 0.0)
        self.update(entry, job, request_class)
        request_class.queue.remove(entry)

    def start(self, entry: Entry, allocation: Allocation) -> None:
        """Start a waiting job on free nodes: now, or once its links have been set up."""
        now = self._state.now
        if allocation.wiring and allocation.wiring.setup:
            self.nominate(entry, allocation)
            self._state.plans.append(PreemptionPlan({}, {entry: allocation}, now + allocation.wiring.setup))
            return
        entry.request_class.queue.remove(entry)
        self._ledger.book(allocation)
        self.begin_attempt(entry, allocation, now)
        self._decisions.append(Start(entry.job.id, allocation))

    def begin_attempt(self, entry: Entry, allocation: Allocation, start: float) -> None:
        """The job is in no queue, and the allocation is in the ledger already."""
        entry.state = states.START[entry.state]
        entry.attempt = Attempt(
            entry.job.id, entry.attempts, allocation, start, entry.progress, self._state.restart_cost
        )
        entry.allocation, entry.nomination, entry.since = allocation, None, start
        entry.attempts += 1
        entry.notes_until = EXPIRED
        if self._hooks.on_start:
            self._hooks.on_start(entry)

    def set_speed(self, entry: Entry, relative: float) -> None:
        """Against having its links and its GPUs to itself."""
        if entry.attempt and (speed := relative * entry.attempt.type_speed) != entry.attempt.speed:
            entry.attempt.set_speed(self._state.now, speed)
            entry.notes_until = EXPIRED
            self._decisions.append(Speed(entry.job.id, speed))
            if self._hooks.on_speed:
                self._hooks.on_speed(entry)

    def preempt(self, entry: Entry, reason: Reason, to: Allocation | None) -> None:
        """Tell a running job to stop. If it is to move, the caller goes on to `nominate` it."""
        entry.state = states.PREEMPT[entry.state]
        entry.stopped_for = reason.cause
        self._decisions.append(Move(entry.job.id, to, reason) if to else Preempt(entry.job.id, reason))
        if not to:
            self._revoke(entry)

    def keep_running(self, entry: Entry) -> None:
        entry.state = states.KEEP_RUNNING[entry.state]
        if self._hooks.on_stop_failed:
            self._hooks.on_stop_failed(entry)

    def nominate(self, entry: Entry, allocation: Allocation) -> None:
        """Book the nodes on top of whoever is still there, so that nobody else can take them."""
        if entry.state is WAITING:
            entry.request_class.queue.remove(entry)
        entry.state, entry.nomination = states.NOMINATE[entry.state], allocation
        self._ledger.book(allocation)
        if self._hooks.on_nominate:
            self._hooks.on_nominate(entry)

    def cancel_nomination(self, entry: Entry) -> None:
        entry.state = states.CANCEL_NOMINATION[entry.state]
        self._release_nomination(entry)
        if entry.state is WAITING:
            self._queues.join(entry, announce=False)

    def stop(self, entry: Entry, lost: float) -> None:
        """The job has left its nodes unfinished."""
        assert entry.attempt
        entry.progress = entry.attempt.close(self._state.now, lost)
        if entry.state is RUNNING and self._hooks.on_interrupt:
            self._hooks.on_interrupt(entry)
        entry.state = states.LEAVE_NODES[entry.state]
        self._release_attempt(entry)
        entry.since = self._state.now
        if entry.state is WAITING:
            self._queues.join(entry)
        else:
            self._queues.joined.append(entry)

    def end(self, entry: Entry, finished: bool) -> None:
        if entry.attempt:
            entry.progress = entry.attempt.close(self._state.now)
        if finished and self._hooks.on_finish:
            self._hooks.on_finish(entry)
        del self._state.entries[entry.job.id]
        if entry.state is WAITING:
            entry.request_class.queue.remove(entry)
            self._queues.changed[entry.request_class.queue] = None
        entry.state = states.END[entry.state]
        if entry.nomination:
            self._release_nomination(entry)
        if entry.attempt:
            self._release_attempt(entry)
        if self._hooks.on_end:
            self._hooks.on_end(entry)
        entry.drop_key()

    def update(self, entry: Entry, job: Job, request_class: RequestClass) -> None:
        if entry.nomination and request_class is not entry.request_class:
            self.cancel_nomination(entry)
        if entry.state is WAITING:
            entry.request_class.queue.remove(entry)
        if (job.checkpointable, job.preemptible) != (entry.job.checkpointable, entry.job.preemptible):
            self._queues.retry(request_class.queue)
        entry.job, entry.request_class, entry.shape = job, request_class, request_class.shape
        if self._hooks.on_update:
            self._hooks.on_update(entry)
        if entry.state is WAITING:
            self._queues.join(entry)

    def _release_nomination(self, entry: Entry) -> None:
        assert entry.nomination
        self._ledger.release(entry.nomination)
        self._queues.retry(entry.request_class.queue)
        entry.nomination = None
        self._revoke(entry)
        for plan in self._state.plans:
            plan.starts.pop(entry, None)

    def _release_attempt(self, entry: Entry) -> None:
        if rental := entry.allocation.rental:
            self._ledger.accounts.close(rental, self._state.now)
        else:
            self._ledger.book(entry.allocation, -1)
            self._queues.retry(entry.request_class.queue)
        if self._hooks.on_leave:
            self._hooks.on_leave(entry)
        entry.attempt, entry.allocation, entry.notes_until = None, NOTHING, EXPIRED
        if self._hooks.on_revoke and not entry.nomination:
            self._hooks.on_revoke(entry)
        if self._state.plans:
            for plan in self._state.plans:
                plan.leaving.pop(entry, None)

    def _revoke(self, entry: Entry) -> None:
        if self._hooks.on_revoke:
            self._hooks.on_revoke(entry)

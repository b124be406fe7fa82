"""The events that the scheduler has yet to be given."""

import math
from collections.abc import Callable, Iterator

from gpufleet.controller.records import JobRecord, Run
from gpufleet.controller.state.node_index import NodeIndex
from gpufleet.controller.state.work_queue import WorkQueue
from gpufleet.model.decisions import Decision
from gpufleet.model.events import Adopted, Cancelled, Event, Saved
from gpufleet.model.job import Job
from gpufleet.scheduler.scheduler import Scheduler


class EventBuffer:
    """It is true while the scheduler needs a pass."""

    def __init__(self, scheduler: Scheduler, nodes: NodeIndex, queue: WorkQueue) -> None:
        self._scheduler, self._nodes, self._queue = scheduler, nodes, queue
        self._events: list[tuple[Event, JobRecord | None]] = []
        self._to_adopt: dict[JobRecord, None] = {}
        self._needs_pass = False

    def __bool__(self) -> bool:
        return self._needs_pass

    def add(self, event: Event, about: JobRecord | None = None) -> None:
        """An event `about` a job is dropped if the scheduler has rejected that job in the meantime."""
        self._events.append((event, about))
        self._needs_pass = True

    def withdraw(self, record: JobRecord) -> None:
        """Take the job out of the scheduler, if it is there."""
        if record.scheduled_as:
            self.add(Cancelled(record.id), about=record)
            record.scheduled_as = None

    def adopt(self, record: JobRecord) -> None:
        """Book the job's run as it is reported, in place of whatever the job holds."""
        self._to_adopt[record] = None
        self._needs_pass = True

    def apply(self, now: float) -> None:
        """Bring the ledger up to date, without a pass."""
        self._scheduler.apply(now, self._take_events())

    def step(self, now: float, constrained: Callable[[JobRecord], Job]) -> list[Decision]:
        if self._to_adopt:
            self.apply(now)  # devices are chosen once the jobs that have left are off the ledger
            if (unbooked := self._add_adoptions(constrained)) and self._scheduler.state.ledger.budgets:
                self._keep_commitments(unbooked, now)
        self._needs_pass = False
        return self._scheduler.step(now, self._take_events())

    def _take_events(self) -> Iterator[Event]:
        events, self._events = self._events, []
        for event, about in events:
            if about is None or about.id in self._scheduler.state.entries:
                yield event
            else:
                about.scheduled_as = None
                self._queue.add(about)

    def _add_adoptions(self, constrained: Callable[[JobRecord], Job]) -> list[tuple[Job, Run]]:
        """Returns the jobs whose nodes are gone."""
        state, runs = self._scheduler.state, [(each, each.run) for each in self._to_adopt if each.run]
        self._to_adopt, unbooked = {}, []
        runs.sort(key=lambda each: not any(task.devices for task in each[1].tasks))  # named devices are taken first
        nominations = [allocation for plan in state.plans for allocation in plan.starts.values()]
        nominated = {(task.node, device) for each in nominations for task in each.tasks for device in task.devices}
        with state.ledger.trial():
            # A nomination can be cancelled. A job that gave way to it would then overlap another, and leave a GPU
            # looking free that is not.
            for allocation in nominations:
                state.ledger.release(allocation)
            for record, _ in runs:
                if entry := state.entries.get(record.id):
                    state.ledger.release(entry.allocation)
            for record, run in runs:
                exact = bool(run.share or (record.report and record.report.exact_devices))
                allocation = self._nodes.book(job := constrained(record), record.cluster, run, nominated, exact)
                if allocation.tasks or allocation.rental:
                    record.scheduled_as, record.rejected = job, None
                    deadline = run.deadline if run.deadline < math.inf else None
                    self.add(Adopted(job, allocation, run.since, record.runs - 1, record.progress, run.share, deadline))
                    if run.saved_at:
                        self.add(Saved(record.id, run.saved_at), about=record)
                else:
                    self.withdraw(record)
                    unbooked.append((job, run))
        return unbooked

    def _keep_commitments(self, jobs: list[tuple[Job, Run]], now: float) -> None:
        """These may well be running, as in a cluster that has not answered since the service started."""
        budgets = self._scheduler.state.ledger.budgets
        for job, _ in jobs:
            budgets.close(job.id, None)
        self.apply(now)
        dearest = max((price for _, price in budgets.prices.given), default=0.0)
        for job, run in jobs:
            charge = budgets.first_charge(job, run.since, dearest)
            until = run.deadline if run.deadline < math.inf else max(charge.until, now)
            budgets.commit((job.id, False), charge.ending(until))

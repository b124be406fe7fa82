"""The tree of queues: who may start, and who may stop whom.

A queue is guaranteed its quota and may borrow idle GPUs up to its limit. A team that the fleet does not
list has no guarantee, so it always borrows. A job counts against its queue, and every queue above it, from
the moment that it is given nodes until it is told to stop: a waiting job uses no quota.
"""

from collections import Counter
from collections.abc import Iterable

from gpufleet.ledger.transaction import Transaction
from gpufleet.model.fleet import Queue
from gpufleet.model.job import Job
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU


class Quotas:
    def __init__(self, queues: Iterable[Queue], transaction: Transaction) -> None:
        self._transaction = transaction
        self._charged: dict[str, Job] = {}
        self.set_queues(queues)

    def set_queues(self, queues: Iterable[Queue]) -> None:
        self.queues = {queue.name: queue for queue in queues}
        self._paths: dict[str, tuple[Queue, ...]] = {}
        self.held: Counter[str] = Counter()
        for job in self._charged.values():
            self._add(job, job.request.gpus)

    def path(self, team: str) -> tuple[Queue, ...]:
        """From the top of the tree down to this team's queue."""
        if team not in self._paths:
            queue = self.queues.get(team) or Queue(team)
            self._paths[team] = (*self.path(queue.parent), queue) if queue.parent else (queue,)
        return self._paths[team]

    def set_charged(self, job: Job, charged: bool) -> None:
        """Count the job against its queues, or no longer. Saying the same twice changes nothing."""
        if charged == (job.id in self._charged):
            return
        job = self._charged.setdefault(job.id, job) if charged else self._charged.pop(job.id)
        self._add(job, job.request.gpus if charged else -job.request.gpus)
        if self._transaction.undo is not None:
            self._transaction.undo.append((self.set_charged, job, not charged))

    def would_borrow(self, job: Job) -> bool:
        """Whether starting this waiting job takes its own queue past its quota."""
        return self._exceeds(self.path(job.team)[-1], job)

    def over_limit(self, job: Job, alone: bool = False) -> Reason | None:
        """The limit that starting this job would pass; if `alone`, even with nothing else running."""
        gpus = job.request.gpus
        for queue in self.path(job.team):
            if queue.limit is not None and (0 if alone else self.held[queue.name]) + gpus > queue.limit:
                cause = Cause.OVER_TEAM_LIMIT if alone else Cause.TEAM_LIMIT
                return Reason(cause, gpus / GPU, queue.limit / GPU, queue.name)
        return None

    def right_to_stop(self, job: Job, victim: Job) -> Cause | None:
        """On what ground a waiting job may stop a running one. `OUTRANKED` leaves it to their ranks."""
        if self.queues and victim.team != job.team:
            mine, theirs = self._branches(job, victim)
            if not all(map(self._borrows, theirs)):
                return None
            if not self._exceeds(mine[0], job):
                return Cause.RECLAIMED
        if victim.priority == job.priority:
            return Cause.OUTRANKED
        return Cause.PRIORITY if victim.priority < job.priority else None

    def guaranteed_among(self, job: Job, victims: Iterable[Job]) -> list[Job]:
        """The victims whose queues would borrow nothing any more, once the smaller victims had been stopped."""
        guaranteed = []
        with self._transaction:
            for victim in sorted(victims, key=lambda victim: victim.request.gpus) if self.queues else ():
                if victim.team != job.team and victim.id in self._charged:
                    if not all(map(self._borrows, self._branches(job, victim)[1])):
                        guaranteed.append(victim)
                    self.set_charged(victim, False)
        return guaranteed

    def _branches(self, job: Job, other: Job) -> tuple[tuple[Queue, ...], tuple[Queue, ...]]:
        """The two jobs' paths, below the last queue that they share. Quota is lent between these branches."""
        mine, theirs = self.path(job.team), self.path(other.team)
        while len(mine) > 1 and len(theirs) > 1 and mine[0] == theirs[0]:
            mine, theirs = mine[1:], theirs[1:]
        if mine[0] == theirs[0]:  # one job is in a parent queue itself
            return mine[1:] or mine, theirs[1:] or theirs
        return mine, theirs

    def _borrows(self, queue: Queue) -> bool:
        return self.held[queue.name] > queue.quota

    def _exceeds(self, queue: Queue, job: Job) -> bool:
        return self.held[queue.name] + job.request.gpus > queue.quota

    def _add(self, job: Job, gpus: int) -> None:
        for queue in self.path(job.team):
            self.held[queue.name] += gpus

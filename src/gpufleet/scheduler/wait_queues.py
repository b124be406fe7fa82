"""All the queues of waiting jobs, which of them need another look, and what their jobs have been told."""

from gpufleet.ledger.nodes import ClusterState
from gpufleet.model.decisions import Blocked, Decision, Queued
from gpufleet.model.reason import Cause, Reason
from gpufleet.scheduler.hooks import Hooks
from gpufleet.scheduler.jobs.queue import Entry, Key, RequestClass, Standing, WaitQueue, sorted_entries
from gpufleet.scheduler.jobs.states import NOMINATED, WAITING
from gpufleet.scheduler.stages import Order
from gpufleet.scheduler.view import Routing


class WaitQueues:
    """With `home` routing each cluster has a queue of its own. With `any` they all share one."""

    def __init__(self, order: Order, routing: Routing, hooks: Hooks, decisions: list[Decision]) -> None:
        self.at_home = routing == "home"
        self.standing: Standing | None = None
        self.cloud_only = WaitQueue()  # of jobs that no owned cluster can take; it is never walked
        self.changed: dict[WaitQueue, None] = {}  # since they were last walked
        self.joined: list[Entry] = []  # the jobs that began to wait in this pass
        self._order, self._hooks, self._decisions = order, hooks, decisions
        self._queues: dict[ClusterState | None, WaitQueue] = {}

    def of_cluster(self, cluster: ClusterState) -> WaitQueue:
        key = cluster if self.at_home else None
        return self._queues.get(key) or self._queues.setdefault(key, WaitQueue(self.standing))

    def waiting_jobs(self) -> list[Entry]:
        """Queue by queue, each in its order."""
        return sorted_entries(self.key_groups())

    def key_groups(self) -> list[list[Key]]:
        """A copy, from which `waiting_jobs` can be worked out later."""
        return [group for queue in (*self._queues.values(), self.cloud_only) for group in queue.key_groups()]

    def set_standing(self, standing: Standing | None) -> None:
        self.standing = standing
        for queue in self._queues.values():
            queue.standing = standing

    def join(self, entry: Entry, announce: bool = True) -> None:
        """The job begins to wait, or if it is not to be announced, has waited all along."""
        if announce:
            self.joined.append(entry)
        queue = entry.request_class.queue
        entry.key = (-entry.job.priority, self._order.rank(entry), entry.serial, entry)
        queue.add(entry)
        self.changed[queue] = None
        if self._hooks.on_queued:
            self._hooks.on_queued(entry)

    def rerank(self, entry: Entry) -> None:
        """Give a waiting job the place that its rank now earns."""
        request_class = entry.request_class
        reason = request_class.reason
        request_class.queue.remove(entry)
        self.join(entry, announce=False)
        request_class.reason = reason

    def retry(self, queue: WaitQueue) -> None:
        """Jobs that failed to start in this queue deserve another try."""
        queue.epoch += 1
        self.changed[queue] = None

    def retry_all(self) -> None:
        for queue in self._queues.values():
            self.retry(queue)

    def set_reason(self, request_class: RequestClass, reason: Reason) -> None:
        """Why the jobs of this class wait."""
        if request_class.reason is None or request_class.reason.cause is not reason.cause:
            request_class.reason = reason
            self._decisions.append(Blocked(request_class.id, reason))
        if reason.cause is not Cause.BEHIND:
            request_class.queue.not_behind[request_class] = None

    def report_joined(self) -> None:
        for entry in self.joined:
            if entry.state is WAITING or entry.state is NOMINATED:
                self._decisions.append(Queued(entry.job.id, entry.request_class.id))
        self.joined.clear()

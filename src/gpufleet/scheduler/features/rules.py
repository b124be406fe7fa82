"""Tells the ledger which tags each job's tasks carry, and tries again the jobs whose rules a start may have met."""

from collections.abc import Sequence

from gpufleet.ledger.nodes import NodeState
from gpufleet.ledger.rules import needs_others
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue


class PlacementRules(Feature):
    def __init__(self, parts: SchedulerParts) -> None:
        super().__init__(parts)
        self._with_new_tags: dict[WaitQueue, None] = {}

    def on_arrive(self, entry: Entry) -> None:
        tags = tuple([group.rules.tags if group.rules else () for group in entry.job.request.groups])
        booked = (*entry.allocation.tasks, *(entry.nomination.tasks if entry.nomination else ()))
        if self.state.ledger.set_tags(entry.job.id, tags if any(tags) else (), booked) and booked:
            self.queues.retry(entry.request_class.queue)

    on_update = on_arrive

    def on_nominate(self, entry: Entry) -> None:
        ledger = self.state.ledger
        if entry.job.id in ledger.job_tags and entry.nomination and entry.nomination.tasks:
            tasks = [(ledger.nodes[task.node].spec.name, task) for task in entry.nomination.tasks]
            ledger.cluster_of(entry.nomination).occupancy.nominated[entry.job.id] = tasks

    def on_revoke(self, entry: Entry) -> None:
        for cluster in self.state.ledger.clusters.values():
            cluster.occupancy.nominated.pop(entry.job.id, None)

    def on_start(self, entry: Entry) -> None:
        self.on_revoke(entry)
        if entry.job.id in self.state.ledger.job_tags:
            self._with_new_tags[entry.request_class.queue] = None

    def on_end(self, entry: Entry) -> None:
        self.state.ledger.set_tags(entry.job.id, (), ())

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        for cluster in dict.fromkeys(node.cluster for node in nodes):
            if cluster.occupancy.hosts:
                cluster.occupancy.set_nodes(cluster.bits())

    def after_scheduling(self, queues_changed: bool) -> None:
        while self._with_new_tags:
            queue, _ = self._with_new_tags.popitem()
            if any(map(_needs_others, queue.classes)):
                self.queues.retry(queue)
                self.queue_scheduler.schedule(queue)


def _needs_others(waiting: RequestClass) -> bool:
    groups = waiting.shape.request.groups
    return any(needs_others(rule) for group in groups if group.rules for rule in group.rules.required)

"""Stops or moves running jobs for one that does not fit. The stage chooses them."""

from abc import ABC, abstractmethod

from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.plugin import Stage
from gpufleet.scheduler.view import NodesByCluster


class MakeRoom(Stage, ABC):
    @abstractmethod
    def plan(self, entry: Entry, avoid: NodesByCluster) -> PreemptionPlan | None:
        """A plan under which the job is certain to start, away from these nodes, or None."""

    def may_stop_later(self, entry: Entry) -> bool:
        """Whether this waiting job, once started, could be stopped for another."""
        return entry.job.checkpointable


class Preemption(Feature):
    def __init__(self, parts: SchedulerParts, stage: MakeRoom) -> None:
        super().__init__(parts)
        self._stage = stage

    def on_start(self, entry: Entry) -> None:
        if entry.job.preemptible and entry.allocation.tasks:
            self.state.preemptible[self.state.ledger.cluster_of(entry.allocation)][entry] = None

    def on_leave(self, entry: Entry) -> None:
        if entry.job.preemptible and entry.allocation.tasks:
            del self.state.preemptible[self.state.ledger.cluster_of(entry.allocation)][entry]

    def on_update(self, entry: Entry) -> None:
        if entry.job.preemptible:
            self.on_start(entry)
        elif entry.allocation.tasks:
            self.state.preemptible[self.state.ledger.cluster_of(entry.allocation)].pop(entry, None)

    def on_no_room(self, entry: Entry) -> bool:
        if not self.state.preemptible or not entry.job.may_preempt:
            return False
        request_class = entry.request_class
        search = request_class.queue.epoch, entry.key
        if request_class.searched == search:
            return False
        if plan := self._plan(entry):
            self.nominations.commit(plan)
        else:
            request_class.searched = search
        return plan is not None

    def _plan(self, entry: Entry) -> PreemptionPlan | None:
        plan = self._stage.plan(entry, {})
        # Reservations are costly to work out, so they are consulted only once there is a plan.
        if plan and (reserved := self.placer.reserved_against(entry)):
            nodes = (self.state.ledger.nodes[task.node] for task in plan.starts[entry].tasks)
            if any(node.bit & reserved.nodes.get(node.cluster, 0) for node in nodes):
                return self._stage.plan(entry, reserved.nodes)
        return plan

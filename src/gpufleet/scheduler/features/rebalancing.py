"""Rearranges the running jobs of a cluster after one has finished there, whether or not anybody waits."""

from abc import ABC, abstractmethod

from gpufleet.ledger.nodes import ClusterState
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.plugin import Stage


class Rebalance(Stage, ABC):
    @abstractmethod
    def plan(self, cluster: ClusterState) -> PreemptionPlan | None: ...


class Rebalancing(Feature):
    def __init__(self, parts: SchedulerParts, stage: Rebalance) -> None:
        super().__init__(parts)
        self._stage = stage
        self._clusters: dict[ClusterState, None] = {}

    def on_finish(self, entry: Entry) -> None:
        if entry.allocation.tasks:
            self._clusters[self.state.ledger.cluster_of(entry.allocation)] = None

    def after_scheduling(self, queues_changed: bool) -> None:
        for cluster in self._clusters:
            if plan := self._stage.plan(cluster):
                self.nominations.commit(plan)
        self._clusters.clear()

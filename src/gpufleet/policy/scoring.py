"""Placement by a score of what a node has left, at a cost that follows the changes and not the fleet's size."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.units import GPU
from gpufleet.policy.fragmentation import FreeResources
from gpufleet.policy.node_groups import NodeGroup, NodeGroups, Rankings
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.placement.stages import Place
from gpufleet.scheduler.view import NodeChoice, SchedulerView


class GroupedPlace(Place):
    """A placement stage that sees nodes only by what they have left. Ties go by `turns`."""

    uses_demand = True

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._turns = list(self.turns(len(state.ledger.nodes)))
        self.groups = {cluster: NodeGroups(cluster, self._turns) for cluster in state.ledger.clusters.values()}
        self._edition = -1

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        known = len(self._turns)
        self._turns += [known + turn for turn in self.turns(len(self.state.ledger.nodes) - known)]
        for cluster in self.state.ledger.clusters.values():
            if cluster not in self.groups:
                self.groups[cluster] = NodeGroups(cluster, self._turns)

    def turns(self, count: int) -> Sequence[int]:
        """Each node's turn in a tie."""
        return range(count)

    def on_demand(self) -> None:
        """The mix of jobs in `state.demand` has changed."""

    def follow_demand(self) -> bool:
        """Call `on_demand` if it is due, and say whether it was."""
        if self._edition == self.state.demand.edition:
            return False
        self._edition = self.state.demand.edition
        self.on_demand()
        return True


class ScoredPlace(GroupedPlace):
    """A placement stage whose scores change only with a node's free resources and with the mix of jobs."""

    @abstractmethod
    def score(self, left: FreeResources, task: TaskRequest) -> tuple[float, int] | None:
        """The score, and for a share how much is left on the GPU to use, else 0. None if it does not fit."""

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        for score, part, group in self.ranked(cluster, nodes, task):
            return group.choice(score, part, nodes)
        return None

    def ranked(
        self, cluster: ClusterState, nodes: NodeSet, task: TaskRequest
    ) -> Iterable[tuple[float, int, NodeGroup]]:
        """The groups that fit and have some of `nodes`, best first."""
        if not nodes & cluster.candidates(task):
            return ()
        if self.follow_demand():
            self._rankings = Rankings(self.score)
        return self._rankings.best_first(self.groups[cluster], nodes, task)


def best_way(scores: list[tuple[float, int]], task: TaskRequest) -> tuple[float, int] | None:
    """The lowest of the scores of `FreeResources.after`'s ways, in the form that `ScoredPlace.score` returns."""
    score, part = min(scores, default=(math.inf, 0))
    return (score, part if task.share < GPU else 0) if scores else None

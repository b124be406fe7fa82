"""Placement by a score of what a node has left, at a cost that follows the changes and not the fleet's size.

Nodes with the same leftover form a group and are scored once. For each task the groups are kept in
order of score, and only groups that appeared since that task was last placed are scored anew.
"""

import math
from abc import abstractmethod
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.units import GPU
from gpufleet.policy.fragmentation import FreeResources
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.placement.stages import NodeChoice, Place
from gpufleet.scheduler.view import SchedulerView

_TIE = 1e-12  # times a node's turn, so that ties between clusters fall as they do inside one


@dataclass(slots=True, eq=False)
class NodeGroup:
    """Nodes with the same free resources. `members` holds each with its tie-break order, sorted by that."""

    left: FreeResources
    born: int
    nodes: NodeSet = 0
    members: list[tuple[int, NodeState]] = field(default_factory=list)

    def choice(self, score: float, part: int, nodes: NodeSet) -> NodeChoice:
        """The first of `nodes` in this group, and its GPU that has `part` left."""
        turn, node = next(member for member in self.members if member[1].bit & nodes)
        return score + turn * _TIE, node, device_with(node, part)


class NodeGroups:
    """The nodes of one cluster that are up, grouped by free resources, oldest group first."""

    def __init__(self, cluster: ClusterState, turns: Sequence[int]) -> None:
        self.births = 0
        self._cluster, self._turns = cluster, turns
        self._groups: dict[FreeResources, NodeGroup] = {}
        self._group_of: dict[int, NodeGroup] = {}  # by number, which a new node may take over from a removed one
        cluster.touched = (1 << len(cluster.nodes)) - 1

    def current(self) -> dict[FreeResources, NodeGroup]:
        cluster = self._cluster
        if cluster.touched:
            for node in cluster.members(cluster.touched):
                self._regroup(node)
            cluster.touched = 0
        return self._groups

    def _regroup(self, node: NodeState) -> None:
        left, old, member = FreeResources.of(node), self._group_of.get(node.number), (self._turns[node.number], node)
        if old:
            position = bisect_left(old.members, member[:1])
            if node.up and old.left == left and old.members[position][1] is node:
                return
            del self._group_of[node.number], old.members[position]
            old.nodes ^= node.bit
            if not old.nodes:
                del self._groups[old.left]
        if node.up:
            group = self._groups.get(left)
            if group is None or member < group.members[0]:
                # A group with a new first member counts as new, since it may now win ties that it lost.
                group = self._groups.pop(left, None) or NodeGroup(left, 0)
                self._groups[left] = group
                group.born = self.births = self.births + 1
            group.nodes |= node.bit
            insort(group.members, member)
            self._group_of[node.number] = group


@dataclass(slots=True)
class _Ranking:
    seen: int = 0
    rows: list[tuple[float, int, int, int, NodeGroup]] = field(default_factory=list)  # score, turn, birth, part, group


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
    ) -> Iterator[tuple[float, int, NodeGroup]]:
        """The groups that fit and have some of `nodes`, best first."""
        if not nodes & cluster.candidates(task):
            return
        rows, index = self._rows(cluster, task), 0
        while index < len(rows):
            score, turn, born, part, group = rows[index]
            if not group.nodes or group.born != born:
                del rows[index]
            elif group.members[0][0] != turn:
                del rows[index]
                insort(rows, (score, group.members[0][0], born, part, group))
            else:
                index += 1
                if group.nodes & nodes:
                    yield score, part, group

    def _rows(self, cluster: ClusterState, task: TaskRequest) -> list[tuple[float, int, int, int, NodeGroup]]:
        if self.follow_demand():
            self._rankings: dict[tuple[ClusterState, int, int, int, int], _Ranking] = {}
        ranking = self._rankings.get(key := (cluster, task.gpus, task.share, task.cpus, task.memory))
        if ranking is None:
            ranking = self._rankings[key] = _Ranking()
        groups = self.groups[cluster].current()
        for group in reversed(groups.values()):
            if group.born <= ranking.seen:
                break
            if scored := self.score(group.left, task):
                insort(ranking.rows, (scored[0], group.members[0][0], group.born, scored[1], group))
        ranking.seen = self.groups[cluster].births
        if len(ranking.rows) > 4 * len(groups) + 16:
            ranking.rows = [row for row in ranking.rows if row[4].nodes and row[4].born == row[2]]
        return ranking.rows


def device_with(node: NodeState, part: int) -> int | None:
    """The GPU that has `part` left, as `ScoredPlace.score` names it. None for whole GPUs."""
    return node.used.index(GPU - part) if part else None


def best_way(scores: list[tuple[float, int]], task: TaskRequest) -> tuple[float, int] | None:
    """The lowest of the scores of `FreeResources.after`'s ways, in the form that `ScoredPlace.score` returns."""
    score, part = min(scores, default=(math.inf, 0))
    return (score, part if task.share < GPU else 0) if scores else None

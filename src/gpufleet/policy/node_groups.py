"""Nodes with the same free resources form a group, and are scored once.

For each task the groups are kept in order of score, and only groups that appeared since that task was last placed are
scored anew.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Final

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.units import GPU
from gpufleet.policy.fragmentation import FreeResources, NodeType
from gpufleet.scheduler.view import NodeChoice

_TIE: Final = 1e-12  # times a node's turn, so that ties between clusters fall as they do inside one
_MOST_SCORES: Final = 64  # remembered for each task, which is plenty where jobs ask only for whole GPUs

_node_type: Final = cache(NodeType)

ScoreOfGroup = Callable[[FreeResources, TaskRequest], tuple[float, int] | None]
"""As `ScoredPlace.score`."""


class NodeGroup:
    """Nodes with the same free resources. `members` are in order of their `turns` in a tie."""

    def __init__(self, left: FreeResources) -> None:
        self.left, self.born = left, 0
        self.nodes: NodeSet = 0
        self.members: list[NodeState] = []
        self.turns: list[int] = []

    def add(self, node: NodeState, turn: int) -> None:
        position = bisect_left(self.turns, turn)
        self.turns.insert(position, turn)
        self.members.insert(position, node)
        self.nodes |= node.bit

    def remove(self, turn: int) -> None:
        position = bisect_left(self.turns, turn)
        self.turns.pop(position)
        self.nodes ^= self.members.pop(position).bit

    def choice(self, score: float, part: int, nodes: NodeSet) -> NodeChoice:
        """The first of `nodes` in this group, and its GPU that has `part` left."""
        position = 0
        while not self.members[position].bit & nodes:
            position += 1
        node = self.members[position]
        return score + self.turns[position] * _TIE, node, device_with(node, part)


class NodeGroups:
    """The nodes of one cluster that are up, grouped by free resources, oldest group first.

    Full nodes are most of a busy cluster, and are left out until a task without GPUs asks.
    """

    def __init__(self, cluster: ClusterState, turns: Sequence[int]) -> None:
        self.births = 0
        self._cluster, self._turns = cluster, turns
        self._groups: dict[FreeResources, NodeGroup] = {}
        self._group_of: dict[int, NodeGroup] = {}  # by number, which a new node may take over from a removed one
        self._lists_full_nodes = False
        cluster.touched = (1 << len(cluster.nodes)) - 1

    def current(self, task: TaskRequest) -> dict[FreeResources, NodeGroup]:
        """Every group that the task fits, and others."""
        cluster = self._cluster
        if not task.gpus and not self._lists_full_nodes:
            self._lists_full_nodes = True
            cluster.touched |= cluster.all
        if cluster.touched:
            for node in cluster.members(cluster.touched):
                self._regroup(node)
            cluster.touched = 0
        return self._groups

    def _regroup(self, node: NodeState) -> None:
        old, turn = self._group_of.get(node.number), self._turns[node.number]
        has_use = node.idle > 0 or self._lists_full_nodes or bool(node.bit & self._cluster.shared)
        left = _free_resources(node) if node.up and has_use else None
        if old:
            if old.left == left and old.members[bisect_left(old.turns, turn)] is node:
                return
            del self._group_of[node.number]
            old.remove(turn)
            if not old.members:
                del self._groups[old.left]
        if left:
            group = self._groups.get(left)
            if group is None or turn < group.turns[0]:
                # A group with a new first member counts as new, since it may now win ties that it lost.
                group = self._groups.pop(left, None) or NodeGroup(left)
                self._groups[left] = group
                group.born = self.births = self.births + 1
            group.add(node, turn)
            self._group_of[node.number] = group


_Row = tuple[float, int, int, int, NodeGroup]  # score, turn, birth, part, group


class _Ranking:
    def __init__(self) -> None:
        self.seen = 0
        self.rows: list[_Row] = []
        self.scores: dict[FreeResources, tuple[float, int] | None] = {}


class Rankings:
    """The groups in order of one way of scoring them, for each cluster and task."""

    def __init__(self, score: ScoreOfGroup) -> None:
        self._score = score
        self._rankings: dict[tuple[NodeGroups, int, int, int, int], _Ranking] = {}

    def best_first(
        self, groups: NodeGroups, nodes: NodeSet, task: TaskRequest
    ) -> Iterator[tuple[float, int, NodeGroup]]:
        """The score and part of each group that fits and has some of `nodes`."""
        rows, index = self._rows(groups, task), 0
        while index < len(rows):
            score, turn, born, part, group = rows[index]
            if not group.nodes or group.born != born:
                del rows[index]
            elif group.turns[0] != turn:
                del rows[index]
                insort(rows, (score, group.turns[0], born, part, group))
            else:
                index += 1
                if group.nodes & nodes:
                    yield score, part, group

    def _rows(self, groups: NodeGroups, task: TaskRequest) -> list[_Row]:
        ranking = self._rankings.get(key := (groups, task.gpus, task.share, task.cpus, task.memory))
        if ranking is None:
            ranking = self._rankings[key] = _Ranking()
        current = groups.current(task)
        for group in reversed(current.values()):
            if group.born <= ranking.seen:
                break
            if scored := self._score_once(ranking, group.left, task):
                insort(ranking.rows, (scored[0], group.turns[0], group.born, scored[1], group))
        ranking.seen = groups.births
        if len(ranking.rows) > 4 * len(current) + 16:
            ranking.rows = [row for row in ranking.rows if row[4].nodes and row[4].born == row[2]]
        return ranking.rows

    def _score_once(self, ranking: _Ranking, left: FreeResources, task: TaskRequest) -> tuple[float, int] | None:
        """A group comes and goes with its nodes, and has the same score each time."""
        if left in ranking.scores:
            return ranking.scores[left]
        scored = self._score(left, task)
        if len(ranking.scores) < _MOST_SCORES:
            ranking.scores[left] = scored
        return scored


def _free_resources(node: NodeState) -> FreeResources:
    shared = node.cluster.shared & node.bit
    parts = tuple(sorted([GPU - held for held in node.used if 0 < held < GPU])) if shared else ()
    return FreeResources(_node_type(node.size, node.gpu_type), node.idle, parts, node.cpus, node.memory)


def device_with(node: NodeState, part: int) -> int | None:
    """The GPU that has `part` left, as `ScoredPlace.score` names it. None for whole GPUs."""
    return node.used.index(GPU - part) if part else None

"""When and where a job would start if each running job used all of its time limit: Slurm's will-run test."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskAllocation, TaskRequest
from gpufleet.policy.methods.slurm.node_runs import Candidate, select_nodes
from gpufleet.scheduler.jobs.shape import GroupShape, JobShape, size_of_task
from gpufleet.scheduler.placement.node_victims import nodes_of
from gpufleet.scheduler.placement.scratch import ScratchNode
from gpufleet.scheduler.placement.victim_sets import cheapest_victim_sets

_FIRST_WINDOW: Final = 30  # seconds


class Start(NamedTuple):
    time: float
    nodes: NodeSet


class _Room:
    """The nodes that have room for some tasks, as more and more jobs end."""

    def __init__(self, firsts: dict[int, NodeSet]) -> None:
        """`firsts` has the nodes that have room once that many jobs have ended, and not before."""
        self._ended, self._nodes = [0], [0]
        for ended in sorted(firsts):
            self._ended.append(ended)
            self._nodes.append(self._nodes[-1] | firsts[ended])

    def after(self, ended: int) -> NodeSet:
        return self._nodes[bisect_right(self._ended, ended) - 1]


_Need = tuple[_Room, int]
"""So many nodes with that room."""


class WillRun:
    """Good until a job starts or ends. Times are on the site's clock."""

    def __init__(self, cluster: ClusterState, end_of: Callable[[str], float], now: float) -> None:
        self._cluster, self._end_of, self._now = cluster, end_of, now
        held: dict[str, list[tuple[NodeState, TaskAllocation]]] = {}
        for node in cluster.nodes:
            for task in node.tasks:
                held.setdefault(task.job, []).append((node, task))
        self._ends: list[tuple[float, NodeSet]] = []  # of the running jobs, in order
        # For each node, what it has free once that many of the jobs have ended.
        self._ended = [[0] for _ in cluster.nodes]
        self._free = [[ScratchNode(node)] for node in cluster.nodes]
        for end, job in sorted([(end_of(job), job) for job in held]):
            nodes = 0
            for node, task in held[job]:
                nodes |= node.bit
                self._ended[node.index].append(len(self._ends) + 1)
                self._free[node.index].append(after := ScratchNode(self._free[node.index][-1]))
                after.post(task, -1)
            self._ends.append((end, nodes))
        self._needs: dict[JobShape, list[_Need]] = {}
        self._rooms: dict[tuple[TaskRequest, int, NodeSet], _Room] = {}

    def earliest(self, shape: JobShape, nodes: NodeSet, by: float) -> Start | None:
        """Among these nodes. None if the job would not start there by that time."""
        if shape not in self._needs:
            groups = sorted(shape.groups, key=size_of_task, reverse=True)
            self._needs[shape] = [
                (self._room(task, copies, group.nodes.get(self._cluster, 0)), count)
                for group in groups
                for task, copies, count in _tasks_of(group, self._cluster)
            ]
        needs = self._needs[shape]
        if not self._may_fit(needs, nodes, len(self._ends)):
            return None
        for ended, time in self._tests(nodes):
            if time > by:
                return None
            if self._may_fit(needs, nodes, ended) and (
                chosen := self._in_domains(shape, nodes, ended)
                if shape.has_topology
                else self._choose(needs, nodes, ended)
            ):
                return Start(time, chosen)
        return None

    def _in_domains(self, shape: JobShape, nodes: NodeSet, ended: int) -> NodeSet:
        """Slurm's topology plugins are not modelled, so these are any nodes that keep to the job's levels."""
        until = self._ends[ended - 1][0] if ended else -math.inf
        sets = cheapest_victim_sets(
            shape, self._cluster, nodes, lambda task: 1.0 if self._end_of(task.job) <= until else math.inf, sum
        )
        return nodes_of(sets or ())

    def _tests(self, nodes: NodeSet) -> Iterator[tuple[int, float]]:
        """How many jobs have ended at each test, and its time.

        To save work Slurm does not test after each end, but after those within a window that keeps doubling. Its
        estimates are the later for that, and so more jobs are backfilled.
        """
        yield 0, self._now
        ends, window, base, last = self._ends, _FIRST_WINDOW, None, None
        for ended, (end, held) in enumerate(ends, 1):
            if not held & nodes:
                continue
            base, last = end // window * window + window if base is None else base, end
            if ended < len(ends) and ends[ended][0] > base + window:
                yield ended, max(last, self._now + 1)
                last = None
                while ends[ended][0] > base + window:
                    window *= 2
        if last is not None:
            yield len(ends), max(last, self._now + 1)

    def _may_fit(self, needs: list[_Need], nodes: NodeSet, ended: int) -> bool:
        return all((room.after(ended) & nodes).bit_count() >= count for room, count in needs)

    def _choose(self, needs: list[_Need], nodes: NodeSet, ended: int) -> NodeSet:
        chosen = 0
        for room, count in needs:
            candidates = [
                Candidate(node, self._free[node.index][bisect_right(self._ended[node.index], ended) - 1])
                for node in self._cluster.members(room.after(ended) & nodes & ~chosen)
            ]
            if len(selected := select_nodes(candidates, count)) < count:
                return 0
            chosen |= sum(node.bit for node in selected)
        return chosen

    def _room(self, task: TaskRequest, copies: int, nodes: NodeSet) -> _Room:
        if (room := self._rooms.get((task, copies, nodes))) is None:
            firsts: dict[int, NodeSet] = {}
            for node in self._cluster.members(nodes):
                for ended, free in zip(self._ended[node.index], self._free[node.index], strict=True):
                    if node.up and free.holds(task, copies):
                        firsts[ended] = firsts.get(ended, 0) | node.bit
                        break
            room = self._rooms[task, copies, nodes] = _Room(firsts)
        return room


def _tasks_of(group: GroupShape, cluster: ClusterState) -> list[tuple[TaskRequest, int, int]]:
    """A task, its copies on each node, and the number of those nodes.

    A group that gives no node count is planned on as few nodes as it can be, of the largest size that has enough.
    """
    if group.task and (group.spec.spread or group.count == 1):
        return [(group.task, 1, group.count)]
    tasks, large_enough = list[tuple[TaskRequest, int, int]](), 0
    for size, of_size in cluster.by_size or [(0, cluster.all)]:
        large_enough |= of_size & group.nodes.get(cluster, 0)
        if task := group.task:
            each = max(size // task.gpus, 1) if task.gpus else 1
            full, rest = divmod(group.count, each)
            tasks = [(task, each, full), (task, rest, min(rest, 1))]
        else:
            full, rest = divmod(group.whole_gpus, size)
            tasks = [(group.part(size), 1, full), (group.part(rest), 1, min(rest, 1))]
        if large_enough.bit_count() >= full + bool(rest):
            break
    return [each for each in tasks if each[2]]

"""The earliest time and the nodes at which a waiting job is expected to fit."""

from dataclasses import dataclass, field
from functools import partial
from itertools import product

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import STOPPING
from gpufleet.scheduler.placement.empty_nodes import empty_nodes_for
from gpufleet.scheduler.placement.node_victims import Price, VictimSet, nodes_of
from gpufleet.scheduler.placement.scratch import ScratchNode
from gpufleet.scheduler.placement.victim_sets import cheapest_victim_sets
from gpufleet.scheduler.preemption.clearable import ClearableNodes
from gpufleet.scheduler.view import NodesByCluster, SchedulerView


class ExpectedEnds:
    """Seconds from now until each task is expected to have left its node. Good for one pass."""

    def __init__(self, state: SchedulerView, quantile: float) -> None:
        self._state, self._quantile = state, quantile
        self._known: dict[str, float] = {}

    def __call__(self, task: TaskAllocation) -> float:
        left = self._known.get(task.job)
        if left is None:
            entry = self._state.entries[task.job]
            left = 0.0 if entry.state is STOPPING else self._state.time_left(entry, self._quantile)
            self._known[task.job] = left
        return left


def roughly_ends_in(state: SchedulerView, task: TaskAllocation, quantile: float = 0.5) -> float:
    """Like `ExpectedEnds`, but from an estimate that is renewed only in steps, which is far cheaper."""
    entry = state.entries[task.job]
    if entry.state is STOPPING:
        return 0.0
    now = state.now
    notes = (
        entry.notes if now < entry.notes_until else state.notes(entry)
    )  # the call is a fifth of a reservation's cost
    if (end := notes.get(quantile, -1.0)) <= now:
        end = notes[quantile] = now + state.time_left(entry, quantile)
    return end - now


@dataclass(slots=True)
class Reservation:
    """`entry` should fit on the nodes of `sets` after `wait` seconds."""

    entry: Entry
    wait: float
    cluster: ClusterState
    sets: list[VictimSet]
    ends_in: Price
    _nodes: NodeSet = field(default=0, init=False)
    _in_part: bool = field(default=False, init=False)  # whether it leaves a GPU of some node

    def closed_to(self, other: Entry) -> NodeSet:
        """The reserved nodes, but for those with enough to spare for all of `other`, however long it runs."""
        if not self._nodes:
            self._nodes = nodes_of(self.sets)
            self._in_part = any(each.task.gpus * each.copies < each.node.size for each in self.sets)
        if other.shape.gpus and not self._in_part:
            return self._nodes
        return self._nodes - sum([self._spare_nodes(each, other) for each in self.sets])

    def _spare_nodes(self, reserved: VictimSet, other: Entry) -> NodeSet:
        shape, task, copies = other.shape, reserved.task, reserved.copies
        gpus = task.gpus * copies + max(-(-shape.gpus // GPU), shape.count if shape.gpus else 0)
        if gpus > reserved.node.size or reserved.node.mixed or len(self.entry.shape.groups) > 1:
            return 0
        cpus, memory = task.cpus * copies + shape.request.cpus, task.memory * copies + shape.request.memory
        nodes = self.cluster.members(reserved.nodes)
        return sum([node.bit for node in nodes if self._will_have(node, gpus, cpus, memory)])

    def _will_have(self, node: NodeState, gpus: int, cpus: int, memory: int) -> bool:
        scratch = ScratchNode(node)
        for running in node.tasks:
            if self.ends_in(running) <= self.wait:
                scratch.post(running, -1)
        return scratch.used.count(0) >= gpus and scratch.cpus >= cpus and scratch.memory >= memory


def fits_within(seconds: float, state: SchedulerView, entry: Entry, among: NodesByCluster) -> bool:
    """Whether its `earliest_fit` is sooner than that. Only the nodes that a job leaves by then need a search."""
    soon: NodesByCluster = {}
    for cluster, nodes in among.items():
        clearable = ClearableNodes(entry.shape, cluster, nodes)
        for node in cluster.members(nodes):
            for task in node.tasks:
                if roughly_ends_in(state, task) < seconds:
                    clearable.free(node, task)
        soon[cluster] = clearable.nodes
    found = earliest_fit(entry, partial(roughly_ends_in, state), soon)
    return found is not None and found.wait < seconds


def earliest_fit(entry: Entry, ends_in: Price, among: NodesByCluster) -> Reservation | None:
    """`among` these nodes. None if the job cannot fit there until a node comes back."""
    best = None
    for shape, (cluster, nodes) in product(entry.shape.by_type.values() or [entry.shape], among.items()):
        usable = nodes & shape.options.get(cluster, 0) if entry.shape.by_type else nodes
        for domain in shape.network_domains(cluster, usable):
            at_once = empty_nodes_for(shape, cluster, domain) if cluster.links else 0
            if sets := cheapest_victim_sets(shape, cluster, at_once or domain, ends_in, max):
                wait = max(each.cost for each in sets)
                if best is None or wait < best.wait:
                    best = Reservation(entry, wait, cluster, sets, ends_in)
    return best

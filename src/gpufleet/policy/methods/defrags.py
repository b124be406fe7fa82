"""DeFragS (Ni, Zhang and Li, ICA3PP 2025), reconstructed from research code that is older than the paper."""

from dataclasses import dataclass

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import Allocation, TaskAllocation, TaskRequest
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU
from gpufleet.scheduler.features.rebalancing import Rebalance
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.placement.rules import may_move_to
from gpufleet.scheduler.placement.stages import Place
from gpufleet.scheduler.view import NodeChoice, SchedulerView


def space_time_score(state: SchedulerView, entry: Entry, node: NodeState, task: TaskRequest) -> float:
    """The share of the node left free, plus how far the job's remaining time is from the longest on the node."""
    mine = state.time_left(entry)
    theirs = max((state.time_left(state.entries[other.job]) for other in node.tasks), default=0.0)
    free = node.size * GPU - sum(node.used) - task.gpus * task.share
    return free / (node.size * GPU or 1) + abs(theirs - mine) / (max(theirs, mine) or 1.0)


@dataclass
class SpaceTime(Place):
    """Space-time best fit (STBF): a full node, whose jobs end at about the same time."""

    uses_estimates = True

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        best: NodeChoice | None = None
        empty_sizes = set()
        for node in cluster.members(nodes & cluster.candidates(task)):
            if node.fits(task) and (node.tasks or node.size not in empty_sizes):
                if not node.tasks:
                    empty_sizes.add(node.size)
                score = space_time_score(self.state, entry, node, task)
                if best is None or score < best[0]:
                    best = score, node, None
        return best


@dataclass
class Defragment(Rebalance):
    """After a job ends, empty each partly used node into the others, by moves and by swaps."""

    uses_estimates = True

    def plan(self, cluster: ClusterState) -> PreemptionPlan | None:
        partly_used = [node for node in cluster.members(sum(cluster.by_idle[1:-1])) if node.idle < node.size]
        if len(partly_used) < 2:
            return None
        partly_used.sort(key=lambda node: ((node.size - node.idle) / len(node.tasks), len(node.tasks)))
        moves = _TrialMoves(self.state, partly_used)
        with self.state.ledger.trial():
            for source in partly_used:
                moves.empty(source)
        starts = moves.net_moves()
        return PreemptionPlan(dict.fromkeys(starts, Reason(Cause.DEFRAGMENTATION)), starts) if starts else None


class _TrialMoves:
    """Moves made in a trial. A job may move several times there, but really moves only once."""

    def __init__(self, state: SchedulerView, nodes: list[NodeState]) -> None:
        self._state, self._nodes = state, nodes
        self._origin: dict[TaskAllocation, TaskAllocation] = {}  # each moved task, and where it really is

    def empty(self, source: NodeState) -> None:
        if not all(map(self._movable, source.tasks)):
            return
        while 0 < source.idle < source.size:
            task = min(source.tasks, key=_gpus)
            others = [node for node in self._nodes if node is not source and 0 < node.idle < node.size]
            if not (self._move(task, others) or self._swap(task, source, others)):
                return

    def net_moves(self) -> dict[Entry, Allocation]:
        ledger, entries = self._state.ledger, self._state.entries
        moved = [(old, ledger.nodes[new.node]) for new, old in self._origin.items() if new.node != old.node]
        replacement = {}
        with ledger.trial():
            ledger.release(Allocation(tuple(old for old, _ in moved)))
            for old, node in moved:
                replacement[old] = node.allocate(old.job, _request_of(old))
                ledger.book(Allocation((replacement[old],)))
        jobs = (entries[old.job] for old, _ in moved)
        return {job: Allocation(tuple(replacement.get(task, task) for task in job.allocation.tasks)) for job in jobs}

    def _move(self, task: TaskAllocation, others: list[NodeState]) -> bool:
        state, request = self._state, _request_of(task)
        targets = [node for node in others if node.fits(request) and self._may_use(task, node)]
        if targets:
            target = min(targets, key=lambda node: space_time_score(state, state.entries[task.job], node, request))
            self._relocate({task: target})
        return bool(targets)

    def _swap(self, task: TaskAllocation, source: NodeState, others: list[NodeState]) -> bool:
        """With a smaller job whose node then fills exactly, or else with a larger one that fits the source."""
        gpus = _gpus(task)
        pairs = [(node, other) for node in reversed(others) for other in node.tasks if self._movable(other)]
        filling = [(node, other) for node, other in pairs if node.idle + _gpus(other) == gpus]
        larger = [(node, other) for node, other in pairs if gpus < _gpus(other) <= source.idle + gpus]
        for node, other in filling + larger:
            if self._can_replace(other, task, node) and self._can_replace(task, other, source):
                self._relocate({task: node, other: source})
                return True
        return False

    def _relocate(self, targets: dict[TaskAllocation, NodeState]) -> None:
        self._state.ledger.release(Allocation(tuple(targets)))
        origins = [self._origin.pop(task, task) for task in targets]
        for origin, (task, node) in zip(origins, targets.items(), strict=True):
            moved = node.allocate(task.job, _request_of(task))
            self._state.ledger.book(Allocation((moved,)))
            self._origin[moved] = origin

    def _can_replace(self, old: TaskAllocation, new: TaskAllocation, node: NodeState) -> bool:
        if all(self._state.entries[task.job].shape.has_rules for task in (old, new)):
            return False  # each is checked with the other still in its place
        return new.cpus - old.cpus <= node.cpus and new.memory - old.memory <= node.memory and self._may_use(new, node)

    def _may_use(self, task: TaskAllocation, node: NodeState) -> bool:
        shape = self._state.entries[task.job].shape
        group = shape.groups[task.group]
        if not shape.options.get(node.cluster, 0) & group.nodes.get(node.cluster, 0) & node.bit:
            return False
        if not may_move_to(self._state.ledger.nodes[task.node], node, group.spec.rules):
            return False
        if node.mixed and group.gpu_types:
            return False  # the method counts GPUs whatever their type
        if shape.by_type and node.gpu_type != self._state.ledger.nodes[task.node].gpu_type:
            return False  # and knows nothing of their speeds
        others = [other.group for other in node.tasks if other.job == task.job]
        if group.spec.spread:
            return not any(shape.groups[other].spec.spread for other in others)
        return group.task is not None or task.group not in others  # a job that is split has one part on each node

    def _movable(self, task: TaskAllocation) -> bool:
        entry = self._state.entries[task.job]
        if entry.shape.has_topology or (len(entry.allocation.tasks) > 1 and self._state.ledger.nodes[task.node].leaf):
            return False  # the method knows nothing of racks, leaves and links
        return (
            entry.state is RUNNING
            and entry.agrees_to_stop(self._state.now)
            and task.share == GPU
            and bool(task.devices)
        )


def _gpus(task: TaskAllocation) -> int:
    return len(task.devices)


def _request_of(task: TaskAllocation) -> TaskRequest:
    return TaskRequest(len(task.devices), task.share, task.cpus, task.memory, task.group)

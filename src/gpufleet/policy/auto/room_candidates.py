"""Which running jobs might be stopped for a waiting one. Most searches would fail, and this finds that out cheaply."""

from collections.abc import Callable

from gpufleet.ledger.nodes import ClusterState
from gpufleet.scheduler.features.type_choice import GpuTypeStage
from gpufleet.scheduler.jobs.gpu_types import gpu_types_of, idle_of_type
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.preemption.clearable import ClearableNodes
from gpufleet.scheduler.preemption.running_order import RunningOrder
from gpufleet.scheduler.preemption.victims import Candidates
from gpufleet.scheduler.view import SchedulerView


class RunningJobs:
    """Those that can be stopped. `margin` and `stop_until` are those of `CheapestPreemption`."""

    def __init__(self, state: SchedulerView, rank: Callable[[Entry], float], margin: float, stop_until: int) -> None:
        self._state, self._rank, self._margin, self._stop_until = state, rank, margin, stop_until
        self._orders: dict[ClusterState, RunningOrder] = {}

    def add(self, entry: Entry) -> None:
        """It has started or changed."""
        if not entry.job.preemptible:
            self.remove(entry)
        elif order := self._order_with(entry):
            order.add(entry)

    def remove(self, entry: Entry) -> None:
        if order := self._order_with(entry):
            order.remove(entry)

    def giving_way_to(self, entry: Entry) -> Candidates:
        """By priority or rank, or because they are leaving. Clusters where they hold too few GPUs are left out."""
        found: Candidates = {}
        rank: float = entry.key[1]
        for cluster in entry.shape.options:
            jobs = self._order_of(cluster).behind(entry.job.priority, self._margin * rank)
            if self._state.plans:
                jobs = list(dict.fromkeys(self._leaving(cluster) + jobs))
            if entry.shape.by_type and (types := self._state.find(GpuTypeStage)):
                jobs = [each for each in jobs if _may_give_its_type(types, entry, each)]
            if self._hold_enough(jobs, entry.shape, cluster) and self._fill_enough_nodes(jobs, entry.shape, cluster):
                found[cluster] = jobs
        return found

    def _order_with(self, entry: Entry) -> RunningOrder | None:
        """A cluster has none until a search needs it."""
        if not self._orders or not entry.allocation.tasks:
            return None
        return self._orders.get(self._state.ledger.cluster_of(entry.allocation))

    def _order_of(self, cluster: ClusterState) -> RunningOrder:
        if cluster not in self._orders:
            order = self._orders[cluster] = RunningOrder(self._state, self._rank_for_a_stop)
            for entry in self._state.preemptible[cluster]:
                order.add(entry)
        return self._orders[cluster]

    def _rank_for_a_stop(self, entry: Entry) -> float:
        """No job outranks one that has had all its stops."""
        return self._rank(entry) if entry.attempts <= self._stop_until else 0.0

    def _leaving(self, cluster: ClusterState) -> list[Entry]:
        here = self._state.preemptible[cluster]
        return [each for plan in self._state.plans for each in plan.leaving if each in here]

    def _hold_enough(self, jobs: list[Entry], shape: JobShape, cluster: ClusterState) -> bool:
        short = shape.whole_gpus - cluster.idle
        for each in jobs:
            short -= each.shape.whole_gpus or each.shape.count
            if short <= 0:
                return not shape.by_type or self._hold_enough_of_one_type(jobs, shape, cluster)
        return False

    def _fill_enough_nodes(self, jobs: list[Entry], shape: JobShape, cluster: ClusterState) -> bool:
        """In a long queue, most searches for whole nodes fail because each node has one job that must stay."""
        if not shape.simple or shape.largest.task or shape.whole_gpus < cluster.by_size[0][0]:
            return True
        clearable, nodes = ClearableNodes(shape, cluster, shape.options[cluster]), self._state.ledger.nodes
        needed = shape.tasks_in(cluster)
        for each in jobs:
            for task in each.allocation.tasks:
                clearable.free(nodes[task.node], task)
            if clearable.nodes.bit_count() >= needed:
                return True
        return False

    def _hold_enough_of_one_type(self, jobs: list[Entry], shape: JobShape, cluster: ClusterState) -> bool:
        freed = {name: idle_of_type(cluster, name) for name in shape.by_type}
        for each in jobs:
            for name in gpu_types_of(each.allocation, self._state.ledger) & freed.keys():
                freed[name] += each.shape.whole_gpus or each.shape.count
        return max(freed.values(), default=0) >= shape.whole_gpus


def _may_give_its_type(types: GpuTypeStage, entry: Entry, other: Entry) -> bool:
    return other.state is not RUNNING or other.job.priority < entry.job.priority or types.allows_stop(entry, other)


def most_idle(shape: JobShape) -> int:
    """With speeds, of any one type."""
    if shape.by_type:
        return max([sum([idle_of_type(cluster, name) for cluster in shape.options]) for name in shape.by_type])
    idle = 0
    for cluster in shape.options:
        idle += cluster.idle
    return idle

"""Where a job goes: the cluster that others need least, and there the node that wastes least in space and time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.fleet import NVLINK
from gpufleet.model.units import DAY
from gpufleet.policy.auto.stays import Stays
from gpufleet.policy.auto.waste import Waste
from gpufleet.policy.fragmentation import FreeResources
from gpufleet.policy.scoring import ScoredPlace, best_way
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.placement.stages import ChooseCluster
from gpufleet.scheduler.view import NodeChoice, SchedulerView

_SIZE_ALONE = 0.5  # the pressure on the largest cluster before any job has been seen
_GPU_NODE = 1000.0  # for a task without GPUs, so that it takes a GPU node's cores only if no other node has room


@dataclass
class LeastWaste(ScoredPlace):
    """The node whose expected waste rises least, and once jobs are seen to end, the one that lets others empty out.

    For that, two more terms decide among the best `look` nodes. `tight` weighs the share of the node left
    idle. `time` sends a job that is likely to stay for much of `horizon` seconds to where others will too.
    Jobs take few domains of the level `pack`, and leave empty ones whole.
    """

    uses_estimates = True

    tight: Annotated[float, Ge(0)] = 3.0
    time: Annotated[float, Ge(0)] = 10.0
    horizon: Annotated[float, Gt(0)] = DAY
    look: Annotated[int, Ge(1)] = 10
    pack: str = NVLINK

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._stays = Stays(state, self.tight, self.time, self.horizon, self.look)

    def on_demand(self) -> None:
        self._waste = Waste(self.state.demand.shares(), self.state.ledger.named.values())

    def score(self, left: FreeResources, task: TaskRequest) -> tuple[float, int] | None:
        ways = left.after(task)
        if not ways:
            return None
        before = self._waste(left) - (_GPU_NODE if left.kind.gpus and not task.gpus else 0.0)
        return best_way([(self._waste(after) - before, part) for part, after in ways], task)

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        if not self.state.estimator.informed or task.gpus == len(cluster.by_idle) - 1:
            return super().pick(entry, cluster, nodes, task)
        return self._stays.best_node(entry, self.ranked(cluster, nodes, task), nodes)


@dataclass
class LeastNeededCluster(ChooseCluster):
    """Spares the clusters that some jobs cannot do without: large gangs, or jobs tied to a type or a place.

    Each shape's demand for GPUs is spread over the clusters that can hold it, which gives each cluster a
    pressure. That counts `weight` against the node's score, among the first `look` clusters that fit.
    """

    uses_demand = True

    weight: Annotated[float, Ge(0)] = 3.0
    look: Annotated[int, Ge(1)] = 3

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self.enough = self.look
        self._edition = -1

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self._edition = -1

    def candidates(self, entry: Entry) -> Iterable[ClusterState]:
        shape = entry.shape
        if self._edition != self.state.demand.edition:
            self._edition = self.state.demand.edition
            self._pressure = self._pressures()
            self._orders: dict[JobShape, list[ClusterState]] = {}
        if shape not in self._orders:
            self._orders[shape] = order = sorted(shape.options, key=self._pressure.__getitem__)
            if not shape.gpus:
                order.sort(key=lambda cluster: all(node.size for node in cluster.nodes))
        return self._orders[shape]

    def score(self, entry: Entry, cluster: ClusterState, node_score: float) -> float:
        return node_score + self.weight * self._pressure[cluster]

    def _pressures(self) -> dict[ClusterState, float]:
        clusters, mix = self.state.ledger.clusters.values(), self.state.demand.shares()
        fleet, largest = sum(cluster.gpus for cluster in clusters), max(cluster.gpus for cluster in clusters)
        # Size counts a little from the start, or long jobs would settle in before the first large gang is seen.
        pressure = {cluster: _SIZE_ALONE * cluster.gpus / (largest or 1) for cluster in clusters}
        demand = sum(share * shape.gpus for shape, share in mix.items())
        for shape, share in mix.items():
            if shape.gpus and (room := sum(cluster.gpus for cluster in shape.options)):
                each = share * shape.gpus / demand * fleet / room
                for cluster in shape.options:
                    pressure[cluster] += each
        return pressure

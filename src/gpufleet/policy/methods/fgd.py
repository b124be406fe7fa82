"""Fragmentation gradient descent (Weng et al., USENIX ATC 2023) and its two baselines, as its simulator has them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt, Interval

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.units import CPU, GPU, UNLIMITED
from gpufleet.policy.fragmentation import Fragmentation, FreeResources
from gpufleet.policy.scoring import ScoredPlace, best_way
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.placement.stages import Place
from gpufleet.scheduler.view import NodeChoice


class _ShuffledTies(ScoredPlace):
    def turns(self, count: int) -> Sequence[int]:
        return self.state.random.sample(range(count), count)


@dataclass
class Fgd(_ShuffledTies):
    """The node whose fragmentation grows least, for the commonest shapes that together `cover` this share of jobs."""

    cover: Annotated[float, Interval(gt=0, le=1)] = 0.95

    def on_demand(self) -> None:
        # FGD tells shapes apart by everything but memory.
        alike: defaultdict[object, dict[JobShape, float]] = defaultdict(dict)
        for shape, share in self.state.demand.shares().items():
            alike[shape.request.map_groups(lambda group: group._replace(memory=0))._replace(clusters=())][shape] = share
        typical, covered = {}, 0.0
        for shapes in sorted(alike.values(), key=lambda shapes: -sum(shapes.values())):
            if covered < self.cover:
                typical[next(iter(shapes))] = sum(shapes.values())
                covered += sum(shapes.values())
        self._unusable = Fragmentation(
            {shape: share / covered for shape, share in typical.items()}, counts_memory=False
        )

    def score(self, left: FreeResources, task: TaskRequest) -> tuple[float, int] | None:
        ways = left.after(task)
        if not ways:
            return None
        before = self._unusable(left)
        return best_way([(-_percent(before - self._unusable(after)), part) for part, after in ways], task)


def _percent(gain: float) -> int:
    """The rounding is part of the method: it makes ties, and ties send pods to the same few nodes."""
    return math.floor(50 + 50 * math.tanh(gain / 2))  # a sigmoid that cannot overflow


@dataclass
class BestFit(_ShuffledTies):
    """The node with the least left, counting `cpus` CPUs as much as `gpus` GPUs, and on it the fullest GPU."""

    cpus: Annotated[float, Gt(0)] = 128.0
    gpus: Annotated[float, Gt(0)] = 8.0

    def score(self, left: FreeResources, task: TaskRequest) -> tuple[float, int] | None:
        ways = left.after(task)
        if not ways:
            return None
        part, after = ways[0]
        cpus = after.cpus / CPU if after.cpus < UNLIMITED / 2 else 0.0
        fullness = 1 - 0.5 * cpus / self.cpus - 0.5 * after.gpus / GPU / self.gpus
        return best_way([(-math.floor(100 * fullness), part)], task)


@dataclass
class AnyNode(Place):
    """A node drawn at random from those that fit, and on it a GPU drawn likewise."""

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        random = self.state.random
        fitting = [node for node in cluster.members(nodes & cluster.candidates(task)) if node.fits(task)]
        if not fitting:
            return None
        node, device = random.choice(fitting), None
        if task.share < GPU:
            device = random.choice([index for index, held in enumerate(node.used) if held + task.share <= GPU])
        # The least of n uniform draws, so that a cluster wins in proportion to its fitting nodes.
        return random.betavariate(1, len(fitting)), node, device

    def pick_whole(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, count: int) -> list[NodeState]:
        return self.state.random.sample(list(cluster.members(nodes)), min(count, nodes.bit_count()))

"""Which tasks must leave one node to make room on it, given a price for each."""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter

from gpufleet.ledger.nodes import NodeSet, NodeState
from gpufleet.model.allocation import TaskAllocation, TaskRequest
from gpufleet.model.rules import TaskRules
from gpufleet.model.units import GPU
from gpufleet.scheduler.placement.scratch import ScratchNode, ScratchNodeWithRules

Price = Callable[[TaskAllocation], float]
"""Infinite for a task that must stay. The same for all tasks of an allocation that have as many GPUs."""

Total = Callable[[list[float]], float]
"""Combines one or more prices: `sum` or `max`."""

COST_THEN_TIGHTEST = attrgetter("cost", "node.idle")
_MOST_TO_COMBINE = 10  # tasks of one node


class VictimSet:
    """Once `victims` have gone, `copies` of `task` fit this node.

    It stands for all of `nodes`, of which `node` is the first: they cost the same, and the same job is in the way.
    """

    def __init__(
        self, cost: float, node: NodeState, task: TaskRequest, copies: int, victims: list[TaskAllocation]
    ) -> None:
        self.cost, self.node, self.task, self.copies, self.victims = cost, node, task, copies, victims
        self.nodes: NodeSet = node.bit


def nodes_of(sets: Iterable[VictimSet]) -> NodeSet:
    nodes = 0
    for each in sets:
        nodes |= each.nodes
    return nodes


class NodeVictims:
    """If it is `exact`, every set of a node's few tasks is weighed."""

    def __init__(self, price: Price, total: Total, exact: bool) -> None:
        self.price, self.total, self.exact = price, total, exact
        self.claimed: dict[NodeState, ScratchNode] = {}  # as the job's earlier groups leave them

    def copy(self) -> "NodeVictims":
        other = NodeVictims(self.price, self.total, self.exact)
        other.claimed = {node: ScratchNode(scratch) for node, scratch in self.claimed.items()}
        return other

    def clear(
        self, node: NodeState, task: TaskRequest, copies: int = 1, rules: TaskRules | None = None
    ) -> VictimSet | None:
        """Take the cheapest tasks off until the copies fit, then put back those that need not go."""
        claimed = self.claimed.get(node) if self.claimed else None
        only_every_gpu = task.gpus == node.size and task.share == GPU and not (task.cpus or task.memory)
        if only_every_gpu and copies == 1 and not (claimed or node.mixed or rules):
            return self.clear_every_gpu(node, task)
        scratch = ScratchNodeWithRules(claimed or node, rules) if rules else ScratchNode(claimed or node)
        if scratch.holds(task, copies):
            return VictimSet(0.0, node, task, copies, [])
        gone: list[tuple[float, TaskAllocation]] = []
        for price, victim in sorted([(self.price(each), each) for each in scratch.tasks]):
            if price == math.inf:
                break
            scratch.post(victim, -1)
            if scratch.holds(task, copies):
                prices, victims = [price], [victim]
                for price, victim in reversed(gone):
                    scratch.post(victim, 1)
                    if not scratch.holds(task, copies):
                        scratch.post(victim, -1)
                        prices.append(price)
                        victims.append(victim)
                found = VictimSet(self.total(prices), node, task, copies, victims)
                if not self.exact or len(victims) == 1:
                    return found
                for victim in victims:
                    scratch.post(victim, 1)
                return self._improved(found, scratch)
            gone.append((price, victim))
        return None

    def _improved(self, best: VictimSet, scratch: ScratchNode) -> VictimSet:
        """Taking the cheapest first can overshoot, as when two tasks of 2 GPUs go where one of 3 would do."""
        priced = sorted([(price, each) for each in scratch.tasks if (price := self.price(each)) < best.cost])
        priced = priced[-_MOST_TO_COMBINE:]

        def extend(first: int, cost: float, victims: list[TaskAllocation]) -> None:
            for index in range(first, len(priced)):
                price, victim = priced[index]
                if cost + price >= best.cost:
                    return
                scratch.post(victim, -1)
                if scratch.holds(best.task, best.copies):
                    best.cost, best.victims = cost + price, [*victims, victim]
                else:
                    extend(index + 1, cost + price, [*victims, victim])
                scratch.post(victim, 1)

        extend(0, 0.0, [])
        return best

    def clear_every_gpu(self, node: NodeState, task: TaskRequest) -> VictimSet | None:
        prices, victims, price_of = [], [], self.price
        for victim in node.tasks:
            if victim.devices:
                if (price := price_of(victim)) == math.inf:
                    return None
                prices.append(price)
                victims.append(victim)
        return VictimSet(self.total(prices) if prices else 0.0, node, task, 1, victims)

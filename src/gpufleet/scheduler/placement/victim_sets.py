"""Which nodes are cheapest to clear for a job, given a price for each task that is in the way?

Priced in harm and summed, the answer is the victims of a preemption. Priced in expected end times and
taking the latest, it is a reservation.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from heapq import heapify, heappop, heappush
from itertools import groupby, islice
from operator import attrgetter

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState, first_nodes
from gpufleet.ledger.rules import allowed_nodes
from gpufleet.model.allocation import TaskAllocation, TaskRequest
from gpufleet.model.rules import TaskRules
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.shape import GroupShape, JobShape, size_of_task
from gpufleet.scheduler.placement.domains import domains_among, need_of, within_limits
from gpufleet.scheduler.placement.fewest import Step, cheapest_domains, cheapest_for_equal_parts, cheapest_segments
from gpufleet.scheduler.placement.gang import group_orders
from gpufleet.scheduler.placement.rules import GroupNodes, affinity_domains
from gpufleet.scheduler.placement.scratch import ScratchNode, ScratchNodeWithRules

Price = Callable[[TaskAllocation], float]
"""Infinite for a task that must stay. The same for all tasks of an allocation that have as many GPUs."""

Total = Callable[[list[float]], float]
"""Combines one or more prices: `sum` or `max`."""

_MOST_TO_COMBINE = 10  # tasks of one node
_COST, _FIRST_NODE = attrgetter("cost"), attrgetter("node.index")
_COST_THEN_TIGHTEST = attrgetter("cost", "node.idle")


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


def cheapest_victim_sets(
    shape: JobShape, cluster: ClusterState, nodes: NodeSet, price: Price, total: Total, exact: bool = False
) -> list[VictimSet] | None:
    """Sets that together make room for the whole job. With `max` the dearest of them is the least possible."""
    if shape.simple:
        if cluster.gangs and _suits_search_by_gangs(shape.largest, cluster, nodes):
            return _Search(cluster, price, total, exact).by_gangs(shape.largest, nodes)
        return _Search(cluster, price, total, exact).among(shape.largest, nodes)
    found = []
    for near in affinity_domains(shape, cluster, nodes, idle_only=False):
        for within in within_limits(shape, cluster, nodes, near, _Search(cluster, price, total, exact).choose_domains):
            for groups in group_orders(shape, cluster):
                if way := _Search(cluster, price, total, exact).for_groups(groups, nodes, within):
                    found.append(way)
                    break
    return min(found, key=lambda sets: total([each.cost for each in sets]), default=None)


def _suits_search_by_gangs(group: GroupShape, cluster: ClusterState, nodes: NodeSet) -> bool:
    """Whether it fills whole nodes, it makes no difference which of these, and few need a price of their own."""
    limited = cluster.with_cpu_limit * bool(group.spec.cpus) | cluster.with_memory_limit * bool(group.spec.memory)
    if group.task or len(cluster.by_size) != 1 or nodes & (limited | cluster.mixed):
        return False
    singles = nodes & ~cluster.by_idle[-1]
    for gang in cluster.gangs.values():
        singles &= ~gang
    return 4 * singles.bit_count() < nodes.bit_count()


class _Search:
    def __init__(self, cluster: ClusterState, price: Price, total: Total, exact: bool) -> None:
        self.cluster, self.price, self.total, self.exact = cluster, price, total, exact
        self.claimed: dict[NodeState, ScratchNode] = {}  # as the job's earlier groups leave them

    def for_groups(self, groups: Sequence[GroupShape], nodes: NodeSet, within: GroupNodes) -> list[VictimSet] | None:
        found, unused = list[VictimSet](), nodes  # by the groups that are spread
        with ExitStack() as undo:
            for group in groups:
                usable = (unused if group.spec.spread else nodes) & within.get(group, nodes)
                usable &= group.nodes.get(self.cluster, 0)
                required = group.spec.topology_required
                domains = domains_among(self.cluster, group.spec.topology, usable) if required else [usable]
                sets = min(filter(None, [self.among(group, each) for each in domains]), key=self._cost_of, default=None)
                if sets is None:
                    return None
                for each in sets:
                    self._claim(each, group.spec.rules, undo)
                    unused &= ~(each.node.bit * group.spec.spread)
                found += sets
        return found

    def _claim(self, chosen: VictimSet, rules: TaskRules | None, undo: ExitStack) -> None:
        """Later tasks see the victims gone and the copies there. The tags are in the ledger until `undo` closes."""
        scratch = self.claimed.setdefault(chosen.node, ScratchNode(chosen.node))
        scratch.replace(chosen.victims, chosen.task, chosen.copies)
        occupancy, name = self.cluster.occupancy, chosen.node.spec.name
        if occupancy.hosts:
            leaving = [tag for victim in chosen.victims for tag in occupancy.tags_of(victim)]
            undo.enter_context(occupancy.supposing(name, leaving, -1))
            undo.enter_context(occupancy.supposing(name, rules.tags * chosen.copies if rules else (), 1))

    def choose_domains(self, groups: Sequence[GroupShape], domains: list[NodeSet], most: int) -> list[NodeSet]:
        """A `ChooseDomains`: each by itself, or the few in which room is cheapest."""
        if most == 1:
            return domains
        group, need = max(groups, key=size_of_task), need_of(groups)
        steps = {each: self._steps(group, each & group.nodes.get(self.cluster, 0), need) for each in domains}
        return list({sum(choose(steps, need, most)): 0 for choose in (cheapest_domains, cheapest_for_equal_parts)})

    def _steps(self, group: GroupShape, nodes: NodeSet, need: int) -> list[Step]:
        """Room in the units of `need_of`, in the order in which it would be taken."""
        if group.task is None:
            wholes = [self._clear(node, group.part(node.size)) for node in self._up(nodes) if node.size]
            return sorted((each.cost, each.node.size) for each in wholes if each)
        size = group.spec.segment or 1
        parts = domains_among(self.cluster, group.segment_level, nodes) if group.spec.segment else [nodes]
        costs = [self._costs(group, group.task, each, need) for each in parts]
        firsts = [(each, first) for each in costs for first in range(0, len(each) - size + 1, size)]
        return sorted((self.total(each[first : first + size]), size) for each, first in firsts)

    def _costs(self, group: GroupShape, task: TaskRequest, nodes: NodeSet, most: int) -> list[float]:
        return [cost for cost, _ in islice(self._each_copy(group, task, self._up(nodes)), most)]

    def _up(self, nodes: NodeSet) -> list[NodeState]:
        return [node for node in self.cluster.members(nodes) if node.up]

    def among(self, group: GroupShape, nodes: NodeSet) -> list[VictimSet] | None:
        if not group.spec.segment or group.task is None:
            return self._for_tasks(group, group.count, nodes)
        domains = domains_among(self.cluster, group.segment_level, nodes)
        costs = {domain: self._costs(group, group.task, domain, group.count) for domain in domains}
        counts = cheapest_segments(costs, group.count, group.spec.segment, self.total)
        parts = [self._for_tasks(group, count, domain) for domain, count in counts.items()]
        return [each for part in parts for each in part or ()] if parts and all(parts) else None

    def _for_tasks(self, group: GroupShape, count: int, nodes: NodeSet) -> list[VictimSet] | None:
        if not nodes or not (usable := self._up(nodes)):
            return None
        if group.task and group.spec.rules and group.spec.rules.required:
            trial = _Search(self.cluster, self.price, self.total, self.exact)
            trial.claimed = {node: ScratchNode(scratch) for node, scratch in self.claimed.items()}
            return trial._with_rules(group, group.task, count, group.spec.rules, usable)
        if group.task is None:
            return self._for_whole_nodes(group, usable)
        copies = [each for _, each in islice(self._each_copy(group, group.task, usable), count)]
        return list({each.node: each for each in copies}.values()) if len(copies) == count else None

    def _for_whole_nodes(self, group: GroupShape, nodes: list[NodeState]) -> list[VictimSet] | None:
        """Take the cheapest whole nodes one by one, and after each see whether one node could take the rest."""
        left, largest = group.whole_gpus, len(self.cluster.by_idle) - 1
        wholes: dict[NodeState, VictimSet | None] = {}
        parts = {size: group.part(size) for size, _ in self.cluster.by_size if size < left}
        only_gpus = not (group.spec.cpus or group.spec.memory or self.claimed or self.cluster.mixed)
        clear_whole = self._clear_every_gpu if only_gpus else self._clear
        for node in nodes if parts else ():
            if node.size in parts:
                wholes[node] = clear_whole(node, parts[node.size])
        cheapest_first = iter(sorted(filter(None, wholes.values()), key=_cost_then_largest))
        taken: dict[NodeState, VictimSet] = {}
        options: list[list[VictimSet]] = []
        while True:
            if left <= largest:
                part = group.part(left)
                lasts = [
                    self._clear(node, part) if node.size > left else wholes.get(node) or clear_whole(node, part)
                    for node in nodes
                    if node.size >= left and node not in taken
                ]
                if last := min(filter(None, lasts), key=_COST_THEN_TIGHTEST, default=None):
                    options.append([*taken.values(), last])
            for whole in cheapest_first:
                if whole.node.size < left:
                    break
            else:
                return options[0] if len(options) == 1 else min(options, key=self._cost_of, default=None)
            taken[whole.node] = whole
            left -= whole.node.size

    def by_gangs(self, group: GroupShape, nodes: NodeSet) -> list[VictimSet] | None:
        """What `_for_whole_nodes` finds on nodes of one size, at a cost that follows jobs and not nodes."""
        cluster, size = self.cluster, self.cluster.by_size[0][0]
        nodes &= cluster.by_size[0][1] & sum(cluster.by_idle)
        empty = nodes & cluster.by_idle[size] & ~cluster.crowded
        parts, wholes = [empty, *cluster.by_holder(nodes ^ empty)], (group.whole_gpus - 1) // size
        offers = self._clear_each(parts, nodes, group.part(size)) if wholes else []
        taken = 0
        for _, tied in groupby(sorted(offers, key=_COST), _COST):
            if not (missing := wholes - taken.bit_count()):
                break
            taken |= first_nodes(nodes_of(tied), missing)
        rest = group.part(group.whole_gpus - wholes * size)
        if taken.bit_count() < wholes or not (lasts := self._clear_each(parts, nodes ^ taken, rest)):
            return None
        last = min(lasts, key=_COST_THEN_TIGHTEST)
        last.nodes = last.node.bit
        return [*sorted(self._clear_each(parts, taken, group.part(size)), key=_COST), last]

    def _clear_each(self, parts: list[NodeSet], nodes: NodeSet, task: TaskRequest) -> list[VictimSet]:
        """One set for what each part has of these nodes, in order of their first nodes."""
        found = []
        for part in parts:
            if (alike := part & nodes) and (cleared := self._clear(self.cluster.first(alike), task)):
                cleared.nodes = alike
                found.append(cleared)
        return sorted(found, key=_FIRST_NODE)

    def _each_copy(
        self, group: GroupShape, task: TaskRequest, nodes: list[NodeState]
    ) -> Iterator[tuple[float, VictimSet]]:
        """Give each task in turn to the node where one more costs least: that cost, and all of the node's victims."""
        firsts = filter(None, [self._clear(node, task) for node in nodes])
        offers = [(each.cost, index, each) for index, each in enumerate(firsts)]
        heapify(offers)
        while offers:
            cost, index, best = heappop(offers)
            yield cost, best
            if not group.spec.spread and (more := self._clear(best.node, task, best.copies + 1)):
                heappush(offers, (more.cost if self.total is max else more.cost - best.cost, index, more))

    def _with_rules(
        self, group: GroupShape, task: TaskRequest, count: int, rules: TaskRules, nodes: list[NodeState]
    ) -> list[VictimSet] | None:
        """As `_each_copy`. Each task changes what the rules allow the next, and a victim may go for its tags alone."""
        taken: dict[NodeState, VictimSet] = {}
        offers: dict[NodeState, VictimSet | None] = {}
        allowed = 0
        with ExitStack() as undo:
            for _ in range(count):
                before, allowed = allowed, allowed_nodes(self.cluster.occupancy, rules, -1)
                for node in nodes:
                    if (node not in offers or node.bit & (allowed ^ before)) and not (
                        group.spec.spread and node in taken
                    ):
                        offers[node] = self._clear(node, task, rules=rules)
                if not (best := min(filter(None, offers.values()), key=_COST_THEN_TIGHTEST, default=None)):
                    return None
                del offers[best.node]
                self._claim(best, rules, undo)
                if earlier := taken.get(best.node):
                    cost = self.total([earlier.cost, best.cost])
                    best = VictimSet(cost, best.node, task, earlier.copies + 1, earlier.victims + best.victims)
                taken[best.node] = best
        return list(taken.values())

    def _clear(
        self, node: NodeState, task: TaskRequest, copies: int = 1, rules: TaskRules | None = None
    ) -> VictimSet | None:
        """Take the cheapest tasks off until the copies fit, then put back those that need not go."""
        claimed = self.claimed.get(node) if self.claimed else None
        only_every_gpu = task.gpus == node.size and task.share == GPU and not (task.cpus or task.memory)
        if only_every_gpu and copies == 1 and not (claimed or node.mixed or rules):
            return self._clear_every_gpu(node, task)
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

    def _clear_every_gpu(self, node: NodeState, task: TaskRequest) -> VictimSet | None:
        prices, victims, price_of = [], [], self.price
        for victim in node.tasks:
            if victim.devices:
                if (price := price_of(victim)) == math.inf:
                    return None
                prices.append(price)
                victims.append(victim)
        return VictimSet(self.total(prices) if prices else 0.0, node, task, 1, victims)

    def _cost_of(self, sets: Iterable[VictimSet]) -> float:
        return self.total([each.cost for each in sets])


def _cost_then_largest(victims: VictimSet) -> tuple[float, int]:
    return victims.cost, -victims.node.size

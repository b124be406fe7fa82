"""Which nodes are cheapest to clear for a job, given a price for each task that is in the way?

Priced in harm and summed, the answer is the victims of a preemption. Priced in expected end times and
taking the latest, it is a reservation.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from heapq import heapify, heappop, heappush
from itertools import islice

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.ledger.rules import allowed_nodes
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.rules import TaskRules
from gpufleet.scheduler.jobs.shape import GroupShape, JobShape, size_of_task
from gpufleet.scheduler.placement.domains import domains_among, need_of, within_limits
from gpufleet.scheduler.placement.fewest import Step, cheapest_domains, cheapest_for_equal_parts, cheapest_segments
from gpufleet.scheduler.placement.gang import group_orders
from gpufleet.scheduler.placement.gang_victims import search_by_gangs, suits_search_by_gangs
from gpufleet.scheduler.placement.node_victims import COST_THEN_TIGHTEST, NodeVictims, Price, Total, VictimSet
from gpufleet.scheduler.placement.rules import GroupNodes, affinity_domains
from gpufleet.scheduler.placement.scratch import ScratchNode


def cheapest_victim_sets(
    shape: JobShape, cluster: ClusterState, nodes: NodeSet, price: Price, total: Total, exact: bool = False
) -> list[VictimSet] | None:
    """Sets that together make room for the whole job. With `max` the dearest of them is the least possible."""
    victims = NodeVictims(price, total, exact)
    if shape.simple:
        if cluster.gangs and suits_search_by_gangs(shape.largest, cluster, nodes):
            return search_by_gangs(shape.largest, cluster, nodes, victims)
        return _Search(cluster, victims).among(shape.largest, nodes)
    found = []
    for near in affinity_domains(shape, cluster, nodes, idle_only=False):
        for within in within_limits(shape, cluster, nodes, near, _Search(cluster, victims.copy()).choose_domains):
            for groups in group_orders(shape, cluster):
                if way := _Search(cluster, victims.copy()).for_groups(groups, nodes, within):
                    found.append(way)
                    break
    return min(found, key=lambda sets: total([each.cost for each in sets]), default=None)


class _Search:
    def __init__(self, cluster: ClusterState, victims: NodeVictims) -> None:
        self.cluster, self.victims, self.total = cluster, victims, victims.total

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
        scratch = self.victims.claimed.setdefault(chosen.node, ScratchNode(chosen.node))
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
            wholes = [self.victims.clear(node, group.part(node.size)) for node in self._up(nodes) if node.size]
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
            trial = _Search(self.cluster, self.victims.copy())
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
        only_gpus = not (group.spec.cpus or group.spec.memory or self.victims.claimed or self.cluster.mixed)
        clear_whole = self.victims.clear_every_gpu if only_gpus else self.victims.clear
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
                    self.victims.clear(node, part) if node.size > left else wholes.get(node) or clear_whole(node, part)
                    for node in nodes
                    if node.size >= left and node not in taken
                ]
                if last := min(filter(None, lasts), key=COST_THEN_TIGHTEST, default=None):
                    options.append([*taken.values(), last])
            for whole in cheapest_first:
                if whole.node.size < left:
                    break
            else:
                return options[0] if len(options) == 1 else min(options, key=self._cost_of, default=None)
            taken[whole.node] = whole
            left -= whole.node.size

    def _each_copy(
        self, group: GroupShape, task: TaskRequest, nodes: list[NodeState]
    ) -> Iterator[tuple[float, VictimSet]]:
        """Give each task in turn to the node where one more costs least: that cost, and all of the node's victims."""
        firsts = filter(None, [self.victims.clear(node, task) for node in nodes])
        offers = [(each.cost, index, each) for index, each in enumerate(firsts)]
        heapify(offers)
        while offers:
            cost, index, best = heappop(offers)
            yield cost, best
            if not group.spec.spread and (more := self.victims.clear(best.node, task, best.copies + 1)):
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
                        offers[node] = self.victims.clear(node, task, rules=rules)
                if not (best := min(filter(None, offers.values()), key=COST_THEN_TIGHTEST, default=None)):
                    return None
                del offers[best.node]
                self._claim(best, rules, undo)
                if earlier := taken.get(best.node):
                    cost = self.total([earlier.cost, best.cost])
                    best = VictimSet(cost, best.node, task, earlier.copies + 1, earlier.victims + best.victims)
                taken[best.node] = best
        return list(taken.values())

    def _cost_of(self, sets: Iterable[VictimSet]) -> float:
        return self.total([each.cost for each in sets])


def _cost_then_largest(victims: VictimSet) -> tuple[float, int]:
    return victims.cost, -victims.node.size

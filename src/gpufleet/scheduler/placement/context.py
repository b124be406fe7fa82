"""A job at a cluster that has a fabric: the ways to choose its nodes by leaf, and to wire them up."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter

import numpy as np

from gpufleet.fabric.contention import flows_of
from gpufleet.fabric.links import Links
from gpufleet.fabric.routing import Paths, Router
from gpufleet.fabric.subnet import Room, find_subnet, joined_uplinks, spine_masks
from gpufleet.fabric.traffic import layout_of, traffic_of
from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, Domain, NodeSet, NodeState
from gpufleet.model.allocation import Allocation, TaskAllocation, TaskRequest, Tasks
from gpufleet.model.arrays import Ints
from gpufleet.model.wiring import Routed, Wiring
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.placement.gang import fit_gang
from gpufleet.scheduler.placement.scratch import ScratchNode
from gpufleet.scheduler.placement.stages import Place
from gpufleet.scheduler.view import Offer

_TaskOnNode = tuple[NodeState, TaskRequest]

LinkSearch = Callable[[list[Room], int], Wiring | None]
"""Given leaves with room, the preferred first, and the links needed on each: enough of them, joined up."""


@dataclass(slots=True)
class PlacementContext:
    """Nothing here changes the ledger."""

    entry: Entry
    cluster: ClusterState
    links: Links
    nodes: NodeSet
    place: Place
    ledger: Ledger

    @property
    def ranks(self) -> int:
        return sum(each.task.gpus * each.count if each.task else each.whole_gpus for each in self.entry.shape.groups)

    # Nodes.

    def anywhere(self, among: NodeSet = -1) -> Offer | None:
        return fit_gang(self.entry, self.cluster, self.nodes & among, self.place, self.ledger)

    def one_leaf(self) -> Offer | None:
        """One node; else the fullest leaf that fits. Of empty nodes too, one on the fullest leaf is taken."""
        offer, among = self.anywhere(), -1
        if offer is None:
            return None
        if len(offer[1].tasks) == 1:
            node = self.ledger.nodes[offer[1].tasks[0].node]
            if node.idle < node.size or not node.size:
                return offer
            among = self.cluster.by_idle[node.size] & dict(self.cluster.by_size)[node.size]
        for leaf in self._fullest_first(self.entry.shape.whole_gpus):
            if leaf.nodes & among and (offer := self.anywhere(leaf.nodes & among)):
                return offer
        return None

    def fewest_leaves(self) -> Offer | None:
        """One leaf; else the emptiest leaves, until the fullest one that can takes the rest."""
        if (offer := self.one_leaf()) or not (offer := self.anywhere()):
            return offer
        usable = 0
        for group in self.entry.shape.groups:
            usable |= self.nodes & self.cluster.candidates(group.task or group.part(1))
        rooms = {leaf: self._room(leaf.nodes & usable) for leaf in self._fullest_first(0) if leaf.nodes & usable}
        leaves, taken, left = sorted(rooms, key=rooms.__getitem__), 0, self.entry.shape.whole_gpus
        while len(leaves) > 1:
            emptiest = leaves.pop()
            taken, left = taken | emptiest.nodes, left - rooms[emptiest]
            for leaf in leaves:
                if leaf.idle >= left and (nearer := self.anywhere(taken | leaf.nodes)):
                    return nearer
        return offer

    def by_leaf(self, tasks: Tasks) -> Tasks:
        """Ranks consecutive on each leaf. The largest parts go first, where halving-doubling aligns with them."""
        parts: dict[int, list[TaskAllocation]] = {}
        for task in sorted(tasks):
            parts.setdefault(self._leaf_of(task.node), []).append(task)
        return tuple(task for part in sorted(parts.values(), key=_ranks, reverse=True) for task in part)

    # Shared links.

    def router(self, tasks: Tasks) -> Router | None:
        """For ranks in this order. None if they are all on one leaf."""
        leaves, layout = layout_of(tasks, self._leaf_of)
        if len(leaves) < 2:
            return None
        return Router(self.links, leaves, traffic_of(self.entry.job.request.collective, layout))

    def ports(self, tasks: Tasks) -> Ints:
        """Each rank's position among the GPUs of its leaf."""
        return np.array([self.ledger.nodes[task.node].first_port + device for task in tasks for device in task.devices])

    def wiring(self, router: Router, paths: Paths, routed: Routed = Routed.PINNED) -> Wiring:
        flows = flows_of(self.links.fabric, router.leaves, router.traffic, paths)
        return Wiring(routed, router.leaves, flows, sends=self.entry.job.comm_share > 0)

    # Links of its own.

    def isolated(self, even: bool = False, lean: bool = True, search: LinkSearch | None = None) -> Offer | None:
        """Leaves and links for the job alone, with the most GPUs on each leaf that can be had, on the fullest leaves.

        `even` allows only equal parts. A leaf needs a link for each GPU of the largest part, but a `lean` ring
        only for those of one node. A job that is split over nodes takes empty ones here, even for its last part.
        """
        search = search or self._fixed_search()
        if not self.entry.shape.simple:
            return self._isolated_where_placed(even, lean, search)
        places = {leaf.number: found for leaf in self._fullest_first(1) if (found := list(self._places_on(leaf)))}
        amounts = {leaf: [0, *accumulate(task.gpus for _, task in found)] for leaf, found in places.items()}
        ranks = self.ranks
        for part in sorted({amount for each in amounts.values() for amount in each if 0 < amount < ranks})[::-1]:
            paths = self._paths(part, lean)
            if paths > self.links.fabric.uplinks or (even and ranks % part):
                continue
            most = {leaf: max(amount for amount in each if amount <= part) for leaf, each in amounts.items()}
            rooms = [(leaf, room) for leaf, room in most.items() if room == part or (room and not even)]
            if wiring := search(rooms, paths):
                chosen = [place for leaf in wiring.leaves for place in places[leaf][: amounts[leaf].index(most[leaf])]]
                return 0.0, Allocation(self._allocate(chosen), wiring)
        return None

    def _isolated_where_placed(self, even: bool, lean: bool, search: LinkSearch) -> Offer | None:
        """For tasks that differ, or have a topology to keep, nodes are chosen first and links second."""
        if not (offer := self.fewest_leaves()):
            return None
        tasks = self.by_leaf(offer[1].tasks)
        ranks = Counter(self._leaf_of(task.node) for task in tasks for _ in task.devices)
        if len(ranks) < 2:
            return offer
        paths = self._paths(max(ranks.values()), lean)
        if paths > self.links.fabric.uplinks or (even and len(set(ranks.values())) > 1):
            return None
        if not (wiring := search(list(ranks.items()), paths)):
            return None
        position = {leaf: index for index, leaf in enumerate(wiring.leaves)}
        in_order = sorted(tasks, key=lambda task: position.get(self._leaf_of(task.node), len(position)))
        return offer[0], Allocation(tuple(in_order), wiring)

    def _paths(self, part: int, lean: bool) -> int:
        ring = lean and self.entry.job.request.collective == "ring" and self.entry.shape.whole_gpus
        return min(part, len(self.cluster.by_idle) - 1) if ring else part

    def _fixed_search(self) -> LinkSearch:
        unused = self.links.by_spine(self.links.unused())
        masks = spine_masks(unused)

        def search(rooms: list[Room], paths: int) -> Wiring | None:
            if not (found := find_subnet(rooms, masks, self.ranks, paths)):
                return None
            leaves = [leaf for leaf, _ in found]
            return Wiring(Routed.ISOLATED, tuple(leaves), own=joined_uplinks(unused[leaves], paths))

        return search

    def _allocate(self, places: list[_TaskOnNode]) -> Tasks:
        group, left, tasks = self.entry.shape.largest, self.ranks, []
        with self.ledger.trial():
            for node, task in places:
                if left > 0:
                    tasks.append(node.allocate(self.entry.job.id, task if task.gpus <= left else group.part(left)))
                    left -= task.gpus
                    if group.task:
                        self.ledger.book(Allocation((tasks[-1],)))
        return tuple(tasks)

    def _places_on(self, leaf: Domain) -> Iterator[_TaskOnNode]:
        """The tasks that a leaf could take, the largest first."""
        group, cluster, nodes = self.entry.shape.largest, self.cluster, self.nodes & leaf.nodes
        if task := group.task:
            for node in cluster.members(nodes & cluster.candidates(task)):
                yield from [(node, task)] * ScratchNode(node).count(task, most=1 if group.spec.spread else group.count)
            return
        for size, of_size in cluster.by_size:
            if size < group.whole_gpus:
                part = group.part(size)
                empty = cluster.members(cluster.by_idle[size] & of_size & nodes)
                yield from ((node, part) for node in empty if node.fits(part))

    def _room(self, nodes: NodeSet) -> int:
        """About how many of the job's GPUs these nodes could take."""
        by_idle, task = self.cluster.by_idle, self.entry.shape.largest.task
        if task is None:
            return sum(size * (by_idle[size] & alike & nodes).bit_count() for size, alike in self.cluster.by_size)
        return sum((idle - idle % (task.gpus or 1)) * (each & nodes).bit_count() for idle, each in enumerate(by_idle))

    def _fullest_first(self, idle: int) -> list[Domain]:
        least = idle if self.entry.shape.whole_gpus else 0
        return sorted([leaf for leaf in self.cluster.leaves if leaf.idle >= least], key=attrgetter("idle"))

    def _leaf_of(self, node: int) -> int:
        leaf = self.ledger.nodes[node].leaf
        assert leaf
        return leaf.number


def _ranks(tasks: list[TaskAllocation]) -> int:
    return sum(len(task.devices) for task in tasks)

"""Finds a job a place by asking the `cluster`, `network` and `place` stages in turn."""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter

from gpufleet.fabric.links import Links
from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.ledger.rules import allowed_nodes
from gpufleet.model.allocation import Allocation
from gpufleet.model.reason import Cause, Reason
from gpufleet.scheduler.hooks import Hooks
from gpufleet.scheduler.jobs.gpu_types import OnOneType
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import GroupShape, JobShape
from gpufleet.scheduler.placement.context import PlacementContext
from gpufleet.scheduler.placement.domains import domains_among
from gpufleet.scheduler.placement.gang import fit_gang, nearest_domain
from gpufleet.scheduler.placement.network import NetworkStage
from gpufleet.scheduler.placement.stages import ChooseCluster, Place
from gpufleet.scheduler.placement.weighted_limits import nodes_over_limit
from gpufleet.scheduler.plugin import ReservedNodes
from gpufleet.scheduler.view import NodesByCluster, Offer


class PolicyPlacer:
    def __init__(
        self, ledger: Ledger, hooks: Hooks, choose: ChooseCluster | None, place: Place, network: NetworkStage
    ) -> None:
        self._ledger, self._hooks = ledger, hooks
        self._choose, self._place, self._network = choose, place, network
        self.type_cost: Callable[[Entry, str], float] | None = None  # of each type of GPU; the lowest that fits wins

    def offer(self, entry: Entry, avoid: NodesByCluster | None = None) -> Offer | None:
        if entry.shape.by_type:
            return self._offer_on_one_type(entry, avoid)
        if self._ledger.quotas.weights.given:
            avoid = nodes_over_limit(entry, self._ledger, avoid)
        choose, options, whole_gpus = self._choose, entry.shape.options, entry.shape.whole_gpus
        best, wanted = None, choose.enough if choose else math.inf
        for cluster in choose.candidates(entry) if choose else options:
            if whole_gpus > cluster.idle:
                continue
            nodes = options[cluster] & ~avoid.get(cluster, 0) if avoid else options[cluster]
            if cluster.links:
                offer = self._fit_with_links(entry, cluster, cluster.links, nodes)
            else:
                offer = fit_gang(entry, cluster, nodes, self._place, self._ledger)
            if offer:
                if choose:
                    offer = choose.score(entry, cluster, offer[0]), offer[1]
                if best is None or offer[0] < best[0]:
                    best = offer
                wanted -= 1
                if not wanted:
                    break
        return best

    def fit(self, entry: Entry, cluster: ClusterState, nodes: NodeSet) -> Allocation | None:
        if entry.shape.by_type:
            return self._fit_on_one_type(entry, cluster, nodes)
        if self._ledger.quotas.weights.given:
            nodes &= ~nodes_over_limit(entry, self._ledger).get(cluster, 0)
        if cluster.links:
            offer = self._fit_with_links(entry, cluster, cluster.links, nodes)
        else:
            offer = fit_gang(entry, cluster, nodes, self._place, self._ledger)
        return offer and offer[1]

    def permitted_fit(self, entry: Entry) -> Allocation | None:
        """Where the job could start now, within its limits and without delaying a reservation."""
        if self.limit_reached(entry) or not (offer := self.offer(entry)):
            return None
        if reserved := self.reserved_against(entry):
            offer = self.offer(entry, reserved.nodes)
        return offer and offer[1]

    def permitted_nodes(self, entry: Entry) -> Iterator[tuple[GroupShape, NodesByCluster]]:
        """Where a job of one task may start now, whether or not there is room. With speeds, its best type first."""
        reserved = self.reserved_against(entry)
        avoid = reserved.nodes if reserved else {}
        if self._ledger.quotas.weights.given:
            avoid = nodes_over_limit(entry, self._ledger, avoid)
        by_type = self._cheapest_types_first(entry) if self.type_cost else []
        for shape in [shape for _, shape in by_type] or [entry.shape]:
            spec, permitted = shape.largest.spec, {}
            for cluster, nodes in shape.options.items():
                nodes &= ~avoid.get(cluster, 0)
                if spec.topology_required:
                    nodes = sum(domains_among(cluster, spec.topology, nodes))
                permitted[cluster] = allowed_nodes(cluster.occupancy, spec.rules, nodes) if spec.rules else nodes
            yield shape.largest, permitted

    def limit_reached(self, entry: Entry) -> Reason | None:
        return self._hooks.check_limits(entry) if self._hooks.check_limits else None

    def under_limits(self, entries: list[Entry]) -> list[Entry]:
        check = self._hooks.check_limits
        return [entry for entry in entries if not check(entry)] if check else entries

    def is_within_limits(self, entry: Entry, allocation: Allocation) -> bool:
        """Whether the job may start there, even if others have yet to leave it."""
        limit, quotas = self.limit_reached(entry), self._ledger.quotas
        if not quotas.weights.given or (limit and limit.cause not in (Cause.TEAM_LIMIT, Cause.WEIGHTED_LIMIT)):
            return not limit
        return quotas.has_room([(entry.job, quotas.weights.of(allocation, self._ledger.nodes))])

    def reserved_against(self, entry: Entry) -> ReservedNodes | None:
        return self._hooks.reserved_against(entry) if self._hooks.reserved_against else None

    def _offer_on_one_type(self, entry: Entry, avoid: NodesByCluster | None) -> Offer | None:
        best, least = None, math.inf
        for cost, shape in self._cheapest_types_first(entry):
            if cost > least:
                break
            with OnOneType(entry, shape):
                offer = self.offer(entry, avoid)
            if offer and (best is None or offer[0] < best[0]):
                best, least = offer, cost
        return best

    def _fit_on_one_type(self, entry: Entry, cluster: ClusterState, nodes: NodeSet) -> Allocation | None:
        for _, shape in self._cheapest_types_first(entry):
            if usable := nodes & shape.options.get(cluster, 0):
                with OnOneType(entry, shape):
                    if allocation := self.fit(entry, cluster, usable):
                        return allocation
        return None

    def _cheapest_types_first(self, entry: Entry) -> list[tuple[float, JobShape]]:
        cost = self.type_cost
        costs = [(cost(entry, name) if cost else 0.0, shape) for name, shape in entry.shape.by_type.items()]
        return sorted(costs, key=itemgetter(0))

    def _fit_with_links(self, entry: Entry, cluster: ClusterState, links: Links, nodes: NodeSet) -> Offer | None:
        if entry.shape.whole_gpus > cluster.idle:
            return None
        # A network stage sees only leaves, and would take one even if that cut the job across NVLink domains.
        near = nearest_domain(entry, cluster, nodes, self._place, self._ledger)
        if near and (
            offer := self._network.fit(PlacementContext(entry, cluster, links, near, self._place, self._ledger))
        ):
            return offer
        return self._network.fit(PlacementContext(entry, cluster, links, nodes, self._place, self._ledger))

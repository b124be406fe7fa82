"""Restricts a job to the clusters, clouds and nodes that are open to it, before the scheduler sees it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache

from gpufleet.backends.base import JobSpec
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.node_index import NodeIndex
from gpufleet.formats.backends.live_fleet import LiveFleet
from gpufleet.model.job import Job, NodeName

_RENEWAL_NOTICE = 30.0  # seconds for a renewal or a stop to reach the cluster before its own deadline acts

_ByCluster = tuple[tuple[str, frozenset[str] | None], ...]


class PlacementConstraints:
    """For one state of the fleet. Make a new one when that changes."""

    def __init__(self, fleet: LiveFleet, nodes: NodeIndex) -> None:
        self.backend_of = {cloud: name for name, backend in fleet.backends.items() for cloud in backend.clouds}
        self._owned, self._nodes = {cluster.name for cluster in fleet.fleet.clusters}, nodes
        # Jobs with the same constraints share one set, which is then hashed once and compared by identity.
        self._node_set: Callable[[_ByCluster], frozenset[NodeName] | None] = lru_cache(4096)(self._make_node_set)

    def apply(self, record: JobRecord, now: float, may_rent: bool) -> Job:
        job, named = record.job, record.submission.clusters if record.submission else ()
        specs = self._specs(record)
        places = [each for name, spec in specs.items() for each in self._places(name, spec)]
        places = [each for each in places if not named or each in named]
        groups = []
        for index, group in enumerate(job.request.groups):
            nodes = self._node_set(tuple((name, spec.nodes_of(index)) for name, spec in specs.items()))
            if record.avoids and not record.run:
                others = (frozenset(self._nodes.fleet.node_names) if nodes is None else nodes) - record.avoids
                if any(cluster in places for cluster, _ in others):
                    nodes = others
            rules = specs[record.cluster].rules_of(index) if record.cluster else None
            groups.append(group._replace(nodes=nodes, rules=rules))
        may_be_stopped = record.managed and not (record.run and now < record.protected_until)
        return replace(
            job,
            # No clusters would mean any, so a job with nowhere to go is given a name that no cluster has.
            request=job.request._replace(groups=tuple(groups), clusters=tuple(places) or named or ("",)),
            checkpointable=job.checkpointable and may_be_stopped,
            yields_to_priority=job.yields_to_priority and may_be_stopped,
            restartable=job.restartable and record.managed,
            reports_saves=job.periodic,
            may_burst=job.may_burst and record.managed and (may_rent or record.run is not None),
            grace=job.grace + _RENEWAL_NOTICE,
        )

    def _specs(self, record: JobRecord) -> Mapping[str, JobSpec]:
        if record.cluster:
            return {record.cluster: record.specs.get(record.cluster) or JobSpec(record.job, ())}
        return {name: spec for name, spec in record.specs.items() if (name, "") not in record.avoids} or record.specs

    def _places(self, backend: str, spec: JobSpec) -> list[str]:
        clouds = [cloud for cloud, its in self.backend_of.items() if its == backend]
        return [backend] * (backend in self._owned) + [c for c in clouds if spec.clouds is None or c in spec.clouds]

    def _make_node_set(self, allowed: _ByCluster) -> frozenset[NodeName] | None:
        if all(nodes is None for _, nodes in allowed):
            return None
        return frozenset(
            (cluster, node)
            for cluster, nodes in allowed
            for node in (self._nodes.names(cluster) if nodes is None else nodes)
        )

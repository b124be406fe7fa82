"""Says why a job does not fit: for now, or ever."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.fleet import NVLINK
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.job import ONE_LEAF, Job, Request, TaskGroup
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import CPU, GIB, GPU
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue
from gpufleet.scheduler.jobs.shape import GroupShape, JobShape
from gpufleet.scheduler.placement.context import PlacementContext
from gpufleet.scheduler.placement.empty_nodes import empty_nodes_for
from gpufleet.scheduler.placement.gang import fit_gang
from gpufleet.scheduler.placement.network import NetworkStage
from gpufleet.scheduler.placement.rules import reason_for, unmet_rule
from gpufleet.scheduler.placement.stages import TightestFit


def probe_for(request: Request, ledger: Ledger) -> Entry:
    """A job that is in no queue, for trying a request on a ledger. It has no rules, since what they allow changes."""
    request = request.map_groups(lambda group: group._replace(rules=None) if group.rules else group)
    return Entry(Job("", 0.0, request), RequestClass(0, JobShape(request, ledger), WaitQueue()), 0)


def fitting_clusters(request: Request, ledger: Ledger, network: NetworkStage | None = None) -> Iterator[str]:
    """By best fit. Without a `network`, leaves and links are ignored."""
    probe, place = probe_for(request, ledger), TightestFit()
    for cluster, nodes in probe.shape.options.items():
        if network and cluster.links:
            offer = network.fit(PlacementContext(probe, cluster, cluster.links, nodes, place, ledger))
        else:
            offer = fit_gang(probe, cluster, nodes, place, ledger)
        if offer:
            yield cluster.name


def why_never(request: Request, empty: Ledger) -> Reason:
    """For a request that fits no cluster of the empty fleet: the first demand that cannot be met."""
    shape = JobShape(request, empty)
    if request.clusters and not any(name in empty.clusters for name in request.clusters):
        return Reason(Cause.NO_SUCH_CLUSTER, other="|".join(request.clusters))
    for group in () if shape.options else request.groups:
        anywhere = Request((group._replace(nodes=None),), request.clusters)
        if group.gpu_types and not JobShape(anywhere, empty).options:
            return Reason(Cause.NO_SUCH_GPU, other="|".join(group.gpu_types))
    if not shape.options and (request.node_selector or any(group.nodes is not None for group in request.groups)):
        return Reason(Cause.NO_SUCH_NODE)
    if not shape.options and request.gpu_types:
        return Reason(Cause.NO_SUCH_GPU, other="|".join(request.gpu_types))
    for each in shape.groups:
        usable = [node for cluster in shape.options for node in cluster.members(each.nodes[cluster])]
        largest = max((_gpus_for([each], node) for node in usable), default=0)
        if each.task and each.task.gpus > largest:
            return Reason(Cause.WORKER_TOO_LARGE, each.task.gpus, largest)
    by_cluster = [list(cluster.members(nodes)) for cluster, nodes in shape.options.items()]
    nodes = [node.spec for each in by_cluster for node in each]
    if _fits(request, empty):
        wanted = "on one leaf" if request.network == ONE_LEAF else "links of their own"
        return Reason(Cause.NO_SUCH_NETWORK, request.gpus / GPU, other=wanted)
    needs, request = _topology_needs(request), _without_topology(request)
    if needs and _fits(request, empty):
        for level in [need.level for need in needs]:
            if not any(
                each.nodes & nodes for cluster, nodes in shape.options.items() for each in cluster.domains(level)
            ):
                return Reason(Cause.NO_SUCH_LEVEL, other=level)
        unmet = _unmet(needs, empty)
        if len(unmet) == 1 and unmet[0].in_one:
            return Reason(Cause.NO_SUCH_DOMAIN, other=_domain_name(unmet[0].level))
        return Reason(Cause.NO_SUCH_TOPOLOGY, other=_described(unmet))
    if not _fits(_only_gpus(request), empty):
        most = max((sum(_gpus_for(shape.groups, node) for node in each) for each in by_cluster), default=0)
        return Reason(Cause.TOO_MANY_GPUS, request.gpus / GPU, most)
    if not _fits(request.map_groups(lambda group: group._replace(memory=0)), empty):
        return Reason(Cause.TOO_MANY_CPUS, request.cpus / CPU, max(node.cpus for node in nodes) / CPU)
    return Reason(Cause.TOO_MUCH_MEMORY, request.memory / GIB, max(node.memory for node in nodes) / GIB)


def why_not_now(shape: JobShape, ledger: Ledger) -> Reason:
    """Why a shape that fits nowhere at present does not."""
    if shape.by_type and shape.whole_gpus > 1:
        reasons = [why_not_now(each, ledger) for each in shape.by_type.values() if each.options]
        return max(reasons, key=lambda reason: reason.has)
    request, free, wired = shape.request, 0, False
    for cluster, nodes in shape.options.items():
        free += cluster.idle_among(nodes) * GPU + (0 if shape.whole_gpus else _free_shares(cluster, nodes))
        if cluster.mixed:
            free -= _idle_of_other_types(shape, cluster, nodes) * GPU
        wired = wired or cluster.links is not None
    if free < shape.gpus:
        cause = Cause.CAPACITY
    elif shape.has_rules and (reason := _kept_out_by_rules(shape, ledger, wired)):
        return reason
    elif wired and (any(empty_nodes_for(shape, *each) for each in shape.options.items()) or _fits(request, ledger)):
        cause = Cause.NETWORK_DOWN if _needs_failed_links(request, ledger) else Cause.NETWORK
    elif (request.cpus or request.memory) and _fits(_only_gpus(request), ledger):
        cause = Cause.CPU_OR_MEMORY
    elif shape.has_topology and (needs := _topology_needs(request)):
        return Reason(Cause.TOPOLOGY, shape.gpus / GPU, free / GPU, _described(_unmet(needs, ledger)))
    else:
        cause = Cause.FRAGMENTATION
    return Reason(cause, shape.gpus / GPU, free / GPU)


def _needs_failed_links(request: Request, ledger: Ledger) -> bool:
    """For one that has room, whether it has none without the nodes that failures in a fabric keep from the rest."""
    if not any(cluster.links and cluster.links.down for cluster in ledger.clusters.values()):
        return False
    probe = probe_for(request, ledger)
    for cluster, nodes in probe.shape.options.items():
        if links := cluster.links:
            context = PlacementContext(probe, cluster, links, nodes, TightestFit(), ledger)
            if context.anywhere(~context.named((links.cut_off - links.cabling.unplugged) | links.parted)):
                return False
    return True


class _TopologyNeed(NamedTuple):
    """One thing that a job requires of the topology. `alone` is its request without the others."""

    level: str
    words: str
    alone: Request
    in_one: bool = False


def _topology_needs(request: Request) -> list[_TopologyNeed]:
    plain, needs = _without_topology(request), list[_TopologyNeed]()

    def changed(index: int, **fields: Any) -> Request:
        groups = plain.groups
        return plain._replace(groups=(*groups[:index], groups[index]._replace(**fields), *groups[index + 1 :]))

    for index, group in enumerate(request.groups):
        if group.topology_required:
            alone = changed(index, topology=group.topology, topology_required=True)
            needs.append(_TopologyNeed(group.topology, f"in one {_domain_name(group.topology)}", alone, in_one=True))
        if group.segment:
            level = group.segment_topology or NVLINK
            words = f"with each {group.segment} of its tasks in one {_domain_name(level)}"
            needs.append(_TopologyNeed(level, words, changed(index, segment=group.segment, segment_topology=level)))
    for limit in request.max_domains:
        words = f"in one {_domain_name(limit.level)}" if limit.most == 1 else f"in {limit.most} {limit.level} domains"
        needs.append(_TopologyNeed(limit.level, words, plain._replace(max_domains=(limit,)), limit.most == 1))
    return needs


def _unmet(needs: list[_TopologyNeed], ledger: Ledger) -> list[_TopologyNeed]:
    """The first that cannot be met even by itself, or else all."""
    if len({need.words for need in needs}) == 1:
        return needs[:1]
    return next(([need] for need in needs if not _fits(need.alone, ledger)), needs)


def _described(needs: list[_TopologyNeed]) -> str:
    return " and ".join(dict.fromkeys([need.words for need in needs]))


def _domain_name(level: str) -> str:
    return "NVLink domain" if level == NVLINK else level


def _without_topology(request: Request) -> Request:
    return request.map_groups(TaskGroup.without_topology)._replace(max_domains=())


def _kept_out_by_rules(shape: JobShape, ledger: Ledger, wired: bool) -> Reason | None:
    """If it would fit but for its rules. The first is named if no one rule is to blame, and there is no network."""
    required = [rule for group in shape.request.groups if group.rules for rule in group.rules.required]
    if not required or not _fits(shape.request, ledger):
        return None
    return unmet_rule(shape, with_room=True) or (None if wired else reason_for(required[0]))


def _gpus_for(groups: list[GroupShape], node: NodeState) -> int:
    """How many of the node's GPUs are of a type that one of these groups can use."""
    if not node.mixed:
        return node.size
    wanted = [group.gpu_types for group in groups if group.spec.gpus]
    return sum(any(not types or gpu_type_key(each.type) in types for types in wanted) for each in node.spec.devices)


def _idle_of_other_types(shape: JobShape, cluster: ClusterState, nodes: NodeSet) -> int:
    task = shape.largest.task or shape.largest.part(1)
    mixed = cluster.members(cluster.mixed & nodes) if len(shape.groups) == 1 else ()
    return sum(node.idle - node.usable(task, node.used).count(0) for node in mixed if node.up)


def _free_shares(cluster: ClusterState, nodes: NodeSet) -> int:
    return sum(GPU - held for node in cluster.members(cluster.shared & nodes) for held in node.used if 0 < held < GPU)


def _fits(request: Request, ledger: Ledger) -> bool:
    return next(fitting_clusters(request, ledger), None) is not None


def _only_gpus(request: Request) -> Request:
    return request.map_groups(lambda group: group._replace(cpus=0, memory=0))

"""A search for whole nodes of one size, at a cost that follows the running jobs and not the nodes.

The nodes that a wide job has to itself cost the same to clear, so they are priced together.
"""

from itertools import groupby
from operator import attrgetter

from gpufleet.ledger.nodes import ClusterState, NodeSet, first_nodes
from gpufleet.model.allocation import TaskRequest
from gpufleet.scheduler.jobs.shape import GroupShape
from gpufleet.scheduler.placement.node_victims import COST_THEN_TIGHTEST, NodeVictims, VictimSet, nodes_of

_COST, _FIRST_NODE = attrgetter("cost"), attrgetter("node.index")


def suits_search_by_gangs(group: GroupShape, cluster: ClusterState, nodes: NodeSet) -> bool:
    """Whether it fills whole nodes, it makes no difference which of these, and few need a price of their own."""
    limited = cluster.with_cpu_limit * bool(group.spec.cpus) | cluster.with_memory_limit * bool(group.spec.memory)
    if group.task or len(cluster.by_size) != 1 or nodes & (limited | cluster.mixed):
        return False
    singles = nodes & ~cluster.by_idle[-1]
    for gang in cluster.gangs.values():
        singles &= ~gang
    return 4 * singles.bit_count() < nodes.bit_count()


def search_by_gangs(
    group: GroupShape, cluster: ClusterState, nodes: NodeSet, victims: NodeVictims
) -> list[VictimSet] | None:
    """The same nodes as a search that prices each by itself finds."""
    size, of_size = cluster.by_size[0]
    nodes &= of_size & sum(cluster.by_idle)  # those that are up
    empty = nodes & cluster.by_idle[size] & ~cluster.crowded
    parts = [empty, *cluster.by_holder(nodes ^ empty)]
    wholes = (group.whole_gpus - 1) // size  # all but the last node
    whole, rest = group.part(size), group.part(group.whole_gpus - wholes * size)
    offers = _clear_each(parts, nodes, whole, cluster, victims) if wholes else []
    taken = 0
    for _, tied in groupby(sorted(offers, key=_COST), _COST):
        if not (missing := wholes - taken.bit_count()):
            break
        taken |= first_nodes(nodes_of(tied), missing)
    if taken.bit_count() < wholes or not (lasts := _clear_each(parts, nodes ^ taken, rest, cluster, victims)):
        return None
    last = min(lasts, key=COST_THEN_TIGHTEST)
    last.nodes = last.node.bit
    return [*sorted(_clear_each(parts, taken, whole, cluster, victims), key=_COST), last]


def _clear_each(
    parts: list[NodeSet], nodes: NodeSet, task: TaskRequest, cluster: ClusterState, victims: NodeVictims
) -> list[VictimSet]:
    """One set for what each part has of these nodes, in order of their first nodes."""
    found = []
    for part in parts:
        if (alike := part & nodes) and (cleared := victims.clear(cluster.first(alike), task)):
            cleared.nodes = alike
            found.append(cleared)
    return sorted(found, key=_FIRST_NODE)

"""On a large fleet, a search for victims or for a reservation looks at a few nodes, and does not repeat at once."""

from gpufleet.ledger.nodes import ClusterState, NodeSet, first_nodes
from gpufleet.model.units import MINUTE
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.view import NodesByCluster

SEARCH_INTERVAL = MINUTE
"""For how long the outcome of such a search stands."""

_ALL_UP_TO = 256  # nodes
_CLUSTERS, _FOR_EACH_TASK, _SPARE = 2, 2, 2
_STRIDE = 7919  # a prime, so that consecutive jobs look at different nodes


def has_many_nodes(entry: Entry) -> bool:
    return entry.shape.reach > _ALL_UP_TO


def shortlist(entry: Entry, turn: int = 0) -> NodesByCluster:
    """The emptiest nodes of the emptiest clusters. Among nodes that are equally full, each `turn` takes others."""
    shape = entry.shape
    if not has_many_nodes(entry) or not shape.options:
        return shape.options
    start, found = (entry.serial + turn) * _STRIDE, NodesByCluster()
    for narrower in shape.by_type.values() or [shape]:
        for cluster, nodes in _shortlist(narrower, start).items() if narrower.options else ():
            found[cluster] = found.get(cluster, 0) | nodes
    return found


def _shortlist(shape: JobShape, start: int) -> NodesByCluster:
    found = {}
    clusters = list(shape.options)
    clusters = clusters[start % len(clusters) :] + clusters[: start % len(clusters)]
    clusters.sort(key=lambda cluster: cluster.idle_among(shape.options[cluster]), reverse=True)
    for cluster in clusters[:_CLUSTERS]:
        allowed, wanted = shape.options[cluster], _FOR_EACH_TASK * shape.tasks_in(cluster) + _SPARE
        if not shape.simple or (shape.request.network and cluster.links):  # not any few nodes will do
            wanted = len(cluster.nodes)
        found[cluster] = _emptiest(cluster, allowed, wanted, start % len(cluster.nodes))
    return found


def _emptiest(cluster: ClusterState, allowed: NodeSet, wanted: int, first: int) -> NodeSet:
    taken = 0
    for alike in reversed(cluster.by_idle):
        if not (nodes := alike & allowed):
            continue
        if (count := nodes.bit_count()) >= wanted:
            return taken | _some(nodes, wanted, first, len(cluster.nodes))
        taken, wanted = taken | nodes, wanted - count
    return taken


def _some(nodes: NodeSet, wanted: int, first: int, size: int) -> NodeSet:
    """So many of these nodes, from the `first` of the cluster's `size` on and then round from the start."""
    taken = first_nodes((nodes | nodes << size) >> first, wanted) << first
    return (taken | taken >> size) & nodes

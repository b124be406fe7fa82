"""A fleet with more or fewer nodes, in the same proportions."""

from collections import Counter, defaultdict
from dataclasses import replace
from heapq import merge
from itertools import count, islice, repeat

from gpufleet.model.fleet import Cluster, Fabric, Fleet, Node


def size_of(fleet: Fleet) -> int:
    """Nodes with no GPU are never added or removed, and so are not counted."""
    return sum(node.gpus > 0 for node in fleet.nodes)


def resized(fleet: Fleet, size: int) -> Fleet:
    """Nodes go to each cluster's kinds by Adams's method, so a fleet has all the nodes of any smaller one."""
    kinds = Counter((c.name, replace(node, name="")) for c in fleet.clusters for node in c.nodes if node.gpus)
    turns = (zip(map(many.__rtruediv__, count()), repeat(index)) for index, many in enumerate(kinds.values()))
    dealt, wanted = Counter(index for _, index in islice(merge(*turns), size)), defaultdict[str, Counter[Node]](Counter)
    for index, (cluster, kind) in enumerate(kinds):
        wanted[cluster][kind] = dealt[index]
    clusters = (_with(cluster, wanted[cluster.name]) for cluster in fleet.clusters)
    return replace(fleet, clusters=tuple(cluster for cluster in clusters if cluster.nodes))


def _with(cluster: Cluster, wanted: Counter[Node]) -> Cluster:
    kept = []
    for position, node in enumerate(cluster.nodes):
        if not node.gpus or wanted[kind := replace(node, name="")] > 0:
            kept.append(position)
            wanted[kind if node.gpus else node] -= 1
    taken = {node.name for node in cluster.nodes}
    names = (name for number in count() if (name := f"{cluster.name}-{number}") not in taken)
    added = [replace(kind, name=next(names)) for kind in wanted.elements()]
    fabric = cluster.fabric and _rewired(cluster.fabric, kept, len(added))
    return replace(cluster, nodes=(*(cluster.nodes[position] for position in kept), *added), fabric=fabric)


def _rewired(fabric: Fabric, kept: list[int], added: int) -> Fabric:
    """New nodes go under new leaves, each as large as the largest."""
    leaves = [fabric.leaves[fabric.leaf_of[position]] for position in kept]
    most = max(Counter(fabric.leaf_of).values())
    names = (name for number in count() if (name := f"leaf{number}") not in fabric.leaves)
    leaves += islice((name for name in names for _ in range(most)), added)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(leaves))}
    failed = tuple((numbers[name], link) for leaf, link in fabric.failed if (name := fabric.leaves[leaf]) in numbers)
    return replace(fabric, leaves=tuple(numbers), leaf_of=tuple(numbers[name] for name in leaves), failed=failed)

"""The `fabric` section of a fleet file."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Annotated

from pydantic import Field

from gpufleet.formats.document import Document, Name, Names, Section, Where
from gpufleet.formats.topology.file import TopologySection, read_leaves
from gpufleet.formats.topology.leaves import LeafMembers, leaves_of
from gpufleet.model.errors import suggest
from gpufleet.model.fleet import Cluster, Fabric

MOST_UPLINKS = 4096
MOST_LINKS = 4_000_000

Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]


class _Failed(Section):
    leaf: Name
    spine: Index
    link: Index | None = None


class FabricSection(Section):
    nodes_per_leaf: Count | None = None
    leaves: dict[str, Names] | None = None
    topology: TopologySection | None = None
    spines: Count
    links: Count = 1
    failed: list[_Failed] = Field(default_factory=list)


def fabric_from(spec: FabricSection, nodes: Sequence[str], document: Document, where: Where) -> Fabric:
    leaves = _leaves(spec, nodes, document, where)
    if spec.spines * spec.links > MOST_UPLINKS or spec.spines * spec.links * len(leaves) > MOST_LINKS:
        limits = f"{MOST_UPLINKS:,} uplinks on a leaf and {MOST_LINKS:,} in all"
        document.fail((*where, "spines"), f"a fabric can have at most {limits}. Check spines and links.")
    number_of = {node: number for number, members in enumerate(leaves.values()) for node in members}
    failed = _failed(spec, list(leaves), document, (*where, "failed"))
    return Fabric(tuple(leaves), tuple(number_of[node] for node in nodes), spec.spines, spec.links, failed)


def _leaves(spec: FabricSection, nodes: Sequence[str], document: Document, where: Where) -> Mapping[str, Sequence[str]]:
    """Each leaf's nodes. Every node of the cluster is under exactly one."""
    if sum(way is not None for way in (spec.nodes_per_leaf, spec.leaves, spec.topology)) != 1:
        document.fail(where, "say which nodes share a leaf, by one of nodes_per_leaf, leaves and topology.")
    if size := spec.nodes_per_leaf:
        return {f"leaf{first // size}": nodes[first : first + size] for first in range(0, len(nodes), size)}
    if spec.topology:
        return read_leaves(spec.topology, nodes, document, (*where, "topology"))
    where = (*where, "leaves")
    listings = (
        LeafMembers(leaf, its, partial(document.fail, (*where, leaf))) for leaf, its in (spec.leaves or {}).items()
    )
    return leaves_of(listings, nodes, "Correct or remove it.", partial(document.fail, where))


def _failed(spec: FabricSection, leaves: list[str], document: Document, where: Where) -> tuple[tuple[int, int], ...]:
    failed: dict[int, set[int]] = {}
    for index, each in enumerate(spec.failed):
        if each.leaf not in leaves:
            document.fail((*where, index, "leaf"), f"there is no leaf '{each.leaf}'. {suggest(each.leaf, leaves[:20])}")
        for key, number, count in (("spine", each.spine, spec.spines), ("link", each.link or 0, spec.links)):
            if number >= count:
                document.fail((*where, index, key), f"cannot be {number}. {key.title()}s go from 0 to {count - 1}.")
        links = range(spec.links) if each.link is None else [each.link]
        failed.setdefault(leaves.index(each.leaf), set()).update(each.spine * spec.links + link for link in links)

    reach = {
        leaf: {u // spec.links for u in range(spec.spines * spec.links) if u not in failed[leaf]} for leaf in failed
    }
    whole = next((leaf for leaf in range(len(leaves)) if leaf not in failed), None)
    for one, other in combinations(reach | ({} if whole is None else {whole: set(range(spec.spines))}), 2):
        if not reach[one] & reach.get(other, reach[one]):
            document.fail(
                where,
                f"no spine is left between {leaves[one]} and {leaves[other]}. "
                "Mend a link, or move one leaf's nodes to a cluster of their own.",
            )
    return tuple(sorted((leaf, uplink) for leaf, uplinks in failed.items() for uplink in uplinks))


def fabric_as_content(cluster: Cluster, fabric: Fabric) -> dict[str, object]:
    """What `fabric_from` reads back as the same fabric, with no other file."""
    leaves: dict[str, list[str]] = {leaf: [] for leaf in fabric.leaves}
    for node, number in zip(cluster.nodes, fabric.leaf_of, strict=True):
        leaves[fabric.leaves[number]].append(node.name)
    size = fabric.leaf_of.count(0) or 1
    regular = all(
        leaf == index // size and fabric.leaves[leaf] == f"leaf{leaf}" for index, leaf in enumerate(fabric.leaf_of)
    )
    content: dict[str, object] = {"nodes_per_leaf": size} if regular else {"leaves": leaves}
    failed = [
        {"leaf": fabric.leaves[leaf], "spine": uplink // fabric.links, "link": uplink % fabric.links}
        for leaf, uplink in fabric.failed
    ]
    return content | {"spines": fabric.spines, "links": fabric.links} | ({"failed": failed} if failed else {})

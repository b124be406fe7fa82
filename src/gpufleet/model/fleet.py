"""The hardware that is owned, what can be rented, and the teams that share it."""

from dataclasses import dataclass, field

from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.units import UNLIMITED

ANY_GPU = "any"
"""A type that suits every job, so that a quick fleet rejects none for the type that it names."""


@dataclass(frozen=True, slots=True)
class Node:
    """One machine. `gpus` counts cards; `cpus` and `memory` are in the units of `units.py`."""

    name: str
    gpus: int
    gpu_type: str = ""
    cpus: int = UNLIMITED
    memory: int = UNLIMITED


@dataclass(frozen=True, slots=True)
class Fabric:
    """A leaf-spine network. A leaf has `links` uplinks to each spine, numbered spine by spine."""

    leaves: tuple[str, ...]
    leaf_of: tuple[int, ...]  # for each of the cluster's nodes, a position in `leaves`
    spines: int
    links: int = 1
    failed: tuple[tuple[int, int], ...] = ()  # a leaf, and an uplink of it

    @property
    def uplinks(self) -> int:
        return self.spines * self.links


@dataclass(frozen=True, slots=True)
class Cluster:
    """Nodes that one gang may span. With no fabric their network is perfect."""

    name: str
    nodes: tuple[Node, ...]
    fabric: Fabric | None = None

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)


@dataclass(frozen=True, slots=True)
class Team:
    """A team is guaranteed `quota` and may borrow up to `limit`, both in thousandths of a GPU."""

    name: str
    quota: int = 0
    limit: int | None = None
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class Fleet:
    """Every cluster. Two clusters may use the same node names, so a node is known by its position in `nodes`."""

    clusters: tuple[Cluster, ...]
    teams: tuple[Team, ...] = ()
    clouds: tuple[Cloud, ...] = ()
    spending_cap: SpendingCap | None = None
    files: tuple[str, ...] = field(default=(), compare=False, repr=False)  # its sources, which no output may replace

    @property
    def places(self) -> list[tuple[str, str]]:
        """The cluster's name and the node's, for each of `nodes`."""
        return [(cluster.name, node.name) for cluster in self.clusters for node in cluster.nodes]

    @property
    def nodes(self) -> list[Node]:
        return [node for cluster in self.clusters for node in cluster.nodes]

    @property
    def gpus(self) -> int:
        return sum(cluster.gpus for cluster in self.clusters)

"""The hardware that is owned, what can be rented, and the queues that share it."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from gpufleet.model.budget import Budget
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.fabric import Fabric as Fabric
from gpufleet.model.job import Labels, NodeName
from gpufleet.model.sharing import Sharing
from gpufleet.model.slurm import SlurmSite
from gpufleet.model.units import UNLIMITED

ANY_GPU = "any"
"""A type that suits every job, so that a quick fleet rejects none for the type that it names."""

NVLINK = "nvlink"
"""The level of the topology whose domains are joined by NVLink."""

DEFAULT_CURRENCY = "USD"


GpuWeights = tuple[tuple[str, float], ...]
"""What a GPU of each of these types counts as, in quotas and fair share."""


class Device(NamedTuple):
    """One GPU."""

    type: str = ""
    sharing: Sharing = Sharing.IDEAL
    memory: int = 0  # bytes, where the cluster reports that


@dataclass(frozen=True, slots=True)
class Node:
    """One machine. `cpus` and `memory` are in the units of `units.py`."""

    name: str
    devices: tuple[Device, ...]
    cpus: int = UNLIMITED
    memory: int = UNLIMITED
    labels: Labels = ()
    domains: Labels = ()  # its place in the topology, from the top: (("block", "b0"), ("rack", "r3"))

    @classmethod
    def uniform(
        cls, name: str, gpus: int, gpu_type: str = "", cpus: int = UNLIMITED, memory: int = UNLIMITED
    ) -> "Node":
        """A node whose GPUs are all of one type."""
        return cls(name, _alike(gpu_type, gpus), cpus, memory)

    def with_gpus(self, gpus: int, gpu_type: str) -> "Node":
        return replace(self, devices=_alike(gpu_type, gpus))

    @property
    def gpus(self) -> int:
        return len(self.devices)

    @property
    def gpu_type(self) -> str:
        """Several are joined by `|`."""
        return _type_of(self.devices)

    @property
    def nvlink(self) -> str:
        """Its NVLink domain, by a name that is unique in the cluster. Blank if NVLink ends at the node."""
        return dict(self.domains).get(NVLINK, "")


@dataclass(frozen=True, slots=True)
class Cluster:
    """Nodes that one gang may span. With no fabric their network is perfect."""

    name: str
    nodes: tuple[Node, ...]
    fabric: Fabric | None = None
    slurm: SlurmSite | None = None  # its rules, which every policy keeps

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)


@dataclass(frozen=True, slots=True)
class Queue:
    """A team in the tree of quotas. What its jobs hold also counts against every queue above it.

    It is guaranteed `quota` and may borrow up to `limit`, both in thousandths of a GPU.
    """

    name: str
    quota: int = 0
    limit: int | None = None
    weight: float = 1.0
    parent: str = ""
    node_selector: Labels = ()  # its jobs, and those of the queues below it, run only on nodes with these labels
    budget: Budget | None = None


@dataclass(frozen=True, slots=True)
class Fleet:
    clusters: tuple[Cluster, ...]
    queues: tuple[Queue, ...] = ()
    clouds: tuple[Cloud, ...] = ()
    spending_cap: SpendingCap | None = None
    files: tuple[str, ...] = field(default=(), compare=False, repr=False)  # its sources, which no output may replace
    gpu_weights: GpuWeights = ()
    currency: str = DEFAULT_CURRENCY  # the three-letter code of every amount of money; nothing is ever converted
    gpu_prices: GpuWeights = ()  # for an hour of an owned GPU, by type; `ANY_GPU` stands for the other types

    @property
    def node_names(self) -> list[NodeName]:
        """For each of `nodes`."""
        return [(cluster.name, node.name) for cluster in self.clusters for node in cluster.nodes]

    @property
    def nodes(self) -> list[Node]:
        return [node for cluster in self.clusters for node in cluster.nodes]

    @property
    def gpus(self) -> int:
        return sum(cluster.gpus for cluster in self.clusters)


@cache
def _alike(gpu_type: str, count: int) -> tuple[Device, ...]:
    return (Device(gpu_type),) * count


@cache
def _type_of(devices: tuple[Device, ...]) -> str:
    return "|".join(dict.fromkeys(device.type for device in devices))

"""What a driver tells the scheduler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpufleet.model.allocation import Allocation
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.fabric import Part
from gpufleet.model.fleet import Cluster, Fleet, GpuWeights, Node, Queue
from gpufleet.model.job import Job
from gpufleet.model.rules import Hosts
from gpufleet.model.sharing import GpuShare
from gpufleet.model.slurm import SlurmSite


@dataclass(slots=True, init=False)
class Submitted:
    job: Job

    def __init__(self, job: Job) -> None:
        self.job = job


@dataclass(slots=True)
class Adopted:
    """A job that this scheduler did not start has run here since then, or waited if the allocation is empty.

    It need not fit. Before that it had `attempts` attempts, which kept `progress` seconds of its work.
    For a job that the scheduler has already, this replaces what it holds.
    """

    job: Job
    allocation: Allocation
    since: float
    attempts: int = 0
    progress: float = 0.0
    share: GpuShare | None = None  # from its last `Repartition`
    deadline: float | None = None  # of its lease under its team's budget


@dataclass(slots=True)
class Updated:
    """The job asks for as much as before, but may use other nodes, or may no longer be stopped. It keeps its turn."""

    job: Job


@dataclass(slots=True)
class Saved:
    """A running job that reports its saves has saved the work that it had done by this time."""

    job: str
    time: float


@dataclass(slots=True)
class Progressed:
    """A running job had done so many steps, in any unit of its own, by this time."""

    job: str
    time: float
    steps: float


@dataclass(slots=True)
class GpuMemoryUsed:
    """A running job has used so many bytes of its GPU."""

    job: str
    memory: int


@dataclass(slots=True)
class StopFailed:
    """The job could not be stopped, and runs on. Each plan that counted on its room is dropped."""

    job: str


@dataclass(slots=True, init=False)
class Finished:
    """The job ran to its end and has left its nodes."""

    job: str

    def __init__(self, job: str) -> None:
        self.job = job


@dataclass(slots=True)
class Cancelled:
    """The job is no longer wanted, and has left any nodes that it held. Nothing is learned from it."""

    job: str


@dataclass(slots=True)
class Stopped:
    """The job has left its nodes unfinished, asked to or not, and `lost` seconds of its progress with them."""

    job: str
    lost: float = 0.0


@dataclass(slots=True)
class NodeChanged:
    """A node went down or came back. Each job that this ends has a `Stopped` of its own."""

    node: int
    up: bool


@dataclass(slots=True)
class LinkChanged:
    """A part of the cluster's fabric failed or came back. It is expected back, so no job is rejected."""

    cluster: str
    part: Part
    up: bool


@dataclass(slots=True)
class OverheadChanged:
    """This much of a node is now taken by what is no job, such as daemons."""

    node: int
    cpus: int
    memory: int


@dataclass(slots=True)
class HostsChanged:
    """All of the cluster's hosts, as rules see them. No task that has rules starts in a cluster before this."""

    cluster: str
    hosts: Hosts


@dataclass(slots=True)
class CloudChanged:
    """A cloud stopped answering, or came back. Its rentals go on."""

    cloud: str
    up: bool


@dataclass(slots=True)
class NodeAdded:
    """The cluster may be new too. If it has a fabric, a `FabricChanged` must follow among the same changes."""

    cluster: str
    node: Node


@dataclass(slots=True)
class NodeRemoved:
    """Each job that had tasks there keeps its allocation until an event of its own ends that."""

    cluster: str
    node: str


@dataclass(slots=True)
class FabricChanged:
    """The cluster's nodes, which the scheduler all has by now, are cabled like this."""

    cluster: Cluster


@dataclass(slots=True)
class SettingsChanged:
    """Running jobs go on, even above a new limit, and rented ones keep their price."""

    queues: tuple[Queue, ...]
    clouds: tuple[Cloud, ...]
    spending_cap: SpendingCap | None
    gpu_weights: GpuWeights = ()
    gpu_prices: GpuWeights = ()


@dataclass(slots=True)
class SlurmRulesChanged:
    """Running jobs go on, even above a new limit."""

    cluster: str
    rules: SlurmSite | None


FleetChange = NodeAdded | NodeRemoved | FabricChanged | SettingsChanged | SlurmRulesChanged


@dataclass(slots=True)
class FleetChanged:
    """Changes that take effect together. Running jobs, the order of the queue and what was learned all stay."""

    changes: Sequence[FleetChange]


Event = (
    Submitted
    | Adopted
    | Updated
    | Saved
    | Progressed
    | GpuMemoryUsed
    | StopFailed
    | Finished
    | Cancelled
    | Stopped
    | NodeChanged
    | LinkChanged
    | OverheadChanged
    | HostsChanged
    | CloudChanged
    | FleetChanged
)


def fleet_changes(old: Fleet, new: Fleet) -> Iterator[FleetChange]:
    """What turns one fleet into the other. A node that differs is removed and added again."""
    before, after = [{cluster.name: cluster for cluster in fleet.clusters} for fleet in (old, new)]
    for name in before | after:
        was, now = before.get(name, Cluster(name, ())), after.get(name, Cluster(name, ()))
        if was != now:
            yield from _cluster_changes(was, now)
    if replace(old, clusters=()) != replace(new, clusters=()):
        yield SettingsChanged(new.queues, new.clouds, new.spending_cap, new.gpu_weights, new.gpu_prices)


def _cluster_changes(old: Cluster, new: Cluster) -> Iterator[FleetChange]:
    gone, added = {node.name: node for node in old.nodes}, []
    for node in new.nodes:
        if (known := gone.get(node.name)) is node or known == node:
            del gone[node.name]
        else:
            added.append(node)
    yield from [NodeRemoved(new.name, name) for name in gone]
    yield from [NodeAdded(new.name, node) for node in added]
    if old.fabric or new.fabric:
        yield FabricChanged(new)
    if old.slurm != new.slurm:
        yield SlurmRulesChanged(new.name, new.slurm)

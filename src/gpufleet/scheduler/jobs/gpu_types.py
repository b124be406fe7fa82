"""With speeds, a job keeps off the types of GPU that it cannot run on, and each of its runs uses one type."""

from collections.abc import Collection
from functools import lru_cache

from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.model.allocation import Allocation
from gpufleet.model.fleet import ANY_GPU
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.job import Job, Request, TaskGroup
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.speeds import Speeds
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape


def gpu_types_in(ledger: Ledger) -> tuple[str, ...]:
    """By `gpu_type_key`, in the order of their first nodes."""
    firsts = [
        (position, (nodes & -nodes).bit_length(), name)
        for position, cluster in enumerate(ledger.clusters.values())
        for name, nodes in cluster.by_type.items()
        if nodes
    ]
    return tuple(dict.fromkeys([name for _, _, name in sorted(firsts)]))


def gpu_types_of(allocation: Allocation, ledger: Ledger) -> set[str]:
    devices = [ledger.nodes[task.node].spec.devices[index] for task in allocation.tasks for index in task.devices]
    return {gpu_type_key(device.type) for device in devices}


def idle_of_type(cluster: ClusterState, gpu_type: str, among: NodeSet = -1) -> int:
    nodes = cluster.by_type.get(gpu_type, 0) & among
    if not cluster.idle or not nodes:
        return 0
    if not cluster.mixed and nodes.bit_count() < len(cluster.by_idle):  # whichever of the two is shorter to go through
        return sum([node.idle for node in cluster.members(nodes) if node.up])
    idle = cluster.idle_among(nodes & ~cluster.mixed)
    for node in cluster.members(nodes & cluster.mixed):
        devices = zip(node.spec.devices, node.used, strict=True)
        idle += node.up * sum([not held and gpu_type_key(device.type) == gpu_type for device, held in devices])
    return idle


def runnable_request(job: Job, gpu_types: tuple[str, ...], speeds: Speeds) -> Request | Reason:
    """Each group names those of the types that it can run on. They name the same, unless the job asks for a mix."""
    return _on_types(job.request, gpu_types, tuple([name for name in gpu_types if speeds.of(job, name)]))


@lru_cache(4096)
def _on_types(request: Request, gpu_types: tuple[str, ...], usable: tuple[str, ...]) -> Request | Reason:
    allowed = {group: _allowed(group, gpu_types) for group in request.groups if group.gpus}
    if not all(allowed.values()):
        return request  # it asks for a type that the fleet lacks
    runnable = {group: tuple([name for name in names if name in usable]) for group, names in allowed.items()}
    for group, names in runnable.items():
        if not names:
            return Reason(Cause.NO_USABLE_GPU, other="|".join(allowed[group]))
    common = tuple([name for name in gpu_types if all(name in names for names in runnable.values())])
    return request.map_groups(lambda g: g._replace(gpu_types=common or runnable[g]) if g.gpus else g)


def requests_by_type(request: Request) -> dict[str, Request]:
    """For what `runnable_request` returned."""
    named = {group.gpu_types for group in request.groups if group.gpus}
    return {name: _on_type(request, name) for name in named.pop()} if len(named) == 1 else {}


class OnOneType:
    """Inside a `with` block the job has one of the shapes of its `by_type`, so that stages need not know of types."""

    def __init__(self, entry: Entry, shape: JobShape) -> None:
        self._entry, self._shape = entry, shape

    def __enter__(self) -> None:
        self._entry.shape, self._shape = self._shape, self._entry.shape

    def __exit__(self, *error: object) -> None:
        self._entry.shape, self._shape = self._shape, self._entry.shape


def _allowed(group: TaskGroup, gpu_types: Collection[str]) -> list[str]:
    asked = {gpu_type_key(name) for name in group.gpu_types}
    return [name for name in gpu_types if not asked or name in asked or name == ANY_GPU]


def _on_type(request: Request, gpu_type: str) -> Request:
    return request.map_groups(lambda group: group._replace(gpu_types=(gpu_type,)) if group.gpus else group)

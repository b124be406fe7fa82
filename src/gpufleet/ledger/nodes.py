"""What each node has left, and the indexes that find nodes by it.

A set of nodes is an integer whose bit i stands for a cluster's i-th node, so that "nodes of this
GPU type with three idle GPUs that are not reserved" costs two ANDs however large the cluster is.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Final

from gpufleet.fabric.links import Links
from gpufleet.ledger.occupancy import JobTags, Occupancy
from gpufleet.model.allocation import TaskAllocation, TaskRequest
from gpufleet.model.fabric import POD
from gpufleet.model.fleet import NVLINK, Cluster, Device, Node
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.job import ONE_LEAF, ONE_NODE, Labels
from gpufleet.model.units import GPU, UNLIMITED

NodeSet = int

_WRONG_TYPE: Final = 2 * GPU  # more than is ever free
_FEW: Final = 32  # nodes, which are quicker to count off than to bisect
_WORD_BITS: Final = 60
_WORD: Final = 2**60 - 1
_new_tuple: Final = tuple.__new__  # the constructor of a named tuple is written in Python, and costs twice this


@dataclass(slots=True, eq=False)
class Domain:
    """Nodes that are near each other, such as a rack. `gpus` and `idle` are counted for the leaves of a fabric only."""

    level: str
    parent: "Domain | None" = None
    number: int = 0  # of a leaf, in its fabric
    nodes: NodeSet = 0
    gpus: int = 0
    idle: int = 0


class NodeState:
    """What is left on one node. `idle` counts the GPUs that nobody holds any share of."""

    __slots__ = (
        "bit",
        "cluster",
        "cpus",
        "gpu_type",
        "idle",
        "index",
        "leaf",
        "memory",
        "mixed",
        "number",
        "overhead",
        "removed",
        "size",
        "spec",
        "tasks",
        "up",
        "used",
    )

    def __init__(self, spec: Node, number: int, cluster: "ClusterState", index: int) -> None:
        self.spec = spec
        self.number = number  # in the ledger
        self.cluster = cluster
        self.index = index  # in the cluster
        self.bit: NodeSet = 1 << index
        self.size = spec.gpus
        self.gpu_type = spec.gpu_type
        self.mixed = len(_types_of(spec.devices)) > 1
        self.leaf: Domain | None = None
        self.up = self.removed = False
        self.used = [0] * spec.gpus  # thousandths of each device
        self.idle = spec.gpus
        self.cpus = spec.cpus
        self.memory = spec.memory
        self.overhead = 0, 0  # CPUs and memory
        self.tasks: list[TaskAllocation] = []  # sorted, so that equal holdings give equal ledgers

    def fits(self, task: TaskRequest) -> bool:
        if task.cpus > self.cpus or task.memory > self.memory:
            return False
        used, idle = self.used, self.idle
        if self.mixed:
            used = self.usable(task, used)
            idle = used.count(0)
        return task.gpus <= idle or (task.share < GPU and self.size > 0 and min(used) + task.share <= GPU)

    def allocate(self, job: str, task: TaskRequest, device: int | None = None) -> TaskAllocation:
        """A task that fits, on the first idle GPUs. A share goes on `device`, or the fullest GPU with room."""
        gpus, share = task.gpus, task.share
        used = self.usable(task, self.used) if self.mixed else self.used
        if device is not None and used[device] != _WRONG_TYPE:
            devices: tuple[int, ...] = (device,)
        elif share < GPU:
            devices = (used.index(max(held for held in used if held + share <= GPU)),)
        elif gpus == 1:
            devices = (used.index(0),)
        elif self.idle == self.size and not self.mixed:
            devices = _first(gpus)
        else:
            devices = tuple([index for index, held in enumerate(used) if not held][:gpus])
        return _new_tuple(TaskAllocation, (job, self.number, devices, share, task.cpus, task.memory, task.group))

    def usable(self, task: TaskRequest, used: list[int]) -> list[int]:
        """`used`, with the devices that are of the wrong type for the task shown as full."""
        if not task.gpu_types:
            return used
        devices = zip(self.spec.devices, used, strict=True)
        return [held if gpu_type_key(device.type) in task.gpu_types else _WRONG_TYPE for device, held in devices]


class ClusterState:
    """One cluster's nodes, indexed. `by_idle`, `shared` and `idle` leave out the nodes that are down."""

    def __init__(self, name: str, job_tags: JobTags) -> None:
        self.name = name
        self.occupancy = Occupancy(job_tags)
        self.nodes: list[NodeState] = []  # a removed node stays here until another takes its position
        self.gpus = self.idle = self.held = 0
        self.all: NodeSet = 0
        self.mixed: NodeSet = 0  # nodes with several types of GPU
        self.shared: NodeSet = 0  # nodes on which somebody holds a fraction of a GPU
        self.crowded: NodeSet = 0  # nodes with several tasks
        self.gangs: dict[str, NodeSet] = {}  # of jobs with many tasks, nodes that one allocation holds every GPU of
        self.touched: NodeSet = 0  # nodes that may have changed since the placement stage last cleared this
        self.with_cpu_limit: NodeSet = 0
        self.with_memory_limit: NodeSet = 0
        self.by_idle: list[NodeSet] = [0]  # up to the size of the largest node
        self.by_size: list[tuple[int, NodeSet]] = []  # the largest first, without the nodes that have no GPU
        self.by_type: defaultdict[str, NodeSet] = defaultdict(int)  # by `gpu_type_key`
        self.by_label: defaultdict[tuple[str, str], NodeSet] = defaultdict(int)
        self.links: Links | None = None
        self.leaves: list[Domain] = []  # on rails, only the one that stands for a group of nodes has any
        self.pods: list[Domain] = []
        self._domains: dict[Labels, Domain] = {}  # by their paths
        self._by_level: dict[str, list[Domain]] = {}

    def members(self, nodes: NodeSet) -> Iterator[NodeState]:
        """The nodes of a set, in order."""
        first = 0
        while nodes:  # a word at a time, since each operation on the whole set costs as much as the cluster is large
            word, nodes = nodes & _WORD, nodes >> _WORD_BITS
            while word:
                lowest = word & -word
                yield self.nodes[first + lowest.bit_length() - 1]
                word ^= lowest
            first += _WORD_BITS

    def first(self, nodes: NodeSet) -> NodeState:
        return self.nodes[(nodes & -nodes).bit_length() - 1]

    def by_holder(self, nodes: NodeSet) -> list[NodeSet]:
        """These nodes in parts: those that one of the `gangs` has to itself together, and each other one alone."""
        parts, alone = [], nodes & ~self.crowded
        for gang in self.gangs.values():
            if held := gang & alone:
                parts.append(held)
                nodes ^= held
        return parts + [node.bit for node in self.members(nodes)]

    def bits(self) -> dict[str, NodeSet]:
        return {node.spec.name: node.bit for node in self.members(self.all)}

    def idle_among(self, nodes: NodeSet) -> int:
        if nodes == self.all:
            return self.idle
        return sum(idle * (alike & nodes).bit_count() for idle, alike in enumerate(self.by_idle))

    def candidates(self, task: TaskRequest) -> NodeSet:
        """Every node that the task fits, and perhaps some more: ask each node's `fits`."""
        nodes = self.shared if task.share < GPU else 0
        for bucket in self.by_idle[task.gpus :]:
            if bucket:
                nodes |= bucket
        return nodes

    def domains(self, level: str) -> list[Domain]:
        """The nodes' own, or else the fabric's. A node with no NVLink domain is one by itself."""
        if listed := self.listed_domains(level):
            return listed
        if level in (ONE_NODE, NVLINK):
            return self._each_alone(level, self.all)
        return {ONE_LEAF: self.leaves, POD: self.pods}.get(level, [])

    def listed_domains(self, level: str) -> list[Domain]:
        """None unless some node names this level."""
        if level not in self._by_level:
            listed = [domain for domain in self._domains.values() if domain.level == level and domain.nodes]
            if listed and level == NVLINK:
                listed += self._each_alone(level, self.all - sum(domain.nodes for domain in listed))
            self._by_level[level] = listed
        return self._by_level[level]

    def levels_above(self, level: str) -> list[str]:
        """Those that have fewer domains, from the nearest up."""
        levels = {each.level: None for leaf in self.leaves for each in (leaf, leaf.parent) if each}
        levels |= {domain.level: None for domain in reversed(self._domains.values())}
        counts = {each: sum(bool(domain.nodes) for domain in self.domains(each)) for each in (level, *levels)}
        return sorted([each for each in levels if counts[each] < counts[level]], key=lambda each: -counts[each])

    def _each_alone(self, level: str, nodes: NodeSet) -> list[Domain]:
        return [Domain(level, nodes=node.bit) for node in self.members(nodes)]

    def toggle(self, node: NodeState) -> None:
        """Put a node that is down into the indexes of what the cluster has, or take it out."""
        spec, bit = node.spec, node.bit
        self.all ^= bit
        self.gpus += node.size if self.all & bit else -node.size
        self.mixed ^= bit * node.mixed
        self.with_cpu_limit ^= bit * (spec.cpus < UNLIMITED)
        self.with_memory_limit ^= bit * (spec.memory < UNLIMITED)
        for gpu_type in _types_of(spec.devices):
            self.by_type[gpu_type] ^= bit
        for label in spec.labels:
            self.by_label[label] ^= bit
        self._by_level.clear()
        for depth, (level, name) in enumerate(spec.domains, 1):
            # NVLink is a network of its own, and may join nodes that are under different switches.
            path = ((level, name),) if level == NVLINK else spec.domains[:depth]
            self._domains.setdefault(path, Domain(level)).nodes ^= bit
        sizes = dict(self.by_size)
        sizes[node.size] = sizes.get(node.size, 0) ^ bit
        self.by_size = sorted([(size, nodes) for size, nodes in sizes.items() if size and nodes], reverse=True)
        largest = self.by_size[0][0] if self.by_size else 0
        self.by_idle[:] = (self.by_idle + [0] * largest)[: largest + 1]

    def set_fabric(self, spec: Cluster) -> None:
        """With no load on any link."""
        fabric = spec.fabric
        self.links = Links(spec, self.links.down if self.links else frozenset()) if fabric else None
        self.leaves = [Domain(ONE_LEAF, number=number) for number in range(len(fabric.leaves) if fabric else 0)]
        self.pods = [Domain(POD, number=number) for number in range(len(fabric.pods) if fabric else 0)]
        for leaf, pod in zip(self.leaves, fabric.pod_of if fabric else (), strict=False):
            leaf.parent = self.pods[pod]
        named = {node.spec.name: node for node in self.nodes if not node.removed}
        for node in self.nodes:
            node.leaf = None
        for member, number in zip(spec.nodes, fabric.leaf_of if fabric else (), strict=False):
            node, leaf = named[member.name], self.leaves[number]
            node.leaf = leaf
            leaf.nodes |= node.bit
            leaf.gpus += node.size
            leaf.idle += node.idle * node.up
            if leaf.parent:
                leaf.parent.nodes |= node.bit


def first_nodes(nodes: NodeSet, count: int) -> NodeSet:
    """Up to `count` of them, in order."""
    if count > _FEW:
        bits = bisect_left(range(nodes.bit_length()), count, key=lambda bits: (nodes & (1 << bits) - 1).bit_count())
        return nodes & (1 << bits) - 1
    rest = nodes
    for _ in range(count):
        rest &= rest - 1
    return nodes ^ rest


@cache
def _first(count: int) -> tuple[int, ...]:
    return tuple(range(count))


@cache
def _types_of(devices: tuple[Device, ...]) -> frozenset[str]:
    return frozenset(gpu_type_key(device.type) for device in devices)

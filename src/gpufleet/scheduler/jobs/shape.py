"""A request matched to the fleet. Jobs that ask for the same share one shape, so this is worked out once."""

from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.fleet import ANY_GPU, NVLINK
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.job import ONE_LEAF, Request, TaskGroup
from gpufleet.model.units import GPU


class GroupShape:
    """A task group, and the nodes that it may use.

    It is `count` copies of `task`. With no `task`, it spreads its `whole_gpus` over whole nodes and one
    last node, with CPUs and memory in proportion.
    """

    __slots__ = ("_parts", "count", "gpu_types", "index", "nodes", "spec", "task", "whole_gpus")

    def __init__(self, spec: TaskGroup, index: int) -> None:
        self.spec, self.index, self.count = spec, index, spec.count
        self.whole_gpus = spec.count * (spec.gpus // GPU)
        named = (*spec.gpu_types, ANY_GPU) if spec.gpu_types and spec.gpus else ()
        self.gpu_types = frozenset(gpu_type_key(name) for name in named)
        self.task: TaskRequest | None = None
        if not spec.splits or spec.gpus < GPU or spec.rules:
            gpus, share = _ceil_div(spec.gpus, GPU), min(spec.gpus, GPU) or GPU
            self.task = TaskRequest(gpus, share, spec.cpus, spec.memory, index, self.gpu_types)
        self.nodes: dict[ClusterState, NodeSet] = {}
        self._parts: dict[int, TaskRequest] = {}

    def part(self, gpus: int) -> TaskRequest:
        """Of a group with no `task`, the part that holds this many of its GPUs."""
        if gpus not in self._parts:
            cpus = _ceil_div(self.spec.cpus * gpus, self.whole_gpus)
            memory = _ceil_div(self.spec.memory * gpus, self.whole_gpus)
            self._parts[gpus] = TaskRequest(gpus, GPU, cpus, memory, self.index, self.gpu_types)
        return self._parts[gpus]

    @property
    def segment_level(self) -> str:
        return self.spec.segment_topology or NVLINK

    def match(self, cluster: ClusterState, changed: NodeSet, allowed: NodeSet) -> NodeSet:
        """Decide anew about the `changed` nodes, of which the whole job may use `allowed`."""
        if self.gpu_types:
            of_type = 0
            for name in self.gpu_types:
                of_type |= cluster.by_type.get(name, 0)
            allowed &= of_type
        if (names := self.spec.nodes) is not None:
            allowed = sum(node.bit for node in cluster.members(allowed) if (cluster.name, node.spec.name) in names)
        nodes = self.nodes[cluster] = self.nodes.get(cluster, 0) & ~changed | allowed
        return nodes


class JobShape:
    """`allowed` are the nodes that some task may use. `options` are those of them in clusters that can hold the job."""

    __slots__ = (
        "allowed",
        "by_type",
        "count",
        "gpus",
        "groups",
        "has_rules",
        "has_topology",
        "largest",
        "only_task",
        "options",
        "reach",
        "request",
        "simple",
        "whole_gpus",
    )

    def __init__(self, request: Request, ledger: Ledger) -> None:
        self.request = request
        self.gpus = request.gpus
        self.groups = [GroupShape(spec, index) for index, spec in enumerate(request.groups)]
        self.largest = max(self.groups, key=size_of_task)
        self.has_rules = any(spec.rules for spec in request.groups)
        self.has_topology = bool(request.max_domains) or any(spec.topology or spec.segment for spec in request.groups)
        self.simple = len(self.groups) == 1 and not self.has_topology and not self.has_rules
        self.count = sum(group.count for group in self.groups)
        self.whole_gpus = sum(group.whole_gpus for group in self.groups)
        group = self.largest
        self.only_task = (group.task or group.part(self.whole_gpus)) if self.simple and self.count == 1 else None
        self.allowed: dict[ClusterState, NodeSet] = {}
        self.reach = 0  # how many nodes those are
        for cluster in ledger.clusters.values():
            self.match(cluster, cluster.all)
        self.options = self.allowed.copy()
        self.by_type: dict[str, JobShape] = {}  # with speeds: for each type of GPU, the same request on that alone

    def match(self, cluster: ClusterState, changed: NodeSet) -> None:
        """These nodes were added or removed. It is left to the caller to bring `options` up to date."""
        request, present, nodes = self.request, changed & cluster.all, 0
        if request.clusters and cluster.name not in request.clusters:
            return
        for label in request.node_selector:
            present &= cluster.by_label.get(label, 0)
        by_group = [group.match(cluster, changed, present) for group in self.groups]
        for each in by_group if all(by_group) else ():
            nodes |= each
        self.reach += nodes.bit_count() - self.allowed.pop(cluster, 0).bit_count()
        if nodes:
            self.allowed[cluster] = nodes

    def tasks_in(self, cluster: ClusterState) -> int:
        """How many tasks it has there, on the largest nodes."""
        return self.count if self.largest.task else _ceil_div(self.whole_gpus, len(cluster.by_idle) - 1)

    def network_domains(self, cluster: ClusterState, nodes: NodeSet) -> list[NodeSet]:
        """The sets of these nodes to try, of which the whole job must lie within one."""
        if not self.request.network or not cluster.links:
            return [nodes]
        leaves = [leaf.nodes & nodes for leaf in cluster.leaves if leaf.gpus >= self.whole_gpus and leaf.nodes & nodes]
        return leaves if self.request.network == ONE_LEAF else [*leaves, nodes]


def size_of_task(group: GroupShape) -> tuple[int, int, int]:
    return group.spec.gpus, group.spec.cpus, group.spec.memory


def _ceil_div(amount: int, parts: int) -> int:
    return -(-amount // parts)

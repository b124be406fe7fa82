"""What a Node object offers to pods."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gpufleet.model import job
from gpufleet.model.fleet import Node
from gpufleet.model.units import GPU, UNLIMITED
from gpufleet.translate.amounts import devices_of
from gpufleet.translate.kubernetes.gpus import GPU_PRODUCT, is_accelerator, mig_gpus
from gpufleet.translate.kubernetes.objects import MILLI, Object, annotations_of, parse_quantity
from gpufleet.translate.kubernetes.pods import HOST_PORT, PodRequest
from gpufleet.translate.kubernetes.selectors import Labels, has_all, meets_a_term, tolerates

REPLICAS = "nvidia.com/gpu.replicas"
"""A node's label: into how many replicas each GPU is time-sliced."""

_HAMI = "hami.io/node-nvidia-register"
_HAMI_DEVICE = re.compile(r'(?:^|:|"id":\s*")GPU-')  # the list is separated by colons, or is JSON
_CONDITION_TAINT = "node.kubernetes.io/"  # the prefix of the taints that say a node is unhealthy or cordoned


class GpuPool(NamedTuple):
    """A node's `devices` of one resource, `replicas` to a GPU. The live scheduler sees each pool as a node.

    The first has the node's name. Any other, such as one size of MIG slice, is called `NODE:SLICE`.
    """

    name: str
    resource: str = ""
    devices: int = 0
    replicas: int = 1
    gpu_type: str = ""

    def amount(self, wanted: int) -> int:
        """That many devices, in thousandths of a GPU: a share of one GPU, or else whole ones."""
        return wanted * GPU // self.replicas if wanted < self.replicas else -(-wanted // self.replicas) * GPU


@dataclass(frozen=True)
class NodeInfo:
    """Two are equal if they allow the same pods. `closed` says why it takes none at present."""

    name: str
    labels: Labels
    taints: tuple[Object, ...] = ()
    allocatable: dict[str, int] = field(default_factory=dict)  # in thousandths
    pools: tuple[GpuPool, ...] = ()
    closed: str = field(default="", compare=False)
    has_hami: bool = False

    @classmethod
    def of(cls, raw: Object) -> Self:
        name, labels = str(raw["metadata"]["name"]), raw["metadata"].get("labels") or {}
        status, spec, hami = raw.get("status") or {}, raw.get("spec") or {}, annotations_of(raw).get(_HAMI)
        amounts = status.get("allocatable") or status.get("capacity") or {}
        allocatable = {resource: math.floor(parse_quantity(amount) * MILLI) for resource, amount in amounts.items()}
        taints = [taint for taint in spec.get("taints") or () if taint["effect"] != "PreferNoSchedule"]
        conditions = [taint for taint in taints if taint["key"].startswith(_CONDITION_TAINT)]
        states = {
            "it is being deleted": "deletionTimestamp" in raw["metadata"],
            "cordoned": spec.get("unschedulable") in (True, "true"),
            "not ready": any(c["type"] == "Ready" and c["status"] != "True" for c in status.get("conditions") or ()),
            **{taint["key"].removeprefix(_CONDITION_TAINT): True for taint in conditions},
        }
        lasting = tuple(taint for taint in taints if taint not in conditions)
        closed = next((state for state, holds in states.items() if holds), "")
        pools = _pools(name, labels, allocatable, len(_HAMI_DEVICE.findall(hami or "")))
        return cls(name, labels, lasting, allocatable, pools, closed, hami is not None)

    @property
    def refuses_pods(self) -> str:
        """Why gpufleet binds nothing to it. HAMi's device plugin fails a pod that HAMi's scheduler did not bind."""
        return f"HAMi hands out its GPUs (it has the annotation {_HAMI})" if self.has_hami else self.closed

    def pool_of(self, resource: str) -> GpuPool:
        return next((pool for pool in self.pools if pool.resource == resource), self.pools[0])

    def pool_as_node(self, pool: GpuPool, labels: job.Labels = ()) -> Node:
        """For the live scheduler, which must keep the resources apart because the kubelet does."""
        return self._node(pool.name, {pool.gpu_type: pool.devices // pool.replicas}, labels)

    def as_node(self) -> Node:
        """For a replay: all pools in one node, with MIG slices counted as the GPUs that they are cut from."""
        gpus = Counter[str]()
        for pool in self.pools:
            gpus[pool.gpu_type] += 0 if _is_mig(pool.resource) else pool.devices // pool.replicas
        gpus[self.labels.get(GPU_PRODUCT, "")] += math.ceil(mig_gpus({p.resource: p.devices for p in self.pools}))
        replicas = self.pools[0].replicas
        return self._node(self.name, gpus, ((REPLICAS, str(replicas)),) if replicas > 1 and not self.has_hami else ())

    def allocatable_of(self, resource: str) -> int:
        unlimited = resource in ("cpu", "memory", "pods")
        return self.allocatable.get(resource, MILLI if resource.startswith(HOST_PORT) else UNLIMITED * unlimited)

    def allows(self, pod: PodRequest) -> bool:
        """By its labels and taints."""
        return (
            has_all(pod.spec.get("nodeSelector") or {}, self.labels)
            and (pod.node_terms is None or meets_a_term(pod.node_terms, self.name, self.labels))
            and all(tolerates(pod.spec.get("tolerations") or (), taint) for taint in self.taints)
        )

    def _node(self, name: str, gpus: dict[str, int], labels: job.Labels) -> Node:
        memory = self.allocatable["memory"] // MILLI if "memory" in self.allocatable else UNLIMITED
        return Node(name, devices_of(gpus), self.allocatable_of("cpu"), memory, labels)


def node_name(pool: str) -> str:
    return pool.partition(":")[0]


def _pools(name: str, labels: Labels, allocatable: dict[str, int], hami_gpus: int) -> tuple[GpuPool, ...]:
    present = (resource for resource, amount in allocatable.items() if is_accelerator(resource) and amount >= MILLI)
    resources = sorted(present, key=lambda resource: (_is_mig(resource), resource))
    pools = [GpuPool(name)] if not resources or _is_mig(resources[0]) else []
    for resource in resources:
        prefix, short = resource.removesuffix(".shared"), resource.partition("/")[2]
        devices, stated = allocatable[resource] // MILLI, labels.get(f"{prefix}.replicas", "")
        # Where replicas have a resource name of their own, the plain name stands for whole GPUs.
        sliced = stated.isdecimal() and (resource != prefix or not allocatable.get(f"{prefix}.shared"))
        replicas = devices // hami_gpus if hami_gpus else int(stated) if sliced else 1
        gpu_type = short if _is_mig(resource) else labels.get(GPU_PRODUCT, "")
        pools.append(
            GpuPool(f"{name}:{short}" if pools else name, resource, devices, min(replicas or 1, GPU), gpu_type)
        )
    return tuple(pools)


def _is_mig(resource: str) -> bool:
    return "/mig-" in resource

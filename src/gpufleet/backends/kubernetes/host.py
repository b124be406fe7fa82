"""What matters about one Node object."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gpufleet.backends.kubernetes.pod import ONE, PORT, Pod
from gpufleet.backends.kubernetes.selectors import Labels, has_all, meets_a_term, tolerates
from gpufleet.formats.kubernetes import GPU_PRODUCT, Object, is_accelerator, marks_of, parse_quantity
from gpufleet.model.fleet import Node
from gpufleet.model.units import GPU, UNLIMITED

_HAMI = "hami.io/node-nvidia-register"
_PASSING = "node.kubernetes.io/"  # the prefix of the taints that say a node is unwell or cordoned


class Pool(NamedTuple):
    """A node's `devices` of one resource, `replicas` to a card. To the pass, each pool is a node.

    The first has the node's name. Any other, such as one size of MIG slice, is called `NODE:SLICE`.
    """

    name: str
    resource: str = ""
    devices: int = 0
    replicas: int = 1
    gpu_type: str = ""

    def amount(self, wanted: int) -> int:
        """Of GPUs: a share of one card, or else whole ones."""
        return wanted * GPU // self.replicas if wanted < self.replicas else -(-wanted // self.replicas) * GPU


@dataclass(frozen=True)
class Host:
    """Two are equal if they suit the same pods. `closed` says why it takes none at present."""

    name: str
    labels: Labels
    taints: tuple[Object, ...] = ()
    room: dict[str, int] = field(default_factory=dict)
    pools: tuple[Pool, ...] = ()
    closed: str = field(default="", compare=False)

    @classmethod
    def of(cls, thing: Object) -> Self:
        name, labels = thing["metadata"]["name"], thing["metadata"].get("labels") or {}
        status, spec = thing.get("status") or {}, thing.get("spec") or {}
        amounts = status.get("allocatable") or status.get("capacity") or {}
        room = {resource: math.floor(parse_quantity(amount) * ONE) for resource, amount in amounts.items()}
        taints = [taint for taint in spec.get("taints") or () if taint["effect"] != "PreferNoSchedule"]
        states = {
            "it is being deleted": "deletionTimestamp" in thing["metadata"],
            # HAMi advertises each card many times, and its plugin fails a pod that its own scheduler did not bind.
            f"HAMi hands out its GPUs (it has the annotation {_HAMI})": _HAMI in marks_of(thing),
            "cordoned": spec.get("unschedulable"),
            "not ready": any(c["type"] == "Ready" and c["status"] != "True" for c in status.get("conditions") or ()),
            **{taint["key"].removeprefix(_PASSING): True for taint in taints if taint["key"].startswith(_PASSING)},
        }
        lasting = tuple(taint for taint in taints if not taint["key"].startswith(_PASSING))
        closed = next((state for state, holds in states.items() if holds), "")
        return cls(name, labels, lasting, room, _pools(name, labels, room), closed)

    def pool_of(self, resource: str) -> Pool:
        return next((pool for pool in self.pools if pool.resource == resource), self.pools[0])

    def node_of(self, pool: Pool) -> Node:
        memory = self.room["memory"] // ONE if "memory" in self.room else UNLIMITED
        return Node.uniform(
            pool.name, pool.devices // pool.replicas, pool.gpu_type, self.room.get("cpu", UNLIMITED), memory
        )

    def room_for(self, resource: str) -> int:
        unstated = ONE if resource.startswith(PORT) else UNLIMITED if resource in ("cpu", "memory", "pods") else 0
        return self.room.get(resource, unstated)

    def suits(self, pod: Pod) -> bool:
        """By its labels and taints."""
        return (
            has_all(pod.spec.get("nodeSelector") or {}, self.labels)
            and (pod.node_terms is None or meets_a_term(pod.node_terms, self.name, self.labels))
            and all(tolerates(pod.spec.get("tolerations") or (), taint) for taint in self.taints)
        )


def host_name(pool: str) -> str:
    return pool.partition(":")[0]


def _pools(name: str, labels: Labels, room: dict[str, int]) -> tuple[Pool, ...]:
    resources = sorted((each for each in room if is_accelerator(each) and room[each] >= ONE), key=_slices_last)
    pools = [Pool(name)] if not resources or _slices_last(resources[0])[0] else []
    for resource in resources:
        prefix, short = resource.removesuffix(".shared"), resource.partition("/")[2]
        replicas = labels.get(f"{prefix}.replicas", "")
        # Where replicas have a name of their own, what keeps the plain name is whole.
        sliced = replicas.isdecimal() and (resource != prefix or not room.get(f"{prefix}.shared"))
        pools.append(
            Pool(
                f"{name}:{short}" if pools else name,
                resource,
                room[resource] // ONE,
                min(max(int(replicas), 1), GPU) if sliced else 1,
                short if "/mig-" in resource else labels.get(GPU_PRODUCT, ""),
            )
        )
    return tuple(pools)


def _slices_last(resource: str) -> tuple[bool, str]:
    return "/mig-" in resource, resource

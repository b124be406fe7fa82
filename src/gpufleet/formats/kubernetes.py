"""What Kubernetes objects say, read from their plain JSON: quantities, a pod's requests and gang, a node's GPUs.

A `ValueError` carries advice.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from gpufleet.model.fleet import Node
from gpufleet.model.job import Request
from gpufleet.model.units import CPU, GPU, UNLIMITED

Object = Mapping[str, Any]

GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
GPU_PRODUCT = "nvidia.com/gpu.product"
OWN_DEADLINE = "gpufleet/own-deadline"
"""An annotation of a rented pod: the `activeDeadlineSeconds` that it had before gpufleet set its own, or 0."""

SCHEDULER_PLUGINS, VOLCANO, KUEUE = "scheduling.x-k8s.io", "scheduling.volcano.sh", "kueue.x-k8s.io"
GANG_NAMES = {
    KUEUE: f"{KUEUE}/pod-group-name",
    SCHEDULER_PLUGINS: f"{SCHEDULER_PLUGINS}/pod-group",
    VOLCANO: "scheduling.k8s.io/group-name",
}

_MIG = re.compile(r"nvidia\.com/mig-([1-7])g\.")
_GPU_ANNOTATION = re.compile(r"gpu-(fraction|memory)|volcano\.sh/v?gpu-(number|memory|memory-percentage|cores)")
_GPU_LIKE = re.compile(r"gpu|vcuda|^amd\.com/[cdqst]px|^nvidia\.com/([abhlptv]|g[abhv]|ad|tu|rtx)\d", re.IGNORECASE)
_NETWORK_LIKE = re.compile(r"rdma|roce|sriov|network|gpudirect|\b(nic|ib)\d*\b", re.IGNORECASE)
_DEVICE_COUNTS = ("gpu-fraction-num-devices", "volcano.sh/vgpu-number", "volcano.sh/gpu-number", "aliyun.com/gpu-count")
_PERCENTAGES = (
    *("nvidia.com/gpucores", "nvidia.com/gpumem-percentage", "volcano.sh/vgpu-cores"),
    *("volcano.sh/vgpu-memory-percentage", "koordinator.sh/gpu-core", "koordinator.sh/gpu", "tencent.com/vcuda-core"),
)
_QUANTITY = re.compile(r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE]))?")
_SUFFIXES = {f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)} | {
    letter: Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", -3)
}


class Gang(NamedTuple):
    """The pods of a namespace that start together.

    `convention` is an API group. Without a `size`, that is `spec.minMember` of the group's PodGroup of this name.
    """

    convention: str
    name: str
    size: int | None = None


@lru_cache(maxsize=4096)
def parse_quantity(quantity: str | float) -> Fraction:
    """`500m`, `64Gi`, `1e3` and the like, exactly. Unlike in a fleet file, `1G` is a thousand million."""
    if not (match := _QUANTITY.fullmatch(str(quantity))):
        raise ValueError(f"'{quantity!s:.40}' is not a quantity. Write one such as 500m or 64Gi.")
    return Fraction(match[1]) * Fraction(10) ** int(match[2] or 0) * _SUFFIXES.get(match[3], 1)


def parse_timestamp(text: str) -> float:
    """Seconds since 1970."""
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError(f"'{text:.40}' has no zone. Write a time such as 2026-09-30T14:05:00Z.")
    return moment.timestamp()


def pod_resources(pod: Object) -> dict[str, Fraction]:
    """All that the pod holds of each resource, as the stock scheduler counts it. Zeros are left out."""
    spec = pod.get("spec") or {}
    sidecars: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        starting |= sidecars + _requests(container)
        if container.get("restartPolicy") == "Always":
            sidecars += _requests(container)
    total = starting | sum(map(_requests, spec.get("containers") or ()), sidecars)
    for name, amount in _amounts((spec.get("resources") or {}).get("requests")).items():
        total[name] = amount  # only CPU, memory and huge pages can be set for the whole pod
    return {name: Fraction(amount) for name, amount in (total + _amounts(spec.get("overhead"))).items()}


def _requests(container: Object) -> Counter[str]:
    """A limit with no request is the request. The API server fills that in, but a template has not met it yet."""
    resources = container.get("resources") or {}
    return _amounts((resources.get("limits") or {}) | (resources.get("requests") or {}))


def _amounts(quantities: Object | None) -> Counter[str]:
    amounts: dict[str, Any] = {name: parse_quantity(value) for name, value in (quantities or {}).items()}
    return Counter(amounts)


def pod_request(pod: Object) -> Request:
    """One worker. Resources other than whole GPUs, CPU and memory are in `pod_resources` alone."""
    resources = pod_resources(pod)
    return Request.simple(
        gpus=_gpus(resources) * GPU,
        cpus=math.ceil(resources.get("cpu", 0) * CPU),
        memory=math.ceil(resources.get("memory", 0)),
        workers=1,
        gpu_types=gpu_types_of(pod),
    )


def _gpus(resources: Mapping[str, Fraction]) -> int:
    return sum(math.ceil(resources.get(name, 0)) for name in GPU_RESOURCES)


def mig_cards(resources: Mapping[str, Fraction]) -> float:
    """The MIG slices among them as cards, of seven parts each."""
    return float(sum(int(mig[1]) * count for name, count in resources.items() if (mig := _MIG.match(name))) / 7)


def is_accelerator(resource: str) -> bool:
    """Whether it is a whole GPU, a replica or a MIG slice, which are the kinds that gpufleet places."""
    return resource.removesuffix(".shared") in GPU_RESOURCES or resource.startswith("nvidia.com/mig-")


def other_gpu_requests(pod: Object) -> dict[str, str]:
    """The annotations and resources by which it asks for GPUs in any other way, such as KAI's, Volcano's or HAMi's."""
    asked = {key: str(value) for key, value in marks_of(pod).items() if _GPU_ANNOTATION.fullmatch(key)}
    return asked | {
        name: str(amount)
        for name, amount in pod_resources(pod).items()
        if _GPU_LIKE.search(name) and not is_accelerator(name) and not _NETWORK_LIKE.search(name)
    }


def estimate_gpus(pod: Object) -> tuple[float, bool]:
    """The GPUs that it uses, however it asks, and whether that is exact.

    A share of unknown size, such as so much memory, is a whole GPU. So is a resource claim of a pod with no other GPU.
    """
    resources, others = pod_resources(pod), other_gpu_requests(pod)
    known = _gpus(resources) + mig_cards(resources)
    replicas = sum(math.ceil(resources.get(f"{name}.shared", 0)) for name in GPU_RESOURCES)
    if not others:
        unsized = replicas or (0 if known else len((pod.get("spec") or {}).get("resourceClaims") or ()))
        return known + unsized, not unsized
    amounts = marks_of(pod) | others
    counts = [*_DEVICE_COUNTS, *(name for name in others if "/" in name and not re.search("mem|core", name))]
    devices = max(known, *(_number(amounts.get(name)) for name in counts if name not in _PERCENTAGES), 1)
    share = max(_number(amounts.get("gpu-fraction")), *(_number(amounts.get(name)) / 100 for name in _PERCENTAGES))
    return (share, True) if share and devices == 1 else (max(devices, share), False)


def _number(text: str | None) -> float:
    """0 for what is missing or no number: a pod with such an annotation is still part of the history."""
    return max(float(parse_quantity(text)), 0.0) if text and _QUANTITY.fullmatch(text) else 0.0


def gpu_types_of(pod: Object) -> tuple[str, ...]:
    """The products that its node selector, or else every term of its required affinity, names. None means any."""
    spec = pod.get("spec") or {}
    if product := (spec.get("nodeSelector") or {}).get(GPU_PRODUCT):
        return (product,)
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    products: list[str] = []
    for term in (affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}).get("nodeSelectorTerms") or ():
        rules = [rule for rule in term.get("matchExpressions") or () if rule.get("key") == GPU_PRODUCT]
        if not (named := next((rule.get("values") for rule in rules if rule.get("operator") == "In"), None)):
            return ()
        products += named
    return tuple(dict.fromkeys(products))


def marks_of(thing: Object) -> dict[str, str]:
    """Its annotations and labels together."""
    metadata = thing.get("metadata") or {}
    return {**(metadata.get("annotations") or {}), **(metadata.get("labels") or {})}


def gang_of(pod: Object) -> Gang | None:
    """By the convention of Kueue, scheduler-plugins or Volcano. The pods of a plain Job are no gang."""
    marks = marks_of(pod)
    if name := marks.get(GANG_NAMES[KUEUE]):
        size = _positive(marks, f"{KUEUE}/pod-group-total-count")
        if size is None:
            raise ValueError(f"Add the annotation {KUEUE}/pod-group-total-count, with the number of pods.")
        return Gang(KUEUE, name, size)
    if name := marks.get(GANG_NAMES[SCHEDULER_PLUGINS]):
        return Gang(SCHEDULER_PLUGINS, name)
    if name := marks.get(GANG_NAMES[VOLCANO]):
        return Gang(VOLCANO, name)
    return None


def team_of(pod: Object) -> str:
    """Its Kueue queue, or else its namespace."""
    return marks_of(pod).get(f"{KUEUE}/queue-name") or (pod.get("metadata") or {}).get("namespace") or "default"


def time_limit_of(pod: Object) -> float | None:
    """In seconds: Kueue's, or else the pod's own deadline."""
    limit = _positive(marks_of(pod), f"{KUEUE}/max-exec-time-seconds")
    if not limit and (limit := _positive(marks_of(pod), OWN_DEADLINE, zero=True)) is None:
        limit = (pod.get("spec") or {}).get("activeDeadlineSeconds")
    return float(limit) if limit else None


def is_finished(pod: Object) -> bool:
    """Such a pod holds nothing."""
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")


def node_from_object(node: Object) -> Node:
    """What pods can have of a node. `gpus` is what it advertises, which `cards_of` may say is not whole cards."""
    status = node.get("status") or {}
    room = {name: parse_quantity(n) for name, n in (status.get("allocatable") or status.get("capacity") or {}).items()}
    return Node.uniform(
        name=node["metadata"]["name"],
        gpus=_gpus(room),
        gpu_type=marks_of(node).get(GPU_PRODUCT, ""),
        cpus=math.floor(room["cpu"] * CPU) if "cpu" in room else UNLIMITED,
        memory=math.floor(room["memory"]) if "memory" in room else UNLIMITED,
    )


def cards_of(node: Object) -> int:
    """Its GPUs, with the replicas of time slicing and MPS counted once. A MIG slice that is sold as a GPU is one."""
    replicas = _positive(marks_of(node), "nvidia.com/gpu.replicas", zero=True) or 1
    gpus = node_from_object(node).gpus
    if not gpus and replicas > 1:  # replicas may be advertised under a name of their own
        gpus = math.ceil(parse_quantity(node.get("status", {}).get("allocatable", {}).get("nvidia.com/gpu.shared", 0)))
    return gpus // replicas


def _positive(marks: Mapping[str, str], key: str, zero: bool = False) -> int | None:
    if key not in marks:
        return None
    if not (re.fullmatch(r"[0-9]{1,15}", str(marks[key])) and (zero or int(marks[key]))):
        raise ValueError(f"{key} is '{marks[key]!s:.40}'. Write a whole number above 0.")
    return int(marks[key])

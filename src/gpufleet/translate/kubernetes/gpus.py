"""The resources and annotations by which pods request GPUs, and the labels by which nodes describe them."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

from gpufleet.translate.kubernetes.devices.hami import HAMI, KAI_FRACTION, KAI_MEMORY, PLUGINS, VOLCANO_VGPU, Plugin
from gpufleet.translate.kubernetes.devices.mig import is_mig, slices_per_card
from gpufleet.translate.kubernetes.objects import QUANTITY, parse_quantity

GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
GPU_PRODUCT = "nvidia.com/gpu.product"
TYPE_LABELS = (
    *(GPU_PRODUCT, "amd.com/gpu.product-name", "beta.amd.com/gpu.product-name", "cloud.google.com/gke-accelerator"),
    *("karpenter.k8s.aws/instance-gpu-name", "eks.amazonaws.com/instance-gpu-name", "k8s.amazonaws.com/accelerator"),
    *("karpenter.azure.com/sku-gpu-name", "gpu.nvidia.com/class", "doks.digitalocean.com/gpu-model"),
)
"""The labels that name a node's type of GPU: the vendors' own, and then the providers'."""

_AMD_PARTITION = re.compile(r"(?:amd\.com/)?([sdtqc])px_nps\d")
_AMD_PARTS = {"s": 1, "d": 2, "t": 3, "q": 4, "c": 8}
_MIG = re.compile(r"nvidia\.com/mig-([1-7])g\.")
_GPU_ANNOTATION = re.compile(r"gpu-(fraction|memory)|volcano\.sh/v?gpu-(number|memory|memory-percentage|cores)")
_GPU_LIKE = re.compile(r"gpu|vcuda|^amd\.com/[cdqst]px|^nvidia\.com/([abhlptv]|g[abhv]|ad|tu|rtx)\d", re.IGNORECASE)
_NETWORK_LIKE = re.compile(r"rdma|roce|sriov|network|gpudirect|\b(nic|ib)\d*\b", re.IGNORECASE)
_DEVICE_COUNTS = ("gpu-fraction-num-devices", "volcano.sh/vgpu-number", "volcano.sh/gpu-number", "aliyun.com/gpu-count")
_PERCENTAGES = (
    *("nvidia.com/gpucores", "nvidia.com/gpumem-percentage", "volcano.sh/vgpu-cores"),
    *("volcano.sh/vgpu-memory-percentage", "koordinator.sh/gpu-core", "koordinator.sh/gpu", "tencent.com/vcuda-core"),
)


def is_accelerator(resource: str) -> bool:
    """Whether it counts GPUs, time-sliced replicas, partitions or Volcano's shares, which gpufleet places."""
    return _has_fixed_size(resource) or resource == VOLCANO_VGPU.count


@lru_cache(maxsize=1024)
def is_counted_apart(resource: str) -> bool:
    """Whether it has a count of its own, as GPUs, CPUs, memory and pods do. A rule limits any other, or MIG slices."""
    is_gpu = (is_accelerator(resource) and not is_mig(resource)) or other_gpu_requests({resource: Fraction(1)}, {})
    return bool(is_gpu) or resource in ("cpu", "memory", "pods")


def is_whole_gpu(resource: str) -> bool:
    """Unless a node says that it has divided them."""
    return resource in GPU_RESOURCES or _amd_parts(resource) == 1


def gpu_type_of(labels: Mapping[str, str]) -> str:
    return next((labels[key] for key in TYPE_LABELS if labels.get(key)), "")


def parts_per_gpu(resource: str, allocatable: Mapping[str, int], labels: Mapping[str, str]) -> int:
    """How many of a node's `resource` make one card: its partitions, times the time-sliced replicas of each."""
    plain, product = resource.removesuffix(".shared"), gpu_type_of(labels)
    stated = labels.get(f"{plain}.replicas") or labels.get("cloud.google.com/gke-max-shared-clients-per-gpu", "")
    # Where replicas have a resource name of their own, the plain name stands for whole GPUs.
    is_sliced = stated.isdecimal() and (resource != plain or not allocatable.get(f"{plain}.shared"))
    replicas = max(int(stated), 1) if is_sliced else 1
    if plain.startswith("amd.com/"):
        most = _amd_parts(plain) or _amd_parts(labels.get("amd.com/compute-memory-partition", "")) or 1
    else:
        most = slices_per_card(labels.get("cloud.google.com/gke-gpu-partition-size") or product, product)
    # A model may have fewer partitions than its labels suggest, and all cards of a node have equally many.
    return replicas * next(n for n in range(most, 0, -1) if allocatable[resource] // replicas % n == 0)


def sharing_plugin(resources: Mapping[str, Fraction]) -> Plugin | None:
    """The device plugin that could give a pod with these resources a part of a GPU."""
    return next((plugin for plugin in PLUGINS if plugin.count in resources), None)


def why_not_understood(resources: Mapping[str, Fraction], annotations: Mapping[str, str]) -> str:
    """Blank if a node could carry out the pod's request for GPUs."""
    plugin = sharing_plugin(resources)
    known = {KAI_FRACTION, KAI_MEMORY}
    for each in [plugin] if plugin else PLUGINS:
        known |= {each.count, each.memory, each.memory_percentage, each.cores}
    others = other_gpu_requests(resources, annotations)
    if unknown := [name for name in others if name not in known]:
        return f"gpufleet does not implement GPUs that are asked for by {', '.join(unknown)}"
    if others and not plugin:
        return (
            f"it asks for part of a GPU by {', '.join(others)}, which a node carries out only for a container that "
            f"also has the limit {HAMI.count}, for HAMi's device plugin, or {VOLCANO_VGPU.count}, for Volcano's"
        )
    return ""


def other_gpu_requests(resources: Mapping[str, Fraction], annotations: Mapping[str, str]) -> dict[str, str]:
    """The annotations and resources that request GPUs in any other way, such as KAI's, Volcano's or HAMi's."""
    requested = {key: str(value) for key, value in annotations.items() if _GPU_ANNOTATION.fullmatch(key)}
    return requested | {
        name: str(amount)
        for name, amount in resources.items()
        if _GPU_LIKE.search(name) and not _has_fixed_size(name) and not _NETWORK_LIKE.search(name)
    }


def count_gpus(resources: Mapping[str, Fraction], annotations: Mapping[str, str], claims: int) -> tuple[float, bool]:
    """The GPUs that a pod uses, however it requests them, and whether that number is exact.

    A share of unknown size, such as an amount of memory, counts as a whole GPU. So does each of the resource
    `claims` of a pod with no other GPU.
    """
    others = other_gpu_requests(resources, annotations)
    known = sum(math.ceil(resources.get(name, 0)) for name in GPU_RESOURCES) + _partitions_as_gpus(resources)
    if not others:
        replicas = sum(math.ceil(resources.get(f"{name}.shared", 0)) for name in GPU_RESOURCES)
        unsized = replicas or (0 if known else claims)
        return known + unsized, not unsized
    amounts = {**annotations, **others}
    counts = [*_DEVICE_COUNTS, *(name for name in others if "/" in name and not re.search("mem|core", name))]
    devices = max(known, *(_number(amounts.get(name)) for name in counts if name not in _PERCENTAGES), 1)
    share = max(_number(amounts.get("gpu-fraction")), *(_number(amounts.get(name)) / 100 for name in _PERCENTAGES))
    return (share, True) if share and devices == 1 else (max(devices, share), False)


def _has_fixed_size(resource: str) -> bool:
    return resource.removesuffix(".shared") in GPU_RESOURCES or is_mig(resource) or bool(_amd_parts(resource))


def _amd_parts(name: str) -> int:
    """Into how many parts a mode such as `cpx_nps4` divides a GPU, or 0 if it is no such mode."""
    return _AMD_PARTS[match[1]] if (match := _AMD_PARTITION.fullmatch(name)) else 0


def _partitions_as_gpus(resources: Mapping[str, Fraction]) -> float:
    """A pod does not say which card it ran on, so a MIG slice is taken to be a seventh of one."""
    slices = sum(int(mig[1]) * count for name, count in resources.items() if (mig := _MIG.match(name)))
    return float(Fraction(slices, 7) + sum(n / parts for name, n in resources.items() if (parts := _amd_parts(name))))


def _number(text: str | None) -> float:
    """0 if it is missing or no number, since a pod with a bad annotation is still part of the history."""
    return max(float(parse_quantity(text)), 0.0) if text and QUANTITY.fullmatch(text) else 0.0

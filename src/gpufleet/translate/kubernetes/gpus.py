"""The resources and annotations by which pods request GPUs."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction

from gpufleet.translate.kubernetes.objects import QUANTITY, parse_quantity

GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
GPU_PRODUCT = "nvidia.com/gpu.product"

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
    """Whether it is a whole GPU, a time-sliced replica or a MIG slice, which are the kinds that gpufleet places."""
    return resource.removesuffix(".shared") in GPU_RESOURCES or resource.startswith("nvidia.com/mig-")


def mig_gpus(resources: Mapping[str, Fraction | int]) -> float:
    """The MIG slices among the resources, counted in GPUs of seven slices each."""
    return float(sum(int(mig[1]) * count for name, count in resources.items() if (mig := _MIG.match(name))) / 7)


def other_gpu_requests(resources: Mapping[str, Fraction], annotations: Mapping[str, str]) -> dict[str, str]:
    """The annotations and resources that request GPUs in any other way, such as KAI's, Volcano's or HAMi's."""
    requested = {key: str(value) for key, value in annotations.items() if _GPU_ANNOTATION.fullmatch(key)}
    return requested | {
        name: str(amount)
        for name, amount in resources.items()
        if _GPU_LIKE.search(name) and not is_accelerator(name) and not _NETWORK_LIKE.search(name)
    }


def count_gpus(resources: Mapping[str, Fraction], annotations: Mapping[str, str], claims: int) -> tuple[float, bool]:
    """The GPUs that a pod uses, however it requests them, and whether that number is exact.

    A share of unknown size, such as an amount of memory, counts as a whole GPU. So does each of the resource
    `claims` of a pod with no other GPU.
    """
    others = other_gpu_requests(resources, annotations)
    known = sum(math.ceil(resources.get(name, 0)) for name in GPU_RESOURCES) + mig_gpus(resources)
    if not others:
        replicas = sum(math.ceil(resources.get(f"{name}.shared", 0)) for name in GPU_RESOURCES)
        unsized = replicas or (0 if known else claims)
        return known + unsized, not unsized
    amounts = {**annotations, **others}
    counts = [*_DEVICE_COUNTS, *(name for name in others if "/" in name and not re.search("mem|core", name))]
    devices = max(known, *(_number(amounts.get(name)) for name in counts if name not in _PERCENTAGES), 1)
    share = max(_number(amounts.get("gpu-fraction")), *(_number(amounts.get(name)) / 100 for name in _PERCENTAGES))
    return (share, True) if share and devices == 1 else (max(devices, share), False)


def _number(text: str | None) -> float:
    """0 if it is missing or no number, since a pod with a bad annotation is still part of the history."""
    return max(float(parse_quantity(text)), 0.0) if text and QUANTITY.fullmatch(text) else 0.0

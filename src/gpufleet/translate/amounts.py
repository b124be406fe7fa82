"""Counts of GPUs in the model's terms."""

from collections.abc import Mapping
from functools import cache

from gpufleet.model.fleet import Device
from gpufleet.model.units import GPU

MOST_GPUS_IN_A_NODE = 1024


def gpu_amount(gpus: float) -> int:
    """In thousandths. A fraction is rounded down, so that three thirds share one GPU. More than one is rounded up."""
    return max(int(gpus * GPU + 1e-6), int(gpus > 0)) if gpus < 1 else int(-(-gpus // 1)) * GPU


def devices_of(counts: Mapping[str, int]) -> tuple[Device, ...]:
    """A node's devices, from the number of GPUs of each type."""
    if not all(0 <= count <= MOST_GPUS_IN_A_NODE for count in (*counts.values(), sum(counts.values()))):
        raise ValueError(f"A node cannot have that many GPUs. It can have 0 to {MOST_GPUS_IN_A_NODE:,}.")
    return _devices(tuple(counts.items()))


@cache
def _devices(counts: tuple[tuple[str, int], ...]) -> tuple[Device, ...]:
    return tuple(Device(gpu_type) for gpu_type, count in counts for _ in range(count))

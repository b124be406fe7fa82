"""The variables that give a command its GPUs, or its part of one."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpufleet.backends.local.machine import LocalGpu, is_amd
from gpufleet.chip.model.gpu import Gpu, preset_for
from gpufleet.model.units import GPU

VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
    "HSA_CU_MASK",
)
"""Those that only the backend may set."""


def gpu_variables(local_gpus: Sequence[LocalGpu], gpus: int, taken: Iterable[int]) -> tuple[dict[str, str], list[int]]:
    """The variables, and the groups of compute units in the mask. `taken` are the groups of the GPU's other jobs."""
    if not local_gpus:
        return {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}, []
    ids = ",".join(local_gpu.id for local_gpu in local_gpus)
    if not is_amd(local_gpus[0].type):
        visible = {"CUDA_VISIBLE_DEVICES": ids, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # the order of nvidia-smi
        return visible | (_mps(local_gpus[0], gpus) if gpus < GPU else {}), []
    # HIP reads CUDA's variable too, after this one has renumbered the GPUs, so this one must be set alone.
    visible = {"ROCR_VISIBLE_DEVICES": ids}
    if gpus >= GPU or (gpu := preset_for(local_gpus[0].type)) is None:
        return visible, []
    groups = _least_used_groups(gpu, gpus, taken)
    return visible | {"HSA_CU_MASK": _cu_mask(gpu, groups)}, groups


def _mps(local_gpu: LocalGpu, share: int) -> dict[str, str]:
    variables = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": f"{100 * share / GPU:g}"}
    if local_gpu.memory:
        variables["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={local_gpu.memory * share // GPU // 2**20}M"
    return variables


def _least_used_groups(gpu: Gpu, share: int, taken: Iterable[int]) -> list[int]:
    """A group is one compute unit on every chiplet, since AMD deals work to all the chiplets alike."""
    users = Counter(taken)
    count = max(1, gpu.sms_per_chiplet * share // GPU)
    return sorted(sorted(range(gpu.sms_per_chiplet), key=users.__getitem__)[:count])


def _cu_mask(gpu: Gpu, groups: Sequence[int]) -> str:
    firsts = [group * gpu.chiplets for group in groups if group - 1 not in groups]
    lasts = [(group + 1) * gpu.chiplets - 1 for group in groups if group + 1 not in groups]
    return "0:" + ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))

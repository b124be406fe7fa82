"""This machine as a node, and its GPUs."""

import os
import re
import shutil
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import psutil
import pynvml

from gpufleet.backends.local.nvidia.mps import CONTROL
from gpufleet.backends.local.nvidia.nvml import is_in_mig_mode, nvml
from gpufleet.chip.model.gpu import preset_for
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Device, Node
from gpufleet.model.sharing import Sharing
from gpufleet.model.units import CPU

_DRIVER = Path("/dev/nvidiactl")
_VOLTA = 7  # its compute capability

Warn = Callable[[str], None]


@dataclass(frozen=True)
class LocalGpu:
    """`id` is what selects it: a UUID if NVML found it, else its index. `memory` is 0 if it is not known."""

    id: str
    type: str
    memory: int = 0
    aliases: tuple[str, ...] = ()  # its index and its UUID, where NVML knows them
    sharing: Sharing = Sharing.MPS
    in_mig_mode: bool = False
    before_volta: bool = False  # its MPS ignores all limits

    @property
    def uuid(self) -> str:
        """Blank if NVML does not know it."""
        return self.aliases[-1] if self.aliases else ""

    @property
    def real(self) -> bool:
        """Whether CUDA might find it. It is only declared on a machine that has no NVIDIA driver at all."""
        return bool(self.aliases) or _DRIVER.exists()

    def is_named(self, name: str) -> bool:
        """A UUID may be shortened."""
        return any(
            own == name or (name.startswith("GPU-") and own.startswith(name)) for own in (self.id, *self.aliases)
        )


def find_machine(
    declared: Sequence[Node], devices: Sequence[str], mig: Sequence[str] = (), warn: Warn = lambda _: None
) -> tuple[Node, list[LocalGpu]]:
    """A declared node is not checked against NVML, so the backend can be tried where there is no GPU.

    `mig` names the GPUs that the scheduler may lay out, besides those that are declared so.
    `warn` is told why GPUs are left out.
    """
    if len(declared) > 1:
        raise InputError(f"A local cluster is one machine, and {len(declared)} are listed. Give it a count of 1.")
    allowed = [each.strip() for each in devices] or _visible_devices(declared[0].gpu_type if declared else "")
    found = _discovered_gpus(warn)
    if declared:
        node, local_gpus = declared[0], _declared_gpus(declared[0], allowed, found)
    else:
        local_gpus = _usable_gpus(found, allowed, mig, warn)
        node = bare_node().with_gpus(len(local_gpus), local_gpus[0].type if local_gpus else "")
    for name in mig:
        if not any(gpu.is_named(name) for gpu in local_gpus):
            raise InputError(f"`mig` names the GPU {name}, which this cluster does not have. Correct or remove that.")
    local_gpus = [replace(gpu, sharing=Sharing.MIG) if any(map(gpu.is_named, mig)) else gpu for gpu in local_gpus]
    reported = (
        Device(device.type, gpu.sharing, gpu.memory if gpu.uuid else 0)
        for device, gpu in zip(node.devices, local_gpus, strict=True)
    )
    return replace(node, devices=tuple(reported)), local_gpus


def _usable_gpus(
    found: Sequence[LocalGpu], allowed: Sequence[str] | None, mig: Sequence[str], warn: Warn
) -> list[LocalGpu]:
    """A GPU that someone else has put in MIG mode cannot be used whole."""
    local_gpus = [
        gpu
        for gpu in found
        if allowed is None or any(map(gpu.is_named, allowed))
        if not gpu.in_mig_mode or any(map(gpu.is_named, mig))
    ]
    if not local_gpus:
        why = "NVML finds no GPU (--gpus N declares some)"
        if found:
            why = "`devices` or CUDA_VISIBLE_DEVICES allows no GPU, or only some in MIG mode that `mig` does not name"
        warn(f"{why}, so only jobs that need none can run.")
        return []
    [(commonest, _), *others] = Counter(gpu.type for gpu in local_gpus).most_common()
    if others:
        warn(f"The GPUs are of several types, and only the commonest is used: {commonest}.")
    return [gpu for gpu in local_gpus if gpu.type == commonest]


def bare_node() -> Node:
    name = socket.gethostname().partition(".")[0] or "localhost"
    return Node.uniform(name, 0, "", (os.cpu_count() or 1) * CPU, psutil.virtual_memory().total)


def is_amd(gpu_type: str) -> bool:
    return bool(re.search(r"amd|radeon|instinct|(?<![a-z])mi\d", gpu_type, re.IGNORECASE))


def _visible_devices(gpu_type: str) -> list[str] | None:
    """None for all. As in CUDA, an empty list hides every GPU, and an invalid entry such as -1 ends the list."""
    variables = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"] if is_amd(gpu_type) else []
    values = [os.environ[name] for name in (*variables, "CUDA_VISIBLE_DEVICES") if name in os.environ]
    if not values:
        return None
    value = min(values, key=lambda each: bool(each.strip()))  # the first, unless another hides them all
    entries = (each.strip() for each in value.split(","))
    return list(takewhile(lambda each: each.isdecimal() or each.startswith(("GPU-", "MIG-")), entries))


def _declared_gpus(node: Node, devices: Sequence[str] | None, found: Sequence[LocalGpu]) -> list[LocalGpu]:
    if devices is not None and len(set(devices)) < node.gpus:
        allowed = f"only {', '.join(devices)}" if devices else "none"
        raise InputError(
            f"{node.gpus} GPUs are declared, but `devices` or a variable such as CUDA_VISIBLE_DEVICES "
            f"allows {allowed}. Declare fewer, or allow more."
        )
    ids = list(dict.fromkeys(devices or map(str, range(node.gpus))))[: node.gpus]
    preset, local_gpus = preset_for(node.gpu_type), []
    for name, device in zip(ids, node.devices, strict=True):
        unknown = LocalGpu(name, "", preset.memory if preset else 0)
        gpu = next((gpu for gpu in found if gpu.is_named(name)), unknown)
        default = Sharing.NONE if is_amd(node.gpu_type) and not preset else gpu.sharing
        sharing = default if device.sharing is Sharing.IDEAL else device.sharing
        local_gpus.append(replace(gpu, id=name, type=node.gpu_type, sharing=sharing))
    return local_gpus


def _discovered_gpus(warn: Warn) -> list[LocalGpu]:
    local_gpus = []
    with suppress(pynvml.NVMLError), nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid, gpu_type = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle).replace(" ", "-")
                is_old = pynvml.nvmlDeviceGetCudaComputeCapability(handle)[0] < _VOLTA
                sharing = Sharing.NONE if is_old or not shutil.which(CONTROL) else Sharing.MPS
                names, memory = (str(index), uuid), _memory(handle)
                local_gpus.append(LocalGpu(uuid, gpu_type, memory, names, sharing, is_in_mig_mode(handle), is_old))
            except pynvml.NVMLError as error:
                warn(f"GPU {index} does not answer, and is left out: {error}.")
    return local_gpus


def _memory(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):  # it shares the host's, or is in MIG mode
        return 0

"""This machine as a node, and its GPUs."""

import logging
import os
import re
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import psutil
import pynvml

from gpufleet.chip.model.gpu import preset_for
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Node
from gpufleet.model.units import CPU

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalGpu:
    """`id` is what selects it: a UUID if NVML found it, else its index. `memory` is 0 if it is not known."""

    id: str
    type: str
    memory: int = 0
    aliases: tuple[str, ...] = ()  # its index and its UUID, where NVML knows them

    def is_named(self, name: str) -> bool:
        """A UUID may be shortened."""
        return any(
            own == name or (name.startswith("GPU-") and own.startswith(name)) for own in (self.id, *self.aliases)
        )


def find_machine(declared: Sequence[Node], devices: Sequence[str]) -> tuple[Node, list[LocalGpu]]:
    """A declared node is not checked against NVML, so the backend can be tried where there is no GPU."""
    if len(declared) > 1:
        raise InputError(f"A local cluster is one machine, and {len(declared)} are listed. Give it a count of 1.")
    allowed = [each.strip() for each in devices] or _visible_devices(declared[0].gpu_type if declared else "")
    found = _discovered_gpus()
    if declared:
        return declared[0], _declared_gpus(declared[0], allowed, found)
    local_gpus = [gpu for gpu in found if allowed is None or any(map(gpu.is_named, allowed))]
    node = bare_node()
    if not local_gpus:
        why = (
            "`devices` or CUDA_VISIBLE_DEVICES allows no GPU" if found else "NVML finds no GPU (--gpus N declares some)"
        )
        log.warning("%s, so only jobs that need none can run.", why)
        return node, []
    [(commonest, _), *others] = Counter(gpu.type for gpu in local_gpus).most_common()
    if others:
        log.warning("The GPUs are of several types, and only the commonest is used.", extra={"gpu_type": commonest})
    local_gpus = [gpu for gpu in local_gpus if gpu.type == commonest]
    return node.with_gpus(len(local_gpus), commonest), local_gpus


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
    preset = preset_for(node.gpu_type)
    aliases = {each: gpu.aliases for each in ids for gpu in found if gpu.is_named(each)}
    return [LocalGpu(each, node.gpu_type, preset.memory if preset else 0, aliases.get(each, ())) for each in ids]


def _discovered_gpus() -> list[LocalGpu]:
    """All that NVML lists, but for those in MIG mode, which cannot be used whole."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        local_gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                if not _is_split(handle):
                    gpu_type = pynvml.nvmlDeviceGetName(handle).replace(" ", "-")
                    local_gpus.append(LocalGpu(uuid, gpu_type, _memory(handle), (str(index), uuid)))
            except pynvml.NVMLError as error:
                log.warning("A GPU does not answer, and is left out.", extra={"index": index, "error": str(error)})
        return local_gpus
    finally:
        pynvml.nvmlShutdown()


def _is_split(handle: object) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError_NotSupported:
        return False


def _memory(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError_NotSupported:  # it shares the host's
        return 0

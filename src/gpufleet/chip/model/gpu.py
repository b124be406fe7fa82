"""A GPU as chiplets joined by links, and the presets."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from gpufleet.model.units import GIB

GB_PER_S = 1e9


@dataclass(frozen=True)
class Gpu:
    """Equal chiplets, each with its part of the SMs and of the memory. AMD's compute units count as SMs."""

    name: str
    chiplets: int
    sms_per_chiplet: int
    memory: int
    bandwidth: float
    """Of all the memory, in bytes a second."""
    link_bandwidth: float = math.inf
    """Of one link, both ways together."""
    links: Literal["ring", "switch"] = "switch"
    """A ring links each chiplet to the next, and a switch gives each chiplet one link to all the others."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    group_sms: int = 8
    """The smallest equal groups into which the driver splits the SMs."""
    mig_sms: tuple[int, ...] = ()
    """The SMs of the MIG profiles 1g, 2g, 3g, 4g and 7g, if it has them."""

    @property
    def sms(self) -> int:
        return self.chiplets * self.sms_per_chiplet


_A100_MIG = (14, 28, 42, 56, 98)

# No cost of crossing chiplets is public for MI300X. Its links are assumed to be just enough to carry all of the
# memory's traffic, which is how those of MCM-GPU were sized. MCM-GPU's memory size is assumed too.
PRESETS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100-40gb", 1, 108, 40 * GIB, 1555 * GB_PER_S, group_sms=4, mig_sms=_A100_MIG),
        Gpu("a100-80gb", 1, 108, 80 * GIB, 2039 * GB_PER_S, group_sms=4, mig_sms=_A100_MIG),
        Gpu("h100", 1, 132, 80 * GIB, 3350 * GB_PER_S, mig_sms=(16, 32, 60, 64, 132)),
        Gpu("b200", 2, 74, 180 * GIB, 8000 * GB_PER_S, 10_000 * GB_PER_S, mig_sms=(18, 36, 70, 72, 148)),
        Gpu("mi300x", 8, 38, 192 * GIB, 5300 * GB_PER_S, 1200 * GB_PER_S, vendor="amd"),
        Gpu("mcm-gpu", 4, 64, 64 * GIB, 3000 * GB_PER_S, 768 * GB_PER_S, "ring"),
    )
}

_SPELLINGS = {
    r"a100(?!\d).*80 ?g": "a100-80gb",
    r"a100(?!\d)": "a100-40gb",
    r"h100(?!\d)": "h100",
    r"b200(?!\d)": "b200",
    r"mi300x": "mi300x",
    r"mcm": "mcm-gpu",
}


def preset_for(gpu_type: str) -> Gpu | None:
    """The preset that a label such as `NVIDIA-H100-80GB-HBM3` names. An A100 of no stated size has 40 GB."""
    label = gpu_type.casefold()
    if re.search(r"\dg\.\d+gb", label):  # a MIG instance, which is only a part of the GPU that it names
        return None
    return next((PRESETS[name] for word, name in _SPELLINGS.items() if re.search(f"(?<![a-z0-9]){word}", label)), None)

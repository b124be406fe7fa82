"""What passes between a GPU and whatever decides how it is shared."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from gpufleet.model.arrays import Floats, Ints


class Limit(StrEnum):
    """What keeps a workload from running faster."""

    COMPUTE = "compute"
    MEMORY = "memory"
    PARALLELISM = "parallelism"


@dataclass(slots=True)
class Counters:
    """All that can be seen of one workload. The amounts are since the last decision."""

    floor: int
    """The SMs that it is promised."""
    seconds: float
    progress: Floats
    """Instructions done, in SM-seconds, by the number of its SMs that were busy."""
    crowded: Floats
    """The part of `progress` made while more thread blocks were waiting for an SM."""
    traffic: float
    """Bytes moved, as the seconds that all the memory would take to move them."""
    peak: float
    """The most traffic that it made for each instruction."""


@dataclass(frozen=True)
class PartitionPlan:
    """Who owns which SMs, until it is time for the next decision."""

    sms: Mapping[str, Ints]
    """By workload and chiplet."""
    seconds: float
    borrowers: tuple[str, ...] = ()
    """Those that may use others' idle SMs, the first in line first."""
    limits: Mapping[str, Limit] = field(default_factory=dict)
    sampling: str | None = None
    """The workload that has the GPU so that it can be measured."""


class Partitioner(Protocol):
    def decide(self, counters: Mapping[str, Counters]) -> PartitionPlan:
        """Called when the last plan has run out, and when a workload arrives or ends. All present are named."""

"""The speeds at which jobs run while they share a GPU, for the fleet's scheduler."""

from typing import Literal, NamedTuple

import numpy as np

from gpufleet.chip.model.goal import Goal
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.model.workload import Workload
from gpufleet.chip.static.split import best_split, even_split, expected_speeds, least_sms, needed_sms
from gpufleet.model.units import GPU

Method = Literal["time-slice", "even-split", "max-sm"]

TURN_SECONDS = 2e-3
"""How long a workload has the GPU under time slicing."""

HANDOVER_SECONDS = 1e-5
"""How long an SM does nothing when it passes from one workload to another. An assumption."""


class Division(NamedTuple):
    """Each workload's share, in thousandths that sum to a whole GPU, and its speed, where 1 is alone on it."""

    shares: tuple[int, ...]
    speeds: tuple[float, ...]


def divide(gpu: Gpu, workloads: tuple[Workload, ...], least_shares: tuple[int, ...], method: Method) -> Division | None:
    """None if the workloads do not fit together. Shares are of the SMs, or under time slicing of the time."""
    if len(workloads) == 1:
        return Division((GPU,), (1.0,))
    floors = tuple(share / GPU for share in least_shares)
    if method == "time-slice":
        least = np.array([least_sms(gpu, floor, 1) for floor in floors])
    else:
        least = needed_sms(gpu, workloads, floors, 1)
    if least.sum() > gpu.sms or sum(workload.memory for workload in workloads) > gpu.memory:
        return None
    sms = best_split(gpu, workloads, least, 1, Goal.THROUGHPUT) if method == "max-sm" else even_split(least, gpu.sms, 1)
    turns = sms / gpu.sms * (1 - HANDOVER_SECONDS / TURN_SECONDS)
    speeds = turns if method == "time-slice" else expected_speeds(gpu, workloads, sms)
    shares = sms * GPU // gpu.sms
    shares[shares.argmax()] += GPU - shares.sum()
    return Division(tuple(shares.tolist()), tuple(speeds.clip(max=1.0).tolist()))

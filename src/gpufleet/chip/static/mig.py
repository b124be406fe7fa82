"""The best layout of MIG instances for some workloads."""

from collections.abc import Sequence
from functools import cache
from itertools import permutations
from typing import NamedTuple

import numpy as np

from gpufleet.chip.model.bandwidth import striped_reach
from gpufleet.chip.model.goal import Goal
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.model.slices import COMPUTE_SLICES, MEMORY_SLICES, PROFILES, Profile
from gpufleet.chip.model.timing import timing_of
from gpufleet.chip.model.workload import Curve, Workload

_ROUNDING = 1e-9


class Instance(NamedTuple):
    profile: Profile
    start: int


def best_layout(gpu: Gpu, workloads: Sequence[Workload], floors: Sequence[float], goal: Goal) -> list[Instance] | None:
    """An instance for each workload, or None if no layout suits them all. A floor is a share of the compute slices."""
    speeds = [
        {profile: speed_on(gpu, workload, profile) for profile in PROFILES if _meets(profile, floor)}
        for workload, floor in zip(workloads, floors, strict=True)
    ]
    options = {
        profiles: row
        for profiles in _layouts(len(workloads))
        if all(row := [of.get(profile, 0.0) for of, profile in zip(speeds, profiles, strict=True)])
    }
    if not options:
        return None
    return _layouts(len(workloads))[list(options)[goal.score(np.array(list(options.values()))).argmax()]]


def sms_of(gpu: Gpu, profile: Profile) -> int:
    return gpu.mig_sms[PROFILES.index(profile)]


def speed_on(gpu: Gpu, workload: Workload, profile: Profile) -> float:
    """0 where it does not fit. Instances share nothing, so the others make no difference."""
    if workload.memory * MEMORY_SLICES > gpu.memory * profile.memory:
        return 0.0
    sms = sms_of(gpu, profile)
    if not isinstance(workload, Curve):
        return float(timing_of(workload, gpu).speed(sms, profile.memory / MEMORY_SLICES * striped_reach(gpu)))
    if workload.on_mig:
        return float(workload.relative_speed(profile.share)) if profile.share in workload.shares else 0.0
    return min(1.0, float(workload.relative_speed(sms / gpu.sms)))


def _meets(profile: Profile, floor: float) -> bool:
    return profile.compute / COMPUTE_SLICES >= floor - _ROUNDING


@cache
def _layouts(count: int) -> dict[tuple[Profile, ...], list[Instance]]:
    """One valid layout for each list of `count` profiles that has any."""
    layouts: list[list[Instance]] = [[]]
    for _ in range(count):
        layouts = [
            [*layout, Instance(profile, start)]
            for layout in layouts
            for profile in PROFILES
            for start in profile.starts
            if not layout or start >= layout[-1].start + layout[-1].profile.memory
        ]
    distinct = {tuple(sorted(profile for profile, _ in layout)): layout for layout in reversed(layouts)}
    return {
        tuple(profile for profile, _ in order): list(order)
        for layout in distinct.values()
        for order in permutations(layout)
    }

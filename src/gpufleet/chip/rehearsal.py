"""The online partitioner at work on some workloads as they come and go, for a picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpufleet.chip.control import Plan
from gpufleet.chip.goal import Goal
from gpufleet.chip.gpu import Gpu
from gpufleet.chip.partitioner import MaxSm
from gpufleet.chip.running import Running, SharingJob
from gpufleet.chip.simulator import simulate
from gpufleet.chip.split import needed_sms
from gpufleet.chip.timing import timing_of
from gpufleet.chip.workload import Workload
from gpufleet.model.arrays import Floats

_SECONDS = 0.25
_MOST_KERNELS = 20_000
_BINS = 250


@dataclass(frozen=True)
class Rehearsal:
    seconds: float
    plans: list[tuple[float, Plan]]
    busy: dict[str, Floats]
    """Each workload's mean of busy SMs, in equal stretches of the time."""


def rehearse(
    gpu: Gpu, workloads: Mapping[str, Workload], floors: Mapping[str, float], step: int, goal: Goal
) -> Rehearsal:
    """The workloads arrive one by one in the first third of the time, and the first of them ends early."""
    members = list(workloads.values())
    seconds = min(_SECONDS, _MOST_KERNELS * min(float(timing_of(each, gpu).alone.mean()) for each in members))
    least = needed_sms(gpu, members, [floors.get(name, 0.0) for name in workloads], step)
    least = np.minimum(least, gpu.sms // step * step)  # MIG can meet a floor that whole steps cannot
    tenants = [
        SharingJob(name, workload, floor, seconds / 3 * index / len(members), seconds / 2 if index == 0 else np.inf)
        for index, ((name, workload), floor) in enumerate(zip(workloads.items(), least.tolist(), strict=True))
    ]
    times = [0.0]
    totals = {name: [0.0] for name in workloads}

    def watch(now: float, length: float, running: Sequence[Running]) -> None:
        held = {one.tenant.name: one.held for one in running}
        times.append(now + length)
        for name, total in totals.items():
            total.append(total[-1] + held.get(name, 0) * length)

    plans = simulate(gpu, tenants, MaxSm(gpu, step, goal), seconds, watch=watch).plans
    edges = np.linspace(0, seconds, _BINS + 1)
    return Rehearsal(seconds, plans, {n: np.diff(np.interp(edges, times, t)) / edges[1] for n, t in totals.items()})

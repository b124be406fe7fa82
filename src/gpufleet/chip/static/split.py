"""Fixed splits of a GPU's SMs, in which each workload has the same part of every chiplet."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpufleet.chip.model.bandwidth import served, striped_reach
from gpufleet.chip.model.goal import Goal
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.model.timing import timing_of
from gpufleet.chip.model.workload import Curve, Workload
from gpufleet.model.arrays import Floats, Ints

CO_RUN_SLOWDOWN = 1.09
"""Workloads that split the SMs still share caches and power. This is the median in iGniter's co-runs under MPS."""

_ROUNDING = 1e-9


def least_sms(gpu: Gpu, floor: float, step: int) -> int:
    """The fewest SMs, in whole steps, that make up this share of the GPU."""
    return step * max(1, math.ceil(floor * gpu.sms / step - _ROUNDING))


def needed_sms(gpu: Gpu, workloads: Sequence[Workload], floors: Sequence[float], step: int) -> Ints:
    """Each workload's floor, or the least on which it is known to run if that is more."""
    known = (workload.least_share if isinstance(workload, Curve) else 0.0 for workload in workloads)
    return np.array([least_sms(gpu, max(pair), step) for pair in zip(floors, known, strict=True)])


def even_split(least: Ints, total: int, step: int) -> Ints:
    """As equal as the floors allow."""
    sms = least.copy()
    for _ in range((total - sms.sum()) // step):
        sms[sms.argmin()] += step
    return sms


def even_chiplets(gpu: Gpu, least: Ints) -> Ints | None:
    """An even split in whole chiplets, if there are enough of them."""
    size = gpu.sms_per_chiplet
    whole = -(-least // size) * size
    return even_split(whole, gpu.sms, size) if whole.sum() <= gpu.sms else None


def best_split(gpu: Gpu, workloads: Sequence[Workload], least: Ints, step: int, goal: Goal) -> Ints:
    """Exact if the workloads do not compete for bandwidth. If they do, no trade between two of them improves it."""
    extra = np.arange((gpu.sms - least.sum()) // step + 1)
    rest = extra[:, None] - extra  # by steps handed out so far, and steps for the next workload
    best, choices = np.where(extra == 0, 0.0, -np.inf), []
    for workload, fewest in zip(workloads, least, strict=True):
        worth = goal.worth(_undisturbed(gpu, workload, fewest + extra * step))
        totals = np.where(rest >= 0, best[rest] + worth, -np.inf)
        best = totals.max(1)
        choices.append(totals.argmax(1))
    sms, left = least.copy(), extra[-1]
    for index in reversed(range(len(sms))):
        sms[index] += choices[index][left] * step
        left -= choices[index][left]

    def score(splits: Ints) -> Floats:
        return goal.score(expected_speeds(gpu, workloads, splits))

    while (better := best_trade(sms, least, step, score, _ROUNDING)) is not None:
        sms = better
    return sms


def best_trade(sms: Ints, least: Ints, step: int, score: Callable[[Ints], Floats], margin: float) -> Ints | None:
    """The best split in which one workload gives SMs to another, if it scores more than `margin` above this one."""
    giver, taker, steps = np.nonzero(
        ~np.eye(len(sms), dtype=bool)[:, :, None]
        & (np.arange(sms.max() // step) < ((sms - least) // step)[:, None, None])
    )
    splits, rows = np.tile(sms, (len(steps) + 1, 1)), np.arange(len(steps))
    splits[rows, giver] -= (steps + 1) * step
    splits[rows, taker] += (steps + 1) * step
    scores = score(splits)
    best = scores.argmax()
    return splits[best] if scores[best] > scores[-1] * (1 + margin) else None


def expected_speeds(gpu: Gpu, workloads: Sequence[Workload], sms: Ints) -> Floats:
    """The steady speeds under one split or many. The last axis is the workload."""
    speeds = np.stack([_undisturbed(gpu, workload, sms[..., index]) for index, workload in enumerate(workloads)], -1)
    # A curve tells nothing of its traffic, so it is taken to need as much of the bandwidth as of the SMs.
    reach = striped_reach(gpu)
    demands = np.stack(
        [
            np.minimum(speeds[..., index], sms[..., index] / gpu.sms) * reach
            if isinstance(workload, Curve)
            else speeds[..., index] * timing_of(workload, gpu).traffic
            for index, workload in enumerate(workloads)
        ],
        -1,
    )
    speeds *= served(demands, np.full((*demands.shape, 1), 1 / reach))
    return speeds / CO_RUN_SLOWDOWN if len(workloads) > 1 else speeds


def _undisturbed(gpu: Gpu, workload: Workload, sms: Ints) -> Floats:
    if isinstance(workload, Curve):
        return np.minimum(workload.relative_speed(sms / gpu.sms), 1.0)
    return timing_of(workload, gpu).speed(sms, striped_reach(gpu))

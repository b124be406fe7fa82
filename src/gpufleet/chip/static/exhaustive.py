"""The best static split, by a search that knows the workloads: the yardstick for the online partitioner."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import combinations, permutations

import numpy as np

from gpufleet.chip.model.bandwidth import load, reach, served
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.model.placement import packed, striped
from gpufleet.chip.model.timing import timing_of
from gpufleet.chip.model.workload import Workload
from gpufleet.model.arrays import Floats, Ints

_BATCH = 512

Layout = Callable[[Gpu, Sequence[int]], Ints]


def best_static(gpu: Gpu, workloads: Sequence[Workload], step: int, seconds: float) -> Ints:
    """The SMs, by workload and chiplet, that give the highest STP over the first `seconds`.

    It tries every way to hand out all the steps: striped, and packed with the workloads in every order. Pages lie
    where the SMs are, and bandwidth is shared by each workload's mean traffic.
    """
    best, chosen = 0.0, np.zeros((0, 0), np.int64)
    each = np.arange(len(workloads))
    traffic = np.array([timing_of(workload, gpu).traffic for workload in workloads])
    for layout in (striped, packed) if gpu.chiplets > 1 else (striped,):
        starts, ends = _splits(gpu.sms // step, len(workloads), ordered=layout is packed)
        sms, loads = _spans(gpu, step, layout)
        speeds = np.stack([_speeds(gpu, step, layout, workload, seconds) for workload in workloads])[each, starts, ends]
        # Sharing bandwidth only slows, so the search can stop at the first split that would lose even without it.
        bounds = speeds.sum(1)
        hopeful = np.flatnonzero(bounds > best)
        hopeful = hopeful[np.argsort(-bounds[hopeful], kind="stable")]
        for at in range(0, len(hopeful), _BATCH):
            batch = hopeful[at : at + _BATCH]
            if bounds[batch[0]] <= best:
                break
            stp = (speeds[batch] * served(speeds[batch] * traffic, loads[starts[batch], ends[batch]])).sum(1)
            if stp.max() > best + 1e-9:
                best, chosen = stp.max(), sms[starts[batch[stp.argmax()]], ends[batch[stp.argmax()]]]
    return chosen


@cache
def _splits(steps: int, workloads: int, ordered: bool) -> tuple[Ints, Ints]:
    """The first step of each workload and the one after its last, by split."""
    edges = np.array([(0, *cuts, steps) for cuts in combinations(range(1, steps), workloads - 1)])
    orders = list(permutations(range(workloads)))
    # A mirror image is as good as the original.
    places = np.array([order for order in orders if order[0] <= order[-1]] if ordered else orders[:1])
    return edges[:, places].reshape(-1, workloads), edges[:, places + 1].reshape(-1, workloads)


@lru_cache(maxsize=16)
def _spans(gpu: Gpu, step: int, layout: Layout) -> tuple[Ints, Floats]:
    """The SMs and the loads of each run of steps, by its start and end."""
    before = layout(gpu, [0, *[step] * (gpu.sms // step)]).cumsum(0)
    sms = (before[None] - before[:, None]).clip(0)
    return sms, load(gpu, sms, sms)


@lru_cache(maxsize=256)
def _speeds(gpu: Gpu, step: int, layout: Layout, workload: Workload, seconds: float) -> Floats:
    """A workload's speed by itself on each run of steps."""
    sms, loads = _spans(gpu, step, layout)
    timing = timing_of(workload, gpu)
    done = np.concatenate([[0], timing.alone.cumsum()])

    @cache
    def speed(count: int, most: float) -> float:
        if not count:
            return 0.0
        clock = np.concatenate([[0], timing.seconds(count, most).cumsum()])
        passes, rest = divmod(seconds, clock[-1])
        return float(passes * done[-1] + np.interp(rest, clock, done)) / seconds

    speeds: Floats = np.vectorize(speed)(sms.sum(-1), reach(loads).round(9))
    return speeds

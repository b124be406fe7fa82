"""A workload's kernels as they run on one GPU."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from gpufleet.chip.model.bandwidth import striped_reach
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.model.workload import BANDWIDTH_OF_KIND, Curve, Kernel, Series, Workload
from gpufleet.model.arrays import Floats, Ints

_CURVE_PASS_SECONDS = 1e-3
_LEAST_APPETITE = 1e-12


@dataclass(frozen=True, eq=False)
class Timing:
    """One entry for each kernel."""

    gpu: Gpu
    width: Ints
    """The SMs that it can use."""
    work: Floats
    """In SM-seconds."""
    appetite: Floats
    """The traffic of one SM that never waits for memory."""

    def seconds(self, sms: ArrayLike, reach: ArrayLike) -> Floats:
        """Each kernel's time, along a new last axis, on so many SMs and with so much traffic at most."""
        fed = np.asarray(reach)[..., None] / self.appetite
        times: Floats = self.work / np.minimum(np.minimum(np.asarray(sms)[..., None], self.width), fed)
        return times

    @cached_property
    def alone(self) -> Floats:
        """Each kernel's time alone on the whole GPU."""
        return self.seconds(self.gpu.sms, striped_reach(self.gpu))

    @cached_property
    def traffic(self) -> float:
        """Its mean traffic alone on the whole GPU."""
        return float(self.work @ self.appetite / self.alone.sum())

    def speed(self, sms: ArrayLike, reach: ArrayLike) -> Floats:
        """Over whole passes, as a share of its speed alone on the whole GPU."""
        speeds: Floats = self.alone.sum() / self._by_shape.seconds(sms, reach).sum(-1)
        return speeds

    @cached_property
    def _by_shape(self) -> "Timing":
        shapes, which = np.unique(np.stack([self.width, self.appetite]), axis=1, return_inverse=True)
        return Timing(self.gpu, shapes[0].astype(np.int64), np.bincount(which, self.work).astype(float), shapes[1])


@lru_cache(maxsize=1024)
def timing_of(workload: Workload, gpu: Gpu) -> Timing:
    kernels = workload.kernels if isinstance(workload, Series) else _kernels_like(workload, gpu)
    width = np.array([min(kernel.sms, gpu.sms) for kernel in kernels])
    work = width * np.array([kernel.seconds for kernel in kernels])
    appetite = [
        BANDWIDTH_OF_KIND[kernel.kind] / gpu.sms if kernel.bytes is None else kernel.bytes / gpu.bandwidth / amount
        for kernel, amount in zip(kernels, work, strict=True)
    ]
    return Timing(gpu, width, work, np.maximum(appetite, _LEAST_APPETITE))


def _kernels_like(curve: Curve, gpu: Gpu) -> list[Kernel]:
    """A series with nearly this curve, for the simulator.

    On n SMs, n times the time of a series is convex in n, and its slope is the time in kernels of at most n SMs.
    """
    sms = np.arange(1, gpu.sms + 1)
    slopes = np.diff(sms / np.minimum(curve.relative_speed(sms / gpu.sms), 1)).clip(0, 1)
    times = np.diff(np.sort(slopes), prepend=0, append=1)
    return [Kernel(int(n), time * _CURVE_PASS_SECONDS) for n, time in zip(sms, times, strict=True) if time > 1e-6]

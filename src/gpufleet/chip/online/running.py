"""A workload on the modelled GPU: the kernel that it is at, and its counters."""

import math
from dataclasses import dataclass

import numpy as np

from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.model.timing import timing_of
from gpufleet.chip.model.workload import Workload
from gpufleet.chip.online.control import Counters
from gpufleet.model.arrays import Ints


@dataclass(frozen=True)
class ScheduledWorkload:
    """A workload, and when it is on the GPU."""

    name: str
    workload: Workload
    floor: int
    """The SMs that it is promised, and that it never lends."""
    arrival: float = 0.0
    work: float = math.inf
    """It ends with the kernel that completes so many seconds of what it would do alone."""


class RunningWorkload:
    def __init__(self, tenant: ScheduledWorkload, gpu: Gpu) -> None:
        timing = timing_of(tenant.workload, gpu)
        columns = (timing.width, timing.work, timing.appetite, timing.alone)
        self._kernels: list[tuple[int, float, float, float]] = list(
            zip(*(column.tolist() for column in columns), strict=True)
        )
        self._sms = gpu.sms
        self.tenant = tenant
        self.finished = 0  # kernels
        self.banked = 0.0  # the seconds that those would have taken alone
        self.pages: Ints | None = None
        self.loads: list[float] = []

        # Counts of SMs.
        self.owned = 0  # under the plan
        self.floor = 0  # of those, the ones that nobody else may touch
        self.claimed = 0  # held, or kept free for it
        self.warm = 0  # on which it was the last to run
        self.rate = 0.0  # held, less those that wait for memory

        self.stall = 0.0  # SM-seconds of handover that are still to be paid
        self._clear_counters()
        self._launch()

    def _launch(self) -> None:
        self.width, self._work, self.appetite, self._alone = self._kernels[self.finished % len(self._kernels)]
        self.left, self.held = self._work, 0

    def _clear_counters(self) -> None:
        self._progress, self._crowded = [0.0] * (self._sms + 1), [0.0] * (self._sms + 1)
        self._traffic = self._peak = 0.0

    def advance(self, seconds: float) -> None:
        work = self.rate * seconds
        if self.stall:
            lost = min(work, self.stall)
            self.stall -= lost
            work -= lost
        self.left -= work
        self._progress[self.held] += work
        if self.held < self.width:
            self._crowded[self.held] += work
        self._traffic += work * self.appetite
        if self.appetite > self._peak and work:
            self._peak = self.appetite

    def finish_kernel(self) -> None:
        self.finished += 1
        self.banked += self._alone
        self._launch()

    @property
    def done(self) -> float:
        """The seconds that all its progress would have taken alone."""
        return self.banked + self._alone * (1 - self.left / self._work)

    def read_counters(self, seconds: float) -> Counters:
        progress, crowded = np.array(self._progress), np.array(self._crowded)
        counters = Counters(self.tenant.floor, seconds, progress, crowded, self._traffic, self._peak)
        self._clear_counters()
        return counters

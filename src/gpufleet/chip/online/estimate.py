"""What the partitioner has learnt of one workload from its counters."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gpufleet.chip.model.bandwidth import striped_reach
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.online.control import Counters, Limit
from gpufleet.model.arrays import Floats

_HALF_LIFE = 0.2  # seconds
_SAMPLE_LASTS = 1.0  # seconds
_MOSTLY = 0.75
_RARELY = 0.05
_SURPRISES_IN_A_ROW = 3
_LEAST_SURPRISE = 0.1
_TIMES_USUAL_SURPRISE = 4
_TINY = 1e-15


class WorkloadEstimate:
    """How much of a workload's work is in kernels of each width, and how much traffic that work makes."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._sms = np.arange(gpu.sms + 1)
        self._forget()

    def _forget(self) -> None:
        self.appetite = self._peak = _TINY  # the traffic of one busy SM, on average and at most
        self._progress, self._crowded = np.zeros(len(self._sms)), np.zeros(len(self._sms))
        self._traffic = self._usual_surprise = 0.0
        self._surprises = self._looks = 0
        self._since_sample, self._is_crowded = math.inf, False
        self._estimate_widths()

    def learn(self, counters: Counters) -> None:
        work = counters.progress.sum()
        if work <= 0:
            return
        if self._has_changed(counters, work):
            self._forget()
        kept = 0.5 ** (counters.seconds / _HALF_LIFE)
        self._progress = kept * self._progress + counters.progress
        self._crowded = kept * self._crowded + counters.crowded
        self._traffic = kept * self._traffic + counters.traffic
        self.appetite = max(self._traffic / self._progress.sum(), _TINY)
        self._peak = max(kept * self._peak, counters.peak, self.appetite)
        self._since_sample += counters.seconds
        self._is_crowded = counters.crowded.sum() > _RARELY * work
        self._estimate_widths()

    @property
    def needs_sample(self) -> bool:
        """Whether it has more thread blocks than SMs, and nobody has lately seen how many more."""
        return self._is_crowded and self._since_sample > _SAMPLE_LASTS

    def note_sample(self) -> None:
        self._since_sample = 0.0

    def rate(self, sms: ArrayLike, reach: ArrayLike) -> Floats:
        """Its progress a second on so many SMs and with so much traffic at most.

        All its traffic is taken to come in bursts at the peak, since it is bursts that a slow link holds up.
        """
        fed, unfed = (
            np.maximum(np.interp(busy, self._sms, self._rates), _TINY)
            for busy in (np.minimum(sms, np.divide(reach, self._peak)), np.asarray(sms))
        )
        bursts = self.appetite / self._peak
        rates: Floats = 1 / (bursts / fed + (1 - bursts) / unfed)
        return rates

    def speed(self, sms: ArrayLike, reach: ArrayLike) -> Floats:
        return self.rate(sms, reach) / self.rate_alone

    def limit(self, sms: int) -> Limit:
        """What holds it back on so many SMs, were it to have the same share of the bandwidth."""
        busy = self._rates[sms]
        if busy * self.appetite > _MOSTLY * sms / self._gpu.sms * striped_reach(self._gpu):
            return Limit.MEMORY
        return Limit.COMPUTE if busy > _MOSTLY * sms else Limit.PARALLELISM

    def _estimate_widths(self) -> None:
        """Kaplan and Meier's estimate, as crowded work is only known to be wider than the SMs that it had.

        Work that is wider than anything seen is taken to fill the GPU.
        """
        at_least = self._progress[::-1].cumsum()[::-1]
        hazard = (self._progress - self._crowded) / np.maximum(at_least, _TINY)
        wider = np.maximum(1 - hazard, 0).cumprod()
        seconds = ((wider[:-1] - wider[1:]) / self._sms[1:]).cumsum() + wider[1:] / self._sms[1:]
        self._rates = np.concatenate([[0], 1 / seconds])
        self._busy = np.concatenate([[0], wider[:-1].cumsum()])  # by SMs at hand, as a mean over the work
        self.rate_alone = float(self.rate(self._gpu.sms, striped_reach(self._gpu)))

    def _has_changed(self, counters: Counters, work: float) -> bool:
        """A new phase is a surprise that lasts, and that is far larger than those which this workload usually gives."""
        if not self._progress.any():
            return False
        at_hand = np.flatnonzero(counters.progress)[-1] if counters.crowded.any() else -1
        surprise = max(
            _apart(counters.traffic / work, self.appetite),
            _apart(float(counters.progress @ self._sms) / work, self._busy[at_hand]),
        )
        allowed = max(_LEAST_SURPRISE, _TIMES_USUAL_SURPRISE * self._usual_surprise)
        if surprise > allowed and self._looks >= _SURPRISES_IN_A_ROW:
            self._surprises += 1
        else:
            self._surprises, self._looks = 0, self._looks + 1
            self._usual_surprise += (surprise - self._usual_surprise) / min(self._looks, 16)
        return self._surprises >= _SURPRISES_IN_A_ROW


def _apart(one: float, other: float) -> float:
    return abs(one - other) / max(one, other, _TINY)

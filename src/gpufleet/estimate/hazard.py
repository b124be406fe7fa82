"""A distribution of durations, given as the chance of ending in each of some stretches that double in length."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from gpufleet.estimate.base import Forecast

EDGES = [0.0, *(2.0**power for power in range(4, 24))]
"""The stretches run from under 16 seconds to 97 days."""

STRETCHES = len(EDGES) - 1
WIDTHS = [end - start for start, end in pairwise(EDGES)]


def stretch_of(seconds: float) -> int:
    return min(bisect_right(EDGES, seconds), STRETCHES) - 1


@dataclass(slots=True)
class Hazards(Forecast):
    """Each of `stretches` is a width, and the chance of ending inside it for a job that reaches it.

    Ends are spread evenly inside a stretch. No job is expected to outlast its `limit`, unless it already has.
    """

    stretches: list[tuple[float, float]]
    limit: float = math.inf

    def remaining(self, ran: float, quantile: float = 0.5) -> float:
        alive, elapsed, beyond = 1.0, 0.0, 1 - quantile
        for width, chance in self._ahead(ran):
            ending = alive * chance
            if alive - ending <= beyond and ending:
                return elapsed + width * (alive - beyond) / ending
            alive -= ending
            elapsed += width
        return elapsed

    def mean_remaining(self, ran: float, horizon: float) -> float:
        alive, mean = 1.0, 0.0
        for width, chance in self._ahead(ran):
            if width >= horizon:
                return mean + alive * horizon * (1 - chance * horizon / width / 2)
            mean += alive * width * (1 - chance / 2)
            alive *= 1 - chance
            horizon -= width
        return mean

    def time_per_finish(self, ran: float, overhead: float) -> float:
        alive, spent, best = 1.0, overhead, math.inf
        for width, chance in self._ahead(ran):
            spent += alive * width * (1 - chance / 2)
            if spent >= best:
                break
            alive *= 1 - chance
            if spent < best * (1 - alive):
                best = spent / (1 - alive)
        return best if best < math.inf else spent

    def _ahead(self, ran: float) -> list[tuple[float, float]]:
        """The width and the chance of ending of each stretch still ahead, the present one cut to what is left."""
        if ran >= EDGES[-1]:
            return [(ran, 1.0)]
        first = bisect_right(EDGES, ran) - 1
        ahead = self.stretches[first:]
        if ran:
            width, chance = ahead[0]
            passed = (ran - EDGES[first]) / width
            ahead[0] = width * (1 - passed), chance * (1 - passed) / (1 - chance * passed)
        if ran < self.limit < EDGES[-1]:
            last = stretch_of(self.limit) - first
            width, chance = ahead[last]
            kept = self.limit - max(ran, EDGES[first + last])
            ahead[last:] = [(kept, chance * kept / width), (1e-9, 1.0)]
        return ahead

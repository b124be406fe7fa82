"""A distribution of durations, given as the chance of ending in each of some stretches that double in length."""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import Final

from gpufleet.estimate.base import Forecast

EDGES: Final = [0.0] + [2.0**power for power in range(4, 24)]
"""The stretches run from under 16 seconds to 97 days."""

STRETCHES: Final = len(EDGES) - 1
WIDTHS: Final = [end - start for start, end in pairwise(EDGES)]
_END: Final = EDGES[-1]


def stretch_of(seconds: float) -> int:
    return bisect_right(EDGES, seconds, 0, STRETCHES) - 1


class Hazards(Forecast):
    """For each stretch, the chance of ending inside it for a job that reaches it.

    Ends are spread evenly inside a stretch. No job is expected to outlast its `limit`, unless it already has.
    """

    def __init__(self, chances: list[float], limit: float = math.inf) -> None:
        self.chances, self.limit = chances, limit

    def remaining(self, ran: float, quantile: float = 0.5) -> float:
        alive, elapsed, beyond = 1.0, 0.0, 1.0 - quantile
        widths, chances = self._ahead(ran)
        for width, chance in zip(widths, chances):
            ending = alive * chance
            if alive - ending <= beyond and ending:
                return elapsed + width * (alive - beyond) / ending
            alive -= ending
            elapsed += width
        return elapsed

    def mean_remaining(self, ran: float, horizon: float) -> float:
        alive, mean = 1.0, 0.0
        widths, chances = self._ahead(ran)
        for width, chance in zip(widths, chances):
            if width >= horizon:
                return mean + alive * horizon * (1.0 - chance * horizon / width * 0.5)
            mean += alive * width * (1.0 - chance * 0.5)
            alive *= 1.0 - chance
            horizon -= width
        return mean

    def time_per_finish(self, ran: float, overhead: float) -> float:
        alive, spent, best = 1.0, overhead, math.inf
        widths, chances = self._ahead(ran)
        for width, chance in zip(widths, chances):
            spent += alive * width * (1.0 - chance * 0.5)
            if spent >= best:
                break
            alive *= 1.0 - chance
            if spent < best * (1.0 - alive):
                best = spent / (1.0 - alive)
        return best if best < math.inf else spent

    def _ahead(self, ran: float) -> tuple[list[float], list[float]]:
        """The width and the chance of ending of each stretch still ahead, the present one cut to what is left."""
        limited = ran < self.limit < _END
        if not ran and not limited:
            return WIDTHS, self.chances
        if ran >= _END:
            return [ran], [1.0]
        first = bisect_right(EDGES, ran) - 1
        widths, chances = WIDTHS[first:], self.chances[first:]
        if ran:
            passed, chance = (ran - EDGES[first]) / widths[0], chances[0]
            widths[0] *= 1.0 - passed
            chances[0] = chance * (1.0 - passed) / (1.0 - chance * passed)
        if limited:
            last = stretch_of(self.limit) - first
            kept = self.limit - (EDGES[first + last] if last else ran)
            chances[last:] = chances[last] * kept / widths[last], 1.0
            widths[last:] = kept, 1e-9
        return widths, chances

"""A distribution of durations, given as the chance of ending in each of some stretches that double in length."""

import math
from typing import Final

from gpufleet.estimate.base import Forecast

_FIRST_POWER: Final = 4

EDGES: Final = [0.0] + [2.0**power for power in range(_FIRST_POWER, 24)]
"""The stretches run from under 16 seconds to 97 days."""

STRETCHES: Final = len(EDGES) - 1
_END: Final = EDGES[-1]
_INSTANT: Final = 1e-9


def stretch_of(seconds: float) -> int:
    return min(max(int(seconds).bit_length() - _FIRST_POWER, 0), STRETCHES - 1)


class Hazards(Forecast):
    """For each stretch, the chance of ending inside it for a job that reaches it.

    Ends are spread evenly inside a stretch. No job is expected to outlast its `limit`, unless it already has.
    """

    def __init__(self, chances: list[float], limit: float = math.inf) -> None:
        self.chances, self.limit = chances, limit

    def chance(self, stretch: int) -> float:
        return self.chances[stretch]

    def remaining(self, ran: float, quantile: float = 0.5) -> float:
        alive, elapsed, beyond = 1.0, 0.0, 1.0 - quantile
        for stretch in range(_present(ran), self._stop(ran)):
            width, chance = self._still_ahead(stretch, ran)
            ending = alive * chance
            if alive - ending <= beyond and ending:
                return elapsed + width * (alive - beyond) / ending
            alive -= ending
            elapsed += width
        return elapsed

    def mean_remaining(self, ran: float, horizon: float) -> float:
        alive, mean = 1.0, 0.0
        for stretch in range(_present(ran), self._stop(ran)):
            width, chance = self._still_ahead(stretch, ran)
            if width >= horizon:
                return mean + alive * horizon * (1.0 - chance * horizon / width * 0.5)
            mean += alive * width * (1.0 - chance * 0.5)
            alive *= 1.0 - chance
            horizon -= width
        return mean

    def time_per_finish(self, ran: float, overhead: float) -> float:
        alive, spent, best = 1.0, overhead, math.inf
        for stretch in range(_present(ran), self._stop(ran)):
            width, chance = self._still_ahead(stretch, ran)
            spent += alive * width * (1.0 - chance * 0.5)
            if spent >= best:
                break
            alive *= 1.0 - chance
            if spent < best * (1.0 - alive):
                best = spent / (1.0 - alive)
        return best if best < math.inf else spent

    def _stop(self, ran: float) -> int:
        """The stretch after the last. At its limit, or beyond `EDGES`, a job has one more, in which it surely ends."""
        if ran < self.limit < _END:
            return stretch_of(self.limit) + 2
        return STRETCHES if ran < _END else STRETCHES + 1

    def _still_ahead(self, stretch: int, ran: float) -> tuple[float, float]:
        """The width and the chance of ending of the part of a stretch that is after `ran` and before the limit."""
        start, limit = EDGES[stretch], self.limit
        if ran < limit < start:
            return _INSTANT, 1.0
        if stretch == STRETCHES:
            return ran, 1.0
        end, chance = EDGES[stretch + 1], self.chance(stretch)
        width = end - start
        if ran > start:
            passed = (ran - start) / width
            start, width, chance = ran, width * (1.0 - passed), chance * (1.0 - passed) / (1.0 - chance * passed)
        if ran < limit < end:
            return limit - start, chance * (limit - start) / width
        return width, chance


def _present(ran: float) -> int:
    return stretch_of(ran) if ran < _END else STRETCHES

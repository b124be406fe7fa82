"""Searches over fleet sizes. Each says which size it needs next, and guesses at those after it."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from gpufleet.formats.run import Summary
from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe
from gpufleet.replay.options import Options
from gpufleet.study.plan.goals import HIGH_END, LOW_END, MEDIAN, Goals
from gpufleet.study.plan.guesses import halvings, in_turns
from gpufleet.study.plan.resize import resized
from gpufleet.study.runner.replays import ReplayCase

_UP, _DOWN = 1.3, 0.85  # gently down, since an overloaded fleet is slow to replay
_USUAL_MIXES = 7
_MIX_STEP, _MIX_GRAIN = 0.2, 0.03  # shares of the size that needs no cloud


@dataclass
class SizeSearch(ABC):
    fleet: Fleet
    recipe: Recipe
    repeats: list[Options]
    goals: Goals
    growth: float
    start: int
    seen: dict[int, list[Summary]] = field(default_factory=dict, init=False)

    @abstractmethod
    def next_size(self) -> int | None: ...

    @abstractmethod
    def guesses(self) -> Iterator[int]: ...

    @abstractmethod
    def choices_left(self) -> int: ...

    def due(self) -> list[int]:
        return [size] if (size := self.next_size()) else []

    def cases(self, size: int) -> list[ReplayCase]:
        fleet = resized(self.fleet, size)
        return [ReplayCase(fleet, self.recipe, options) for options in self.repeats]

    def gpus(self, size: int) -> int:
        return resized(self.fleet, size).gpus


@dataclass
class FewestNodesSearch(SizeSearch):
    """Bisects for a size that meets the goal where one node fewer does not, and then for the ends of its interval."""

    most: int

    def next_size(self) -> int | None:
        return next(filter(None, map(self._next_after, self._outcomes())), None)

    def answer(self, by: int = MEDIAN) -> int | None:
        return min((size for size, repeats in self.seen.items() if self.goals.met(repeats, by)), default=None)

    def guesses(self) -> Iterator[int]:
        """The sizes that follow if the next meets the goal and if it does not, and so on."""
        futures = deque(self._outcomes())
        while futures:
            if size := self._next_after(met := futures.popleft()):
                yield size
                futures += met | {size: True}, met | {size: False}

    def choices_left(self) -> int:
        """The halvings that remain, and one more for the interval. Before there is a range to halve, two to find it."""
        enough = self.answer()
        too_few = max((size for size in self.seen if enough and size < enough), default=None)
        if enough and too_few:
            return (enough - too_few - 1).bit_length() + 1
        return int(self.start * (1 - _DOWN)).bit_length() + 3

    def _outcomes(self) -> list[dict[int, bool]]:
        """Whether each size met the goal: by the median, and by each end of the interval."""
        return [
            {size: self.goals.met(repeats, by) for size, repeats in self.seen.items()}
            for by in (MEDIAN, LOW_END, HIGH_END)
        ]

    def _next_after(self, met: Mapping[int, bool]) -> int | None:
        if not met:
            return self.start
        if (enough := min((size for size in met if met[size]), default=None)) is None:
            return None if (largest := max(met)) >= self.most else min(math.ceil(largest * _UP), self.most)
        if (too_few := max((size for size in met if size < enough), default=None)) is None:
            return int(enough * _DOWN) or None
        return (too_few + enough) // 2 if enough - too_few > 1 else None


@dataclass
class CheapestMixSearch(SizeSearch):
    """Steps down from `start`, the size that needs no cloud, while the cost falls. Then it closes in on the least."""

    gpu_cost: float  # of owning one for as long as the trace lasts

    def next_size(self) -> int | None:
        if self.start not in self.seen:
            return self.start
        sizes = sorted(self.seen)
        best = self.answer() or sizes[0]
        if best == sizes[0] > 1:
            return max(best - math.ceil(self.start * _MIX_STEP), 1)
        neighbours = sizes[max(sizes.index(best) - 1, 0) : sizes.index(best) + 2]
        furthest = max(neighbours, key=lambda size: abs(size - best))
        return (best + furthest) // 2 if abs(furthest - best) > max(self.start * _MIX_GRAIN, 1) else None

    def guesses(self) -> Iterator[int]:
        due = self.next_size() or self.start
        sizes, step = sorted({*self.seen, due}), math.ceil(self.start * _MIX_STEP)
        lower = range(due - step, 0, -step) if due == sizes[0] else ()
        return in_turns(lower, *(halvings(*gap) for gap in pairwise(sizes) if {due, self.answer()} & {*gap}))

    def choices_left(self) -> int:
        return max(_USUAL_MIXES - len(self.seen), 1)

    def answer(self) -> int | None:
        enough = [size for size in sorted(self.seen) if self.goals.met(self.seen[size])]
        return min(enough, key=lambda size: median(self.costs(size)), default=None)

    def least_cost(self) -> float:
        return median(self.costs(size)) if (size := self.answer()) else math.inf

    def costs(self, size: int) -> list[float]:
        owned = self.gpu_cost * self.gpus(size)
        return [owned + each["cloud_cost"] for each in self.seen[size]]

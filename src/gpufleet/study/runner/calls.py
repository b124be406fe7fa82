"""Makes many independent calls, one after another. The other runners make them side by side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from gpufleet.replay.driver import Progress

SharedT = TypeVar("SharedT")
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

Key = Any
"""What the caller knows an item by."""

Function = Callable[[SharedT, ItemT, Progress | None], ResultT]
"""What is large and common to all calls goes in the first argument."""


@dataclass
class Work(Generic[ItemT]):
    """The calls that are still to be made. The caller may add to `needed` after each result.

    `guesses` gives items that may be needed later, the likeliest first, for cores that would otherwise be idle.
    `on_progress` is told how many of the needed calls the unfinished parts add up to.
    """

    needed: dict[Key, ItemT]
    on_progress: Callable[[float], None]
    guesses: Callable[[], Iterable[tuple[Key, ItemT]]] = tuple
    _shares: dict[Key, float] = field(default_factory=dict, init=False)

    def advance(self, key: Key, share: float) -> None:
        self._shares[key] = share
        self._tell()

    def finish(self, key: Key) -> None:
        self.needed.pop(key, None)
        self._shares.pop(key, None)
        self._tell()

    def _tell(self) -> None:
        self.on_progress(len(self.needed) - sum(share for key, share in self._shares.items() if key in self.needed))


class Runner:
    """Makes each call in this process, in turn, and never one that is only a guess."""

    def results(
        self, function: Function[SharedT, ItemT, ResultT], shared: SharedT, work: Work[ItemT]
    ) -> Iterator[tuple[Key, ResultT]]:
        """Each item's key and result, as it is done, until none is needed."""
        while work.needed:
            key, item = next(iter(work.needed.items()))
            result = function(shared, item, partial(work.advance, key))
            work.finish(key)
            yield key, result

    def as_completed(
        self,
        function: Function[SharedT, ItemT, ResultT],
        shared: SharedT,
        items: Sequence[ItemT],
        progress: Progress | None = None,
    ) -> Iterator[tuple[int, ResultT]]:
        """Each item's position and result."""

        def tell(left: float) -> None:
            if progress:
                progress(1 - left / len(items))

        return self.results(function, shared, Work(dict(enumerate(items)), tell))

    def map(
        self,
        function: Function[SharedT, ItemT, ResultT],
        shared: SharedT,
        items: Sequence[ItemT],
        progress: Progress | None = None,
    ) -> list[ResultT]:
        results = dict(self.as_completed(function, shared, items, progress))
        return [results[position] for position in range(len(items))]


def part_of(progress: Progress | None, start: float, end: float) -> Progress | None:
    """For a step that takes the whole from `start` to `end`."""
    return progress and (lambda share: progress(start + share * (end - start)))

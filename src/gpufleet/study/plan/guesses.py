"""What a search may ask for after its present step, so that idle cores can replay it already."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import TypeVar

T = TypeVar("T")


def halvings(low: int, high: int) -> Iterator[int]:
    """All that a bisection between the two could try, those of its earlier steps first."""
    ranges = deque([(low, high)])
    while ranges:
        low, high = ranges.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            ranges += (middle, high), (low, middle)


def in_turns(*sources: Iterable[T]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (each for turn in zip_longest(*sources) for each in turn if each is not None)

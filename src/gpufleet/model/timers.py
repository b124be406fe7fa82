"""Rows that come due in order of time."""

import math
from bisect import insort
from heapq import heappop, heappush
from typing import Any, Final, Generic, TypeVar

from gpufleet.model.units import MINUTE

Row = TypeVar("Row", bound=tuple[Any, ...])

_PERIOD: Final = 10 * MINUTE


class Timers(Generic[Row]):
    """As a heap of rows that begin with a finite time, but only those of the present period are kept in order.

    One heap with a row for each job of a large fleet does not fit the processor's cache, which makes it slow.
    """

    def __init__(self) -> None:
        self._soon: list[Row] = []  # in order
        self._taken = 0  # of those
        self._soon_until = -math.inf
        self._later: dict[float, list[Row]] = {}  # by the end of their period
        self._ends: list[float] = []  # a heap of those

    def add(self, row: Row) -> None:
        time: float = row[0]
        if time < self._soon_until:
            insort(self._soon, row, self._taken)
            return
        end = (time // _PERIOD + 1) * _PERIOD
        if rows := self._later.get(end):
            rows.append(row)
        else:
            self._later[end] = [row]
            heappush(self._ends, end)

    def first_by(self, time: float) -> Row | None:
        """The first row, unless it is later than this."""
        if self._taken == len(self._soon):
            if not self._ends or self._ends[0] - _PERIOD > time:
                return None
            self._soon_until = heappop(self._ends)
            self._soon, self._taken = self._later.pop(self._soon_until), 0
            self._soon.sort()
        row = self._soon[self._taken]
        due: float = row[0]
        return row if due <= time else None

    def drop_first(self) -> None:
        """The row that `first_by` gave."""
        self._taken += 1

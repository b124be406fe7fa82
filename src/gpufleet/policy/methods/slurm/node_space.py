"""Backfill's map of which nodes are reserved when. A reservation takes whole nodes, however small its job."""

from bisect import bisect_right

from gpufleet.ledger.nodes import NodeSet


class NodeSpace:
    """Slots of time, from now to the end of the window. They begin at multiples of the resolution."""

    def __init__(self, now: float, window: float, resolution: float) -> None:
        self._resolution = resolution
        self._end = max(self._round(now + window), self._round(now) + resolution)
        self._begins = [self._round(now)]
        self._reserved: list[NodeSet] = [0]

    def reserved(self, start: float, end: float) -> NodeSet:
        """At any time from `start` up to and including `end`."""
        nodes = 0
        for each in self._reserved[self._slot(start) : self._slot(end) + 1] if start < self._end else ():
            nodes |= each
        return nodes

    def next_release(self, nodes: NodeSet, start: float, end: float) -> float | None:
        """When one of these nodes that is reserved in this span is next free, if that is worth another test."""
        reserved, last = 0, self._slot(end)
        for slot in range(self._slot(start), min(last + 2, len(self._begins) - 1)):
            reserved |= self._reserved[slot]
            if nodes & reserved & ~self._reserved[slot + 1]:
                return self._begins[slot + 1]
        return None

    def overlaps(self, nodes: NodeSet, start: float, end: float) -> bool:
        """Whether a reservation of these nodes would meet another, once both times are rounded down."""
        start, end = self._round(start), self._round(end)
        return end > start and bool(nodes & self.reserved(start, end - self._resolution))

    def reserve(self, nodes: NodeSet, start: float, end: float) -> None:
        start = self._round(start)
        first = self._split(start)
        last = self._split(min(max(self._round(end), start + self._resolution), max(self._end, start)))
        for slot in range(first, last):
            self._reserved[slot] |= nodes

    def _split(self, time: float) -> int:
        slot = self._slot(time)
        if self._begins[slot] < time:
            slot += 1
            self._begins.insert(slot, time)
            self._reserved.insert(slot, self._reserved[slot - 1])
        return slot

    def _slot(self, time: float) -> int:
        return bisect_right(self._begins, time) - 1

    def _round(self, time: float) -> float:
        return time // self._resolution * self._resolution

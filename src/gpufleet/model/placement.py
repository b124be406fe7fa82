"""What a job needs on one node, and what it holds there."""

from typing import NamedTuple


class Piece(NamedTuple):
    """The part of a job that must lie inside one node: `share` of each of `cards` GPUs, CPUs and memory."""

    cards: int
    share: int
    cpus: int
    memory: int


class Slot(NamedTuple):
    """A piece that has been given a node and devices. `node` is a position in `Fleet.nodes`."""

    job: str
    node: int
    devices: tuple[int, ...]
    share: int
    cpus: int
    memory: int

    @property
    def piece(self) -> Piece:
        return Piece(len(self.devices), self.share, self.cpus, self.memory)


Placement = tuple[Slot, ...]
"""All the slots of one job, in one cluster."""

"""What a collective sends from leaf to leaf. In each step a rank sends at most one flow and receives at most one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

import numpy as np

from gpufleet.model.allocation import Tasks
from gpufleet.model.arrays import Floats, Ints

MOST_FLOWS = 1 << 20
"""A larger all-to-all is represented by evenly spaced steps."""

Layout = tuple[tuple[int, int], ...]
"""For each node in order of ranks: its leaf, numbered from 0 within the job, and its count of ranks."""


@dataclass(frozen=True, slots=True, eq=False)
class Traffic:
    """Only the flows that leave their leaf, in order of source. `volumes` has every step, and sums to 1."""

    leaf: Ints  # of each rank
    source: Ints
    target: Ints
    step: Ints
    volumes: Floats
    sampled: bool


def layout_of(tasks: Tasks, leaf_of: Callable[[int], int]) -> tuple[tuple[int, ...], Layout]:
    """The leaves of some tasks in order of ranks, and their layout on those. Each device is a rank."""
    numbers: dict[int, int] = {}
    layout = []
    for node, on_node in groupby(tasks, attrgetter("node")):
        if ranks := sum(len(task.devices) for task in on_node):
            layout.append((numbers.setdefault(leaf_of(node), len(numbers)), ranks))
    return tuple(numbers), tuple(layout)


@lru_cache(maxsize=128)
def traffic_of(collective: str, layout: Layout) -> Traffic:
    leaves, sizes = np.array(layout, dtype=np.int64).T
    leaf = np.repeat(leaves, sizes)
    count, sampled = len(leaf), False
    ranks = np.arange(count)[:, None]
    if collective == "all-to-all":
        stride = -(-count * (count - 1) // MOST_FLOWS)
        targets = (ranks + np.arange(1, count, stride)) % count
        volumes, sampled = np.ones(targets.shape[1]), stride > 1
    elif collective == "halving-doubling" and count.bit_count() == 1:
        distances = 1 << np.arange(count.bit_length() - 1)
        targets, volumes = ranks ^ distances, 1 / distances
    else:
        targets, volumes = _next_in_ring(sizes)[:, None], np.ones(1)
    source, step = np.nonzero(leaf[targets] != leaf[ranks])
    return Traffic(leaf, source, targets[source, step], step, volumes / volumes.sum(), sampled)


def _next_in_ring(sizes: Ints) -> Ints:
    """Each local GPU index has a ring through the nodes that have it."""
    firsts, targets = np.cumsum(sizes) - sizes, np.empty(sizes.sum(), dtype=np.int64)
    for index in range(sizes.max()):
        ring = firsts[sizes > index] + index
        targets[ring] = np.roll(ring, -1)
    return targets

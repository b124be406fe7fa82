"""How many gangs of one size a cluster could take now. The report and the service's metrics ask; a pass never does."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

_LARGEST_SIZE = 1024


class FreeNodes(NamedTuple):
    """Nodes that take jobs, each with `size` GPUs of which nobody holds any part of `idle`."""

    size: int
    idle: int
    nodes: int


def gang_sizes(most: int) -> list[int]:
    """The powers of two up to this many GPUs."""
    return [2**power for power in range(min(most, _LARGEST_SIZE).bit_length())]


@lru_cache(maxsize=4096)
def gangs_that_fit(free: tuple[FreeNodes, ...], gpus: int) -> int:
    """All at once, by GPUs alone. A gang lies inside a node, or fills empty ones and takes one more for the rest."""
    gangs, left = 0, Counter[tuple[int, int]]()
    for size, idle, nodes in free:
        gangs += idle // gpus * nodes
        left[size, idle % gpus] += nodes
    while taken := _nodes_for(left, gpus):
        needs = Counter[tuple[int, int]]()
        for kind, nodes, _ in taken:
            needs[kind] += nodes
        copies = min(left[kind] // nodes for kind, nodes in needs.items())
        gangs += copies
        for (size, idle), nodes, each in taken:
            left[size, idle] -= nodes * copies
            left[size, idle - each] += nodes * copies
    return gangs


def _nodes_for(free: Counter[tuple[int, int]], gpus: int) -> list[tuple[tuple[int, int], int, int]]:
    """For one gang, if it fits: each kind of node that it takes, how many of those, and how many GPUs on each."""
    rest, taken = free.copy(), []
    for size in sorted({size for size, _ in free if size}, reverse=True):
        if whole := min(rest[size, size], (gpus - 1) // size):
            taken.append(((size, size), whole, size))
            rest[size, size] -= whole
            gpus -= whole * size
        if fitting := [(idle, size) for (size, idle), nodes in rest.items() if nodes and idle >= gpus]:
            idle, its_size = min(fitting)
            return [*taken, ((its_size, idle), 1, gpus)]
    return []

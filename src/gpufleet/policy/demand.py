"""What jobs have asked for so far, and how much of a node's free GPU such jobs could use."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from gpufleet.model.ledger import NodeState
from gpufleet.model.placement import Piece
from gpufleet.model.units import GPU
from gpufleet.policy.shape import Shape

_REMEMBERED_JOBS = 40_000
_MOST_JOBS_BETWEEN_EDITIONS = 4_000


class Demand:
    """Counts jobs by shape. `edition` rises in steps, so that what is derived from the counts can be kept."""

    def __init__(self) -> None:
        self.edition = 0
        self._counts: Counter[Shape] = Counter()
        self._seen = self._next_edition = 0
        self._foretold = False

    def count(self, shape: Shape) -> None:
        if self._foretold:
            return
        self._counts[shape] += 1
        self._seen += 1
        if self._seen > self._next_edition:
            self.edition += 1
            self._next_edition = self._seen + min(self._seen // 4, _MOST_JOBS_BETWEEN_EDITIONS)
            if self._counts.total() > _REMEMBERED_JOBS:
                self._counts = Counter({shape: count // 2 for shape, count in self._counts.items() if count > 1})

    def foretell(self, shapes: Iterable[Shape]) -> None:
        """Fix the mix in advance, as the packing experiment allows."""
        self._counts, self._foretold = Counter(shapes), True
        self.edition += 1

    def shares(self) -> dict[Shape, float]:
        total = self._counts.total()
        return {shape: count / total for shape, count in self._counts.items()}


class Kind(NamedTuple):
    """What never changes about a node."""

    gpus: int
    gpu_type: str


class Leftover(NamedTuple):
    """What a node has left. `parts` is what remains of each partly used GPU, in ascending order."""

    kind: Kind
    idle: int
    parts: tuple[int, ...]
    cpus: int
    memory: int

    @classmethod
    def of(cls, node: NodeState) -> "Leftover":
        shared = node.cluster.shared & node.bit
        parts = tuple(sorted([GPU - held for held in node.used if 0 < held < GPU])) if shared else ()
        return cls(Kind(node.size, node.spec.gpu_type), node.idle, parts, node.cpus, node.memory)

    @property
    def gpus(self) -> int:
        return self.idle * GPU + sum(self.parts)

    def after(self, piece: Piece) -> list[tuple[int, "Leftover"]]:
        """Each different way to take the piece: how much was left on the GPU that it takes, and what remains."""
        kind, idle, parts, cpus, memory = self
        cards, share = piece.cards, piece.share
        cpus, memory = cpus - piece.cpus, memory - piece.memory
        if cpus < 0 or memory < 0:
            return []
        if share == GPU:
            return [(GPU, Leftover(kind, idle - cards, parts, cpus, memory))] if cards <= idle else []
        ways = []
        for index, part in enumerate(parts):
            if part >= share and (not index or part != parts[index - 1]):
                others = parts[:index] + parts[index + 1 :]
                rest = tuple(sorted((*others, part - share))) if part > share else others
                ways.append((part, Leftover(kind, idle, rest, cpus, memory)))
        if idle:
            ways.append((GPU, Leftover(kind, idle - 1, tuple(sorted((*parts, GPU - share))), cpus, memory)))
        return ways


def piece_on(shape: Shape, kind: Kind) -> Piece | None:
    """What a job of this shape would put on such a node. None if it needs no GPU, or cannot use these."""
    wanted = shape.request.gpu_types
    if not shape.request.gpus or not kind.gpus:
        return None
    if wanted and kind.gpu_type.casefold() not in map(str.casefold, wanted):
        return None
    return shape.worker or shape.piece(min(shape.cards, kind.gpus))


class Fragmentation:
    """The free GPUs of a node that the next job, drawn from a mix, could not use.

    That is all of them if the job does not fit or needs none, and else the parts too small for it. FGD
    and MCG-Sched both use this measure: for whole GPUs it is r times the share of jobs larger than r.
    """

    def __init__(self, mix: Mapping[Shape, float], counts_memory: bool = True) -> None:
        self._mix, self._counts_memory = mix, counts_memory
        self._fits: dict[Kind, _Fits] = {}

    def __call__(self, left: Leftover) -> float:
        kind, idle, parts, cpus, memory = left
        fits = self._fits.get(kind)
        if fits is None:
            fits = self._fits[kind] = _Fits(self._mix, kind, self._counts_memory)
        by_idle, by_share = fits.within(cpus, memory)
        unusable = idle * GPU * (1 - by_idle[idle])
        for part in parts:
            unusable += part * (1 - by_share[bisect_right(fits.shares, part)])
        return unusable / GPU


class _Fits:
    """For one kind of node, the share of the mix that fits, tabulated as it is asked for."""

    def __init__(self, mix: Mapping[Shape, float], kind: Kind, counts_memory: bool) -> None:
        self._size = kind.gpus
        self._pieces = [
            (piece if counts_memory else piece._replace(memory=0), weight)
            for shape, weight in mix.items()
            if (piece := piece_on(shape, kind)) and piece.cards <= kind.gpus
        ]
        self.shares = sorted({piece.share for piece, _ in self._pieces})
        self._share_index = {share: index + 1 for index, share in enumerate(self.shares)}
        self._cpus = sorted({piece.cpus for piece, _ in self._pieces})
        self._memory = sorted({piece.memory for piece, _ in self._pieces})
        self._tables: dict[tuple[int, int], tuple[list[float], list[float]]] = {}

    def within(self, cpus: int, memory: int) -> tuple[list[float], list[float]]:
        """The share that fits each number of idle GPUs, and that fits a part as large as each of `shares`."""
        key = bisect_right(self._cpus, cpus), bisect_right(self._memory, memory)
        if key not in self._tables:
            by_cards, by_share = [0.0] * (self._size + 1), [0.0] * (len(self.shares) + 1)
            for (cards, share, its_cpus, its_memory), weight in self._pieces:
                if its_cpus <= cpus and its_memory <= memory:
                    by_cards[cards] += weight
                    by_share[self._share_index[share]] += weight
            self._tables[key] = list(accumulate(by_cards)), list(accumulate(by_share))
        return self._tables[key]

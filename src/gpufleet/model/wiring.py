"""The links that a job uses between leaves."""

from dataclasses import dataclass
from enum import StrEnum

from gpufleet.model.arrays import Floats, Ints

FLOW = 1 << 20
"""The load of one flow that is there in every step. Loads are integers, so that releasing them is exact."""


@dataclass(frozen=True, slots=True, eq=False)
class Flows:
    """A job's flows between leaves, routed. A link has a direction, and is a position in `Links.load`."""

    up: Ints  # for each flow, the uplink by which it leaves its leaf
    down: Ints  # and the one by which it enters the other
    links: Ints  # every link that is used, once
    load: Ints  # the job's load on each of those
    mask: int  # the same links, as bits
    # Each use of a link by a step, in order of steps: a position in `links`, and the step's flows there.
    uses: Ints
    counts: Ints
    firsts: Ints  # where each step begins in `uses`
    volumes: Floats  # each of those steps' share of all that the job sends


class Routed(StrEnum):
    HASHED = "hashed"  # the switches choose
    PINNED = "pinned"  # we choose, among links that others may use
    ISOLATED = "isolated"  # on links of its own
    PATCHED = "patched"  # on links of its own, which optical switches join up


@dataclass(frozen=True, slots=True, eq=False)
class Wiring:
    """A job has either `flows` on shared links, or links of its `own`, where its flows need not be worked out."""

    routed: Routed
    leaves: tuple[int, ...]  # in order of ranks
    flows: Flows | None = None
    sends: bool = False  # whether the flows can slow other jobs
    own: tuple[tuple[int, ...], ...] = ()  # for each leaf, uplinks; those at one position are joined to each other
    patched_to: tuple[int, ...] = ()  # the spine of each such position, unless two leaves are patched directly
    setup: float = 0.0  # seconds before the links are ready

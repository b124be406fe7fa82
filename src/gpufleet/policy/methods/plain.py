"""First come first served, shortest first, and best fit."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Annotated

from annotated_types import Ge, Interval

from gpufleet.model.ledger import ClusterState, NodeSet
from gpufleet.model.placement import Piece
from gpufleet.model.units import GPU
from gpufleet.policy.queue import Entry, Queue, Seat
from gpufleet.policy.stage import BLOCKED, PASSED_OVER, SET_ASIDE, STARTED, Order, Outcome, Place, Spot, Walk


@dataclass
class Arrival(Order):
    """In order of arrival."""

    def rank(self, entry: Entry) -> float:
        return 0.0


@dataclass
class Shortest(Order):
    """The least remaining time first."""

    uses_estimates = True

    def rank(self, entry: Entry) -> float:
        return self.state.estimator.forecast(entry.job).remaining(entry.ran(self.state.now))


@dataclass
class LeastGpuTime(Order):
    """QSSF (Hu et al., SC 2021): the least estimated GPU time first, taking this `quantile` of the estimate."""

    uses_estimates = True

    quantile: Annotated[float, Interval(ge=0, le=1)] = 0.5

    def rank(self, entry: Entry) -> float:
        return self.state.time_left(entry, self.quantile) * entry.job.request.gpus / GPU


@dataclass
class InOrder(Walk):
    """Try jobs in the queue's order. With `skip`, go on past those that cannot start.

    A walk looks at no more than `depth` jobs that fit but are kept out by a reservation.
    """

    skip: bool = False
    depth: Annotated[int, Ge(1)] = 100

    def walk(self, queue: Queue, attempt: Callable[[Entry], Outcome]) -> Entry | None:
        next_of_each_line: list[Seat] = sorted(map(queue.seat, queue.heads)) if queue.standing else [*queue.heads]
        depth = self.depth
        while next_of_each_line:
            entry: Entry = heappop(next_of_each_line)[-1]
            outcome = attempt(entry)
            if outcome is SET_ASIDE:
                continue
            if outcome is not STARTED:
                if not self.skip and outcome is BLOCKED:
                    return entry
                depth -= outcome is PASSED_OVER
                if outcome is BLOCKED or depth <= 0 or not self.skip:
                    continue
            elif queue.standing:
                next_of_each_line = sorted(queue.seat(seat[-1].key) for seat in next_of_each_line)
            if entry.line.keys and (after := entry.line.after(entry.key)):
                heappush(next_of_each_line, queue.seat(after))
        return None


@dataclass
class Tightest(Place):
    """The node with the fewest idle GPUs that fits. A share goes to the fullest GPU that has room."""

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, piece: Piece) -> Spot | None:
        cards, share, cpus, memory = piece
        if share < GPU and (spot := _fullest_gpu(cluster, nodes & cluster.shared, piece)):
            return spot
        by_idle = cluster.by_idle
        for idle in range(cards, len(by_idle)):
            fitting = by_idle[idle] & nodes
            while fitting:
                first = fitting & -fitting
                node = cluster.nodes[first.bit_length() - 1]
                if cpus <= node.cpus and memory <= node.memory:
                    return idle - cards, node, None
                fitting ^= first
        return None


def _fullest_gpu(cluster: ClusterState, nodes: NodeSet, piece: Piece) -> Spot | None:
    best: Spot | None = None
    for node in cluster.members(nodes):
        held = max((held for held in node.used if held + piece.share <= GPU), default=0)
        if held and (best is None or -held / GPU < best[0]) and node.fits(piece):
            best = -held / GPU, node, None
    return best

"""Chooses among the nodes that waste least, by how long their jobs and the new one are likely to stay."""

from collections.abc import Iterable
from typing import Final

from gpufleet.ledger.nodes import NodeSet, NodeState
from gpufleet.policy.node_groups import NodeGroup, device_with
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import NodeChoice, SchedulerView

_ORDINARY_STAY: Final = 0.05  # of the horizon; shorter jobs leave the nodes that are taken anyway to longer ones

_Ranked = Iterable[tuple[float, int, NodeGroup]]


class Stays:
    """`LeastWaste` says what the settings mean."""

    def __init__(self, state: SchedulerView, tight: float, time: float, horizon: float, look: int) -> None:
        self._state, self._tight, self._time, self._horizon, self._look = state, tight, time, horizon, look

    def best_node(self, entry: Entry, ranked: _Ranked, nodes: NodeSet) -> NodeChoice | None:
        options = self._options(ranked, nodes)
        if not options:
            return None
        best = options[0]
        if len(options) > 1 or len(entry.shape.options) > 1:
            lasting = self._time * (self._stay(entry) - _ORDINARY_STAY)
            for index, (waste, node, part) in enumerate(options):
                score = waste + self._tight * node.idle / (node.size or 1) + lasting * self._emptying(node)
                if not index or score < best[0]:
                    best = score, node, part
        return best[0], best[1], device_with(best[1], best[2])

    def _options(self, ranked: _Ranked, nodes: NodeSet) -> list[tuple[float, NodeState, int]]:
        options = []
        for score, part, group in ranked:
            for node in group.members:
                if node.bit & nodes:
                    options.append((score, node, part))
                    if len(options) == self._look:
                        return options
                    if not node.tasks:  # empty nodes are all alike
                        break
        return options

    def _emptying(self, node: NodeState) -> float:
        """Roughly the share of the horizon for which the node would otherwise be empty."""
        share = 1.0
        for task in node.tasks:
            share *= 1.0 - self._stay(self._state.entries[task.job])
        return share

    def _stay(self, entry: Entry) -> float:
        state = self._state
        notes = state.notes(entry)
        stay = notes.get("stay")
        if stay is None:
            mean = state.estimator.forecast(entry.job).mean_remaining(entry.ran(state.now), self._horizon)
            stay = notes["stay"] = mean / self._horizon
        return stay

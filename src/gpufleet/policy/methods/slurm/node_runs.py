"""Slurm's best fit over runs of neighbouring nodes."""

from collections.abc import Iterable
from functools import cache

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.job import Labels
from gpufleet.model.slurm import WEIGHT_LABEL
from gpufleet.model.units import UNLIMITED
from gpufleet.scheduler.placement.scratch import ScratchNode


class Candidate:
    """A node that the task fits. Slurm compares their free CPUs. Where the fleet counts none, idle GPUs stand in."""

    def __init__(self, node: NodeState, state: NodeState | ScratchNode) -> None:
        self.node = node
        self.free = state.cpus if node.spec.cpus < UNLIMITED else state.used.count(0)


def select_nodes(candidates: Iterable[Candidate], count: int) -> list[NodeState]:
    """Up to `count`, from runs of neighbouring nodes of one weight.

    Of the lightest runs it takes the smallest that is long enough, or else the largest. From a run it takes nodes in
    order, or the fullest if only one is still needed.
    """
    runs, chosen = _runs(candidates), list[NodeState]()
    while runs and (needed := count - len(chosen)):
        run = min(runs, key=lambda run: _preference(run, needed))
        runs.remove(run)
        chosen += [min(run, key=lambda each: each.free).node] if needed == 1 else [each.node for each in run[:needed]]
    return chosen


def _runs(candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    runs: list[list[Candidate]] = []
    last: NodeState | None = None
    for each in candidates:
        node = each.node
        follows = last is not None and node.index == last.index + 1
        if last and follows and (node.spec.labels is last.spec.labels or _weight_of(node) == _weight_of(last)):
            runs[-1].append(each)
        else:
            runs.append([each])
        last = node
    return runs


def _preference(run: list[Candidate], needed: int) -> tuple[int, bool, int]:
    free, too_short = sum([each.free for each in run]), len(run) < needed
    return _weight_of(run[0].node), too_short, -free if too_short else free


def _weight_of(node: NodeState) -> int:
    return _weight_in(node.spec.labels)


@cache
def _weight_in(labels: Labels) -> int:
    return next((int(value) for key, value in labels if key == WEIGHT_LABEL and value.isdecimal()), 1)

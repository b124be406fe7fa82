"""How `select/cons_tres` chooses nodes where there is no topology plugin."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.job import Labels
from gpufleet.model.slurm import WEIGHT_LABEL
from gpufleet.model.units import UNLIMITED
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.placement.scratch import ScratchNode
from gpufleet.scheduler.placement.stages import Place
from gpufleet.scheduler.view import NodeChoice


class Candidate(NamedTuple):
    """A node that the task fits, and what it has free."""

    node: NodeState
    free: int


def candidate(node: NodeState, state: NodeState | ScratchNode) -> Candidate:
    """Slurm compares nodes by their free CPUs. Where the fleet counts none, idle GPUs stand in."""
    return Candidate(node, state.cpus if node.spec.cpus < UNLIMITED else state.used.count(0))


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


@dataclass
class ConsTres(Place):
    """Slurm's best fit: the lightest nodes, the fewest runs of neighbouring ones, and then the fewest free CPUs."""

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        chosen = select_nodes(_fitting(cluster, nodes, task), 1)
        return (chosen[0].idle - task.gpus, chosen[0], None) if chosen else None

    def pick_whole(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, count: int) -> list[NodeState]:
        return select_nodes([candidate(node, node) for node in cluster.members(nodes)], count)

    def narrow(self, cluster: ClusterState, nodes: NodeSet, task: TaskRequest, count: int) -> NodeSet:
        return sum(node.bit for node in select_nodes(_fitting(cluster, nodes, task), count))


def _fitting(cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> list[Candidate]:
    return [candidate(node, node) for node in cluster.members(nodes & cluster.candidates(task)) if node.fits(task)]

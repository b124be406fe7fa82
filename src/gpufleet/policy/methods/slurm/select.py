"""How `select/cons_tres` chooses nodes where there is no topology plugin."""

from dataclasses import dataclass

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.policy.methods.slurm.node_runs import Candidate, select_nodes
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.placement.stages import Place
from gpufleet.scheduler.view import NodeChoice


@dataclass
class ConsTres(Place):
    """Slurm's best fit: the lightest nodes, the fewest runs of neighbouring ones, and then the fewest free CPUs."""

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        chosen = select_nodes(_fitting(cluster, nodes, task), 1)
        return (chosen[0].idle - task.gpus, chosen[0], None) if chosen else None

    def pick_whole(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, count: int) -> list[NodeState]:
        return select_nodes([Candidate(node, node) for node in cluster.members(nodes)], count)

    def narrow(self, cluster: ClusterState, nodes: NodeSet, task: TaskRequest, count: int) -> NodeSet:
        return sum(node.bit for node in select_nodes(_fitting(cluster, nodes, task), count))


def _fitting(cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> list[Candidate]:
    return [Candidate(node, node) for node in cluster.members(nodes & cluster.candidates(task)) if node.fits(task)]

"""The plainest way to choose a node."""

from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.units import GPU
from gpufleet.scheduler.view import NodeChoice


def tightest_fit(cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
    """The node with the fewest idle GPUs that fits. A share goes to the fullest GPU that has room."""
    if task.share < GPU and (choice := _fullest_gpu(cluster, nodes & cluster.shared, task)):
        return choice
    by_idle, gpus = cluster.by_idle, task.gpus
    for idle in range(gpus, len(by_idle)):
        fitting = by_idle[idle] and by_idle[idle] & nodes  # most are empty, and a test costs less than an AND
        while fitting:
            node = cluster.first(fitting)
            if task.cpus <= node.cpus and task.memory <= node.memory:
                return idle - gpus, node, None
            fitting ^= node.bit
    return None


def _fullest_gpu(cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
    best: NodeChoice | None = None
    for node in cluster.members(nodes):
        held = max((held for held in node.used if held + task.share <= GPU), default=0)
        if held and (best is None or -held / GPU < best[0]) and node.fits(task):
            best = -held / GPU, node, None
    return best

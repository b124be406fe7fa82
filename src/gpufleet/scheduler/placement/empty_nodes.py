"""A short cut for gangs that ask only for whole nodes, and that have to wait although enough are empty."""

from gpufleet.ledger.nodes import ClusterState, NodeSet, first_nodes
from gpufleet.scheduler.jobs.shape import JobShape


def empty_nodes(shape: JobShape, cluster: ClusterState, nodes: NodeSet) -> NodeSet | None:
    """The empty ones of these nodes, if the job fills some exactly and can use any. Otherwise None."""
    group = shape.largest
    if not shape.simple or group.task or group.spec.cpus or group.spec.memory or len(cluster.by_size) != 1:
        return None
    size, alike = cluster.by_size[0]
    return None if shape.whole_gpus % size or cluster.mixed else cluster.by_idle[size] & alike & nodes


def empty_nodes_for(shape: JobShape, cluster: ClusterState, nodes: NodeSet) -> NodeSet:
    """The first of `empty_nodes`, as many as the job fills. 0 if they are too few."""
    if not (empty := empty_nodes(shape, cluster, nodes)):
        return 0
    count = shape.whole_gpus // cluster.by_size[0][0]
    return first_nodes(empty, count) if empty.bit_count() >= count else 0

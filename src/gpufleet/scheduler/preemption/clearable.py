"""Counts GPUs to find the nodes on which room might be made, so that a search need not try the others."""

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.shape import JobShape


class ClearableNodes:
    """Of the `allowed` nodes, every one that could take a task of the job once the tasks given to `free` had left."""

    def __init__(self, shape: JobShape, cluster: ClusterState, allowed: NodeSet) -> None:
        self._allowed, self._freed = allowed, dict[NodeState, int]()
        self._fewest, self._most = _gpus_on_a_node(shape, cluster)
        self.nodes: NodeSet = 0
        self.with_full_room = 0  # how many of those that lose a task could then take the job's largest
        group = shape.largest
        if not (shape.count == 1 and (group.task or shape.whole_gpus <= cluster.by_size[-1][0])):
            for group in shape.groups:  # a job of several tasks can use the nodes that have room already
                self.nodes |= allowed & cluster.candidates(group.task or group.part(max(self._fewest, 1)))

    def free(self, node: NodeState, task: TaskAllocation) -> None:
        if node.bit & self._allowed:
            before = self._freed.get(node, node.idle)
            after = self._freed[node] = before + len(task.devices)
            if after >= self._fewest:
                self.nodes |= node.bit
                # A task with a fraction of a GPU may not free it, so such a node is no certain room.
                if before < min(self._most, node.size) <= after and not node.bit & node.cluster.shared:
                    self.with_full_room += 1


def _gpus_on_a_node(shape: JobShape, cluster: ClusterState) -> tuple[int, int]:
    """The fewest and the most whole GPUs that the job might need on one node. 0 if that is not worked out."""
    task, gpus = shape.largest.task, shape.whole_gpus
    if not shape.simple or not gpus or (task and task.share < GPU):
        return 0, 0
    if task:
        return task.gpus, task.gpus
    smallest, largest = cluster.by_size[-1][0], cluster.by_size[0][0]
    if gpus <= smallest:
        return gpus, gpus
    return (gpus % largest or largest) if smallest == largest else 1, gpus

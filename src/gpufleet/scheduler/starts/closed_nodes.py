"""Whether a job waits because nodes are closed: drained, cordoned or down."""

from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.reason import Cause
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.placement.diagnose import probe_for
from gpufleet.scheduler.placement.gang import fit_gang
from gpufleet.scheduler.placement.stages import TightestFit

_FOR_ROOM = (Cause.CAPACITY, Cause.FRAGMENTATION, Cause.CPU_OR_MEMORY, Cause.TOPOLOGY, Cause.NEXT_SAVE)


def needs_closed_nodes(shape: JobShape, ledger: Ledger) -> bool:
    """Whether the job would not fit the open nodes even if they were empty."""
    if not _closed_among(shape):
        return False
    probe = probe_for(shape.request, ledger.empty)
    return not any(
        fit_gang(probe, cluster, nodes & _open(ledger.clusters[cluster.name]), TightestFit(), ledger.empty)
        for cluster, nodes in probe.shape.options.items()
    )


def closed_nodes_awaited(entry: Entry, ledger: Ledger) -> list[NodeState]:
    """Those that it may use, if it cannot do without. Otherwise those on which it would fit now if they were open."""
    closed = [node for cluster, nodes in _closed_among(entry.shape).items() for node in cluster.members(nodes)]
    if not closed or needs_closed_nodes(entry.shape, ledger):
        return closed
    if not (reason := entry.request_class.reason) or reason.cause not in _FOR_ROOM:
        return []
    for node in closed:
        ledger.set_up(node, True)
    try:
        offers = (fit_gang(entry, *each, TightestFit(), ledger) for each in entry.shape.options.items())
        offer = next(filter(None, offers), None)
    finally:
        for node in closed:
            ledger.set_up(node, False)
    used = {task.node for task in offer[1].tasks} if offer else set()
    return [node for node in closed if node.number in used]


def _closed_among(shape: JobShape) -> dict[ClusterState, NodeSet]:
    return {cluster: closed for cluster, nodes in shape.options.items() if (closed := nodes & ~_open(cluster))}


def _open(cluster: ClusterState) -> NodeSet:
    return sum(cluster.by_idle)  # which are disjoint

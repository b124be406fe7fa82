"""Names the closed nodes that a job waits for, and why each is closed."""

from collections import defaultdict
from collections.abc import Mapping

from gpufleet.controller.state.node_index import NodeIndex
from gpufleet.controller.wording import listed
from gpufleet.ledger.ledger import Ledger
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.starts.closed_nodes import closed_nodes_awaited
from gpufleet.scheduler.view import SchedulerView

_REASONS_LISTED = 3


def awaited_in_words(entry: Entry, ledger: Ledger, closed: Mapping[str, Mapping[str, str]]) -> str:
    """Blank if it waits for none. `closed` says why, by cluster and node."""
    names = defaultdict[tuple[str, str], list[str]](list)
    for node in (nodes := closed_nodes_awaited(entry, ledger)):
        names[node.cluster.name, closed[node.cluster.name][node.spec.name]].append(node.spec.name)
    groups = [f"{listed(each)} of {cluster} ({why})" for (cluster, why), each in names.items()]
    shown = ", ".join(groups[:_REASONS_LISTED]) + (" and more" if groups[_REASONS_LISTED:] else "")
    return f"it waits for {'closed nodes' if nodes[1:] else 'a closed node'}: {shown}" if nodes else ""


class AwaitedNodes:
    """The answer is the same for all the jobs of a request class, until the next pass."""

    def __init__(self, state: SchedulerView, nodes: NodeIndex, counts: Mapping[str, int]) -> None:
        self._state, self._nodes, self._counts = state, nodes, counts
        self._passes, self._known = -1, dict[RequestClass, str]()

    def awaited_by(self, job: str) -> str:
        if not (entry := self._state.entries.get(job)) or entry.state is not WAITING:
            return ""
        if self._passes != self._counts["passes"]:
            self._passes, self._known = self._counts["passes"], {}
        if entry.request_class not in self._known:
            self._known[entry.request_class] = awaited_in_words(entry, self._state.ledger, self._nodes.closed)
        return self._known[entry.request_class]

"""Sorts arriving jobs into queues and lines, and turns away those that can never fit."""

from typing import Literal

from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, Request
from gpufleet.model.ledger import Ledger
from gpufleet.model.reason import Reason
from gpufleet.model.units import UNLIMITED
from gpufleet.policy.diagnose import Feasibility
from gpufleet.policy.queue import Line, Queue
from gpufleet.policy.shape import Shape

Routing = Literal["home", "any"]


class Catalog:
    """With `home` routing each cluster has a queue of its own. With `any` they all share one."""

    def __init__(self, fleet: Fleet, ledger: Ledger, routing: Routing) -> None:
        self._ledger = ledger
        self._feasibility = Feasibility(fleet)
        self._at_home = routing == "home"
        self._only_cluster = fleet.clusters[0].name if len(fleet.clusters) == 1 else ""
        self._counts_cpus = any(node.cpus < UNLIMITED for node in fleet.nodes)
        self._counts_memory = any(node.memory < UNLIMITED for node in fleet.nodes)
        shared = Queue()
        self.queue_of = {cluster: Queue() if self._at_home else shared for cluster in ledger.clusters.values()}
        self._as_asked: dict[tuple[Request, str], Line | Reason] = {}
        self._as_counted: dict[Request, Line | Reason] = {}

    def line_for(self, job: Job) -> Line | Reason:
        """The job's line, or the reason why it can never run."""
        asked = job.request, job.cluster
        line = self._as_asked.get(asked)
        if line is None:
            request = self._counted(job)
            if request not in self._as_counted:
                self._as_counted[request] = self._new_line(request)
            line = self._as_asked[asked] = self._as_counted[request]
        return line

    def line_to_nowhere(self, job: Job, queue: Queue) -> Line:
        """A line for a job that is found running although it could never be placed."""
        shape = Shape(job.request, self._ledger)
        shape.options.clear()
        return Line(-1, shape, queue)

    def _counted(self, job: Job) -> Request:
        """The request without what no node limits, so that jobs which differ only in that share a line."""
        request = job.request
        return request._replace(
            cpus=request.cpus if self._counts_cpus else 0,
            memory=request.memory if self._counts_memory else 0,
            clusters=(job.cluster or self._only_cluster,) if self._at_home else request.clusters,
        )

    def _new_line(self, request: Request) -> Line | Reason:
        possible = self._feasibility.clusters_for(request)
        if not possible:
            return self._feasibility.why_never(request)
        shape = Shape(request, self._ledger)
        shape.options = {cluster: nodes for cluster, nodes in shape.options.items() if cluster.name in possible}
        return Line(len(self._as_counted), shape, self.queue_of[next(iter(shape.options))])

"""Sorts jobs into request classes, and turns away those that can never fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.ledger.slurm.limits import SiteLimits
from gpufleet.model.fleet import GpuWeights, Queue
from gpufleet.model.job import ISOLATED, Job, Request
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.gpu_types import gpu_types_in, requests_by_type, runnable_request
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.placement.diagnose import fitting_clusters, why_never
from gpufleet.scheduler.placement.network import NetworkStage
from gpufleet.scheduler.placement.weighted_limits import on_affordable_types, over_limit_alone
from gpufleet.scheduler.view import SchedulerView
from gpufleet.scheduler.wait_queues import WaitQueues

_MOST_REMEMBERED = 200_000  # requests, after which those that no present job makes are forgotten


@dataclass(slots=True)
class _Criteria:
    """What tells jobs apart on this fleet. Jobs that differ only in what no node limits share a class."""

    cpus: bool
    memory: bool
    links: bool
    collective: bool  # where some leaves are not joined, what a job sends decides whether it can run
    owner: bool
    only_cluster: str
    queues: Mapping[str, Queue]
    sites: Mapping[str, SiteLimits]
    gpu_types: tuple[str, ...]  # with speeds or weights
    weights: GpuWeights
    budgets: bool
    prices: GpuWeights


class JobClassifier:
    def __init__(self, state: SchedulerView, queues: WaitQueues, network: NetworkStage) -> None:
        self._state, self._ledger, self._queues, self._network = state, state.ledger, queues, network
        self._criteria = self._present_criteria()
        self._ids = count()
        self._as_asked: dict[tuple[Request, str, object], RequestClass | Reason] = {}
        self._classes: dict[tuple[Request, object], RequestClass] = {}
        self._cloud_classes: dict[tuple[Request, object], RequestClass] = {}
        self._shapes: dict[Request, JobShape | Reason] = {}

    def class_for(self, job: Job, gpu_types: tuple[str, ...] = ()) -> RequestClass | Reason:
        """The job's class, or the reason why no owned cluster can ever take it."""
        kind: object = (type(job), job.team, job.owner) if self._criteria.owner else type(job)
        if self._criteria.sites and (limits := self._ledger.sites.of(job)):
            if refusal := limits.refusal(job):
                return refusal
            kind = kind, limits, limits.kind_of(job)
        if self._criteria.budgets:
            kind = kind, self._ledger.budgets.kind_of(job)
        request = job.request
        if speeds := self._state.speeds:
            runnable = runnable_request(job, gpu_types or self._criteria.gpu_types, speeds)
            if isinstance(runnable, Reason):
                return runnable
            request = runnable
        asked = request, job.cluster, kind
        found = self._as_asked.get(asked)
        if found is None:
            if len(self._as_asked) > _MOST_REMEMBERED:
                self._forget_unused()
            found = self._as_asked[asked] = self._classify(job, request, kind)
        return found

    def cloud_class(self, job: Job) -> RequestClass:
        asked = job.request, self._ledger.budgets.kind_of(job)
        if asked not in self._cloud_classes:
            self._cloud_classes[asked] = self._with_no_nodes(job, self._queues.cloud_only, next(self._ids))
        return self._cloud_classes[asked]

    def running_class(self, job: Job, cluster: ClusterState) -> RequestClass:
        """A job that already runs gets a class even if it could never be placed."""
        found, queue = self.class_for(job), self._queues.of_cluster(cluster)
        return (
            found if isinstance(found, RequestClass) and found.queue is queue else self._with_no_nodes(job, queue, -1)
        )

    def follow_fleet(self, nodes: Sequence[NodeState], rewired: Iterable[ClusterState] = ()) -> list[Entry]:
        """Bring the shapes up to date with nodes that were added or removed. Returns the jobs to classify again."""
        entries = self._state.entries.values()
        if (criteria := self._present_criteria()) != self._criteria:
            self._criteria, self._as_asked, self._classes, self._shapes = criteria, {}, {}, {}
            return list(entries)
        self._forget_unused()
        changed: dict[ClusterState, NodeSet] = dict.fromkeys(rewired, 0)
        shrunk = {*changed, *[node.cluster for node in nodes if node.removed]}
        for node in nodes:
            changed[node.cluster] = changed.get(node.cluster, 0) | node.bit
        for shape in {each.shape: None for each in self._classes.values()}:
            self._follow(shape, changed, shrunk)
        self._keep([item for item in self._classes.items() if item[1].shape.options])
        return [entry for entry in entries if not entry.shape.options]

    def _follow(self, shape: JobShape, changed: dict[ClusterState, NodeSet], shrunk: set[ClusterState]) -> None:
        possible = set(shape.options)
        for cluster, nodes in changed.items():
            shape.match(cluster, nodes)
            # More nodes cannot make one group stop fitting, but they can lead the search for several astray.
            if cluster in shrunk or cluster not in possible or len(shape.groups) > 1:
                possible.discard(cluster)
                there = shape.request._replace(clusters=(cluster.name,))
                if cluster in shape.allowed and list(fitting_clusters(there, self._ledger.empty, self._network)):
                    possible.add(cluster)
        shape.options = {each: shape.allowed[each] for each in self._ledger.clusters.values() if each in possible}
        for narrower in shape.by_type.values():
            self._follow(narrower, changed, shrunk)
        _keep_to_one_type(shape)

    def _forget_unused(self) -> None:
        used = {entry.request_class for entry in self._state.entries.values()}
        self._keep([item for item in self._classes.items() if item[1] in used])
        self._cloud_classes = {asked: each for asked, each in self._cloud_classes.items() if each in used}
        self._state.demand.merge_alike()

    def _keep(self, classes: list[tuple[tuple[Request, object], RequestClass]]) -> None:
        self._as_asked, self._classes = {}, dict(classes)
        self._shapes = {request: each.shape for (request, _), each in classes}

    def _classify(self, job: Job, asked: Request, kind: object) -> RequestClass | Reason:
        request = self._as_counted(job, asked)
        shape = self._known_shape(request)
        if isinstance(shape, Reason):
            return shape
        if too_large := over_limit_alone(job, shape, self._ledger):
            lighter = on_affordable_types(request, job, self._ledger)
            if not lighter or isinstance(shape := self._known_shape(request := lighter), Reason):
                return too_large
        if (request, kind) not in self._classes:
            queue = self._queues.of_cluster(next(iter(shape.options)))
            self._classes[request, kind] = RequestClass(next(self._ids), shape, queue)
        return self._classes[request, kind]

    def _known_shape(self, request: Request) -> JobShape | Reason:
        if request not in self._shapes:
            self._shapes[request] = self._shape_by_type(request) if self._state.speeds else self._shape(request)
        return self._shapes[request]

    def _as_counted(self, job: Job, request: Request) -> Request:
        counts = self._criteria
        network = request.network if counts.links else ""
        selectors = [label for queue in self._ledger.quotas.path(job.team) for label in queue.node_selector]
        return Request(
            tuple(g._replace(cpus=g.cpus * counts.cpus, memory=g.memory * counts.memory) for g in request.groups),
            clusters=(job.cluster or counts.only_cluster,) if self._queues.at_home else request.clusters,
            network=network,
            collective=request.collective if network == ISOLATED or counts.collective else "ring",
            node_selector=(*request.node_selector, *selectors),
            max_domains=request.max_domains,
        )

    def _shape(self, request: Request) -> JobShape | Reason:
        possible = set(fitting_clusters(request, self._ledger.empty, self._network))
        if not possible:
            return why_never(request, self._ledger.empty)
        shape = JobShape(request, self._ledger)
        shape.options = {cluster: nodes for cluster, nodes in shape.allowed.items() if cluster.name in possible}
        return shape

    def _shape_by_type(self, request: Request) -> JobShape | Reason:
        shape = self._shape(request)
        if isinstance(shape, Reason):
            return shape
        for name, narrower in requests_by_type(request).items():
            found = self._shape(narrower)
            shape.by_type[name] = found if isinstance(found, JobShape) else self._with_no_options(narrower)
        _keep_to_one_type(shape)
        return shape if shape.options else Reason(Cause.TOO_FEW_OF_ONE_TYPE, request.gpus / GPU)

    def _with_no_nodes(self, job: Job, queue: WaitQueue, number: int) -> RequestClass:
        return RequestClass(number, self._with_no_options(job.request), queue)

    def _with_no_options(self, request: Request) -> JobShape:
        shape = JobShape(request, self._ledger)
        shape.options = {}
        return shape

    def _present_criteria(self) -> _Criteria:
        clusters = self._ledger.clusters
        return _Criteria(
            cpus=any(cluster.with_cpu_limit for cluster in clusters.values()),
            memory=any(cluster.with_memory_limit for cluster in clusters.values()),
            links=any(cluster.links for cluster in clusters.values()),
            collective=any(cluster.links and not cluster.links.all_joined() for cluster in clusters.values()),
            owner=self._queues.standing is not None,
            only_cluster=next(iter(clusters)) if len(clusters) == 1 else "",
            queues=self._ledger.quotas.queues,
            sites=self._ledger.sites.by_cluster,
            gpu_types=gpu_types_in(self._ledger) if self._state.speeds or self._ledger.quotas.weights else (),
            weights=self._ledger.quotas.weights.given,
            budgets=bool(self._ledger.budgets),
            prices=self._ledger.budgets.prices.given,
        )


def _keep_to_one_type(shape: JobShape) -> None:
    """Leave out the clusters that could hold the job only on several types of GPU."""
    if narrower := shape.by_type.values():
        shape.options = {
            each: nodes for each, nodes in shape.options.items() if any(each in s.options for s in narrower)
        }

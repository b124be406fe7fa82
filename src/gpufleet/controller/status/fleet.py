"""The whole fleet as its users see it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpufleet.controller.clusters.shadow import MOST_DECISIONS, ShadowBackend
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.fabric import fabric_faults
from gpufleet.controller.status.jobs import JobSnapshot
from gpufleet.controller.status.teams import NOT_STARTED, JobTotals
from gpufleet.controller.views import (
    CapView,
    CloudView,
    ClusterView,
    FleetStatus,
    JobEvent,
    NodeView,
)
from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.fleet import Cluster, Node
from gpufleet.model.units import GPU


class FleetSnapshot:
    """Making it copies what can change, and needs the controller's lock. `status` does the rest without."""

    def __init__(self, state: ControllerState) -> None:
        accounts, self._cap = state.ledger.accounts, None
        if accounts.cap:
            charged, period_ends = accounts.charged_at(state.now), accounts.next_period(state.now)
            self._cap = CapView(accounts.cap.amount, charged, period_ends, state.renting_held)
        self._now, self._settings, self._workers = state.now, state.settings, state.workers
        self._fleet, self._closed, self._clouds = state.nodes.fleet, state.nodes.closed.copy(), _clouds(state)
        self._tasks = {name: node.tasks.copy() for name, node in state.ledger.named.items() if node.tasks}
        self._jobs = {id: JobSnapshot(state, record) for id, record in state.records.items()}
        self._faults = {
            cluster.name: fabric_faults(state, cluster.name) for cluster in self._fleet.clusters if cluster.fabric
        }
        self._queue = [entry.job.id for entry in state.scheduler.queues.waiting_jobs()]
        self._teams = JobTotals(state).teams
        self._counts, self._pass_seconds = state.store.counts.copy(), state.pass_seconds

    def status(self, events: Iterable[JobEvent]) -> FleetStatus:
        shadows = [each.backend for each in self._workers.values() if isinstance(each.backend, ShadowBackend)]
        decisions = sorted((each for shadow in shadows for each in shadow.decisions), key=lambda each: -each.time)
        jobs = {id: job.view() for id, job in self._jobs.items()}
        queue = [jobs.pop(id) for id in self._queue]
        in_order = (*queue, *sorted(jobs.values(), key=lambda job: job.phase not in NOT_STARTED))
        return FleetStatus(
            time=self._now,
            policy=self._settings.recipe.name,
            shadow=bool(shadows),
            currency=self._settings.fleet.fleet.currency,
            clusters=tuple(map(self._cluster, self._fleet.clusters)),
            clouds=self._clouds,
            cap=self._cap,
            teams=self._teams,
            jobs=in_order,
            happenings=tuple(events),
            differences=tuple(decisions[:MOST_DECISIONS]),
            counts=dict(sum((shadow.counts.copy() for shadow in shadows), self._counts)),
            pass_seconds=self._pass_seconds,
        )

    def _cluster(self, cluster: Cluster) -> ClusterView:
        name, fabric = cluster.name, cluster.fabric
        leaves = [fabric.leaves[leaf] for leaf in fabric.leaf_of] if fabric else [""] * len(cluster.nodes)
        nodes = tuple(
            _node(node, leaf, self._closed[name], self._tasks.get((name, node.name), ()))
            for node, leaf in zip(cluster.nodes, leaves, strict=True)
        )
        kind = self._settings.fleet.backends[name].settings.kind
        return ClusterView(name, kind, self._workers[name].error, nodes, self._faults.get(name, ()))


def _node(node: Node, leaf: str, closed: Mapping[str, str], tasks: Sequence[TaskAllocation]) -> NodeView:
    used, jobs = [0] * node.gpus, [dict[str, None]() for _ in node.devices]
    for task in tasks:
        for device in task.devices:
            used[device] += task.share
            jobs[device][task.job] = None
    shares = tuple(held / GPU for held in used)
    return NodeView(node.name, node.gpu_type, leaf, closed[node.name], shares, tuple(map(tuple, jobs)))


def _clouds(state: ControllerState) -> tuple[CloudView, ...]:
    spent = defaultdict(float, state.store.spent)
    for record in state.records.values() if state.constraints.backend_of else ():
        if (run := record.real_run) and run.rental:
            spent[run.rental.quote.cloud.name] += run.rental.bill(state.now).cost
    return tuple(
        CloudView(cloud, state.workers[backend].error, state.ledger.accounts.rented[cloud] / GPU, spent[cloud])
        for cloud, backend in state.constraints.backend_of.items()
    )

"""The whole fleet as its users see it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpufleet.controller.clusters.shadow import MOST_DECISIONS, ShadowBackend
from gpufleet.controller.clusters.worker import BackendWorker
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
    ShadowDecision,
)
from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.fleet import Cluster, Node
from gpufleet.model.units import GPU


class FleetSnapshot:
    """Making it copies what can change, and needs the controller's lock. `status` does the rest without."""

    def __init__(self, state: ControllerState) -> None:
        self._cap, self._faults = cap_view(state), fabric_faults(state)
        self._now, self._settings, self._workers = state.now, state.settings, state.workers
        self._fleet, self._closed, self._clouds = state.nodes.fleet, state.nodes.closed.copy(), cloud_views(state)
        self._tasks = {name: node.tasks.copy() for name, node in state.ledger.named.items() if node.tasks}
        self._jobs = {id: JobSnapshot(state, record) for id, record in state.records.items()}
        self._queue = [entry.job.id for entry in state.scheduler.queues.waiting_jobs()]
        self._teams = JobTotals(state).teams
        self._webhooks = state.webhooks.views()
        self._counts, self._pass_seconds = event_counts(state), state.pass_seconds

    def status(self, events: Iterable[JobEvent]) -> FleetStatus:
        shadows = _shadows(self._workers)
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
            differences=tuple(shadow_decisions(self._workers)),
            counts=self._counts,
            pass_seconds=self._pass_seconds,
            webhooks=self._webhooks,
        )

    def _cluster(self, cluster: Cluster) -> ClusterView:
        name = cluster.name
        nodes = tuple(
            node_view(node, leaf, self._closed[name][node.name], self._tasks.get((name, node.name), ()))
            for node, leaf in zip(cluster.nodes, leaves_of(cluster), strict=True)
        )
        kind = self._settings.fleet.backends[name].settings.kind
        return ClusterView(name, kind, self._workers[name].error, nodes, self._faults.get(name, ()))


def leaves_of(cluster: Cluster) -> list[str]:
    """The leaf of each node, or blank."""
    fabric = cluster.fabric
    return [fabric.leaves[leaf] for leaf in fabric.leaf_of] if fabric else [""] * len(cluster.nodes)


def node_view(node: Node, leaf: str, closed: str, tasks: Sequence[TaskAllocation]) -> NodeView:
    used, jobs = [0] * node.gpus, [dict[str, None]() for _ in node.devices]
    for task in tasks:
        for device in task.devices:
            used[device] += task.share
            jobs[device][task.job] = None
    shares = tuple(held / GPU for held in used)
    return NodeView(node.name, node.gpu_type, leaf, closed, shares, tuple(map(tuple, jobs)))


def cloud_views(state: ControllerState) -> tuple[CloudView, ...]:
    spent = defaultdict(float, state.store.spent)
    for record in state.job_index.others.values() if state.constraints.backend_of else ():
        if (run := record.real_run) and run.rental:
            spent[run.rental.quote.cloud.name] += run.rental.bill(state.now).cost
    return tuple(
        CloudView(cloud, state.workers[backend].error, state.ledger.accounts.rented[cloud] / GPU, spent[cloud])
        for cloud, backend in state.constraints.backend_of.items()
    )


def cap_view(state: ControllerState) -> CapView | None:
    accounts = state.ledger.accounts
    if not accounts.cap:
        return None
    return CapView(
        accounts.cap.amount, accounts.charged_at(state.now), accounts.next_period(state.now), state.renting_held
    )


def event_counts(state: ControllerState) -> dict[str, int]:
    """Of each kind of event, and of `passes`, since this process began."""
    return dict(sum((shadow.counts.copy() for shadow in _shadows(state.workers)), state.store.counts))


def shadow_decisions(workers: Mapping[str, BackendWorker]) -> list[ShadowDecision]:
    """The newest first."""
    decisions = (each for shadow in _shadows(workers) for each in shadow.decisions)
    return sorted(decisions, key=lambda each: -each.time)[:MOST_DECISIONS]


def _shadows(workers: Mapping[str, BackendWorker]) -> list[ShadowBackend]:
    return [each.backend for each in workers.values() if isinstance(each.backend, ShadowBackend)]

"""Where the fleet weighs GPUs by type, a team's limit may leave room for a job on some types and not on others."""

from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState
from gpufleet.model.allocation import Allocation
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.job import Job, Request, TaskGroup
from gpufleet.model.reason import Reason
from gpufleet.scheduler.jobs.gpu_types import gpu_types_in
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.view import NodesByCluster


def types_for(shape: JobShape) -> set[str]:
    return {name for cluster in shape.options for name in _types_in(cluster, shape)}


def weights_for(shape: JobShape, ledger: Ledger) -> list[float]:
    """Of the types that the job could run on, the lightest first."""
    return sorted(set(map(ledger.quotas.weights.of_type, types_for(shape)))) or [1.0]


def nodes_over_limit(entry: Entry, ledger: Ledger, others: NodesByCluster | None = None) -> NodesByCluster:
    """Those with a type on which the job would now take its team past a limit, and the `others`."""
    quotas, closed = ledger.quotas, dict(others or {})
    for cluster in entry.shape.options if quotas.weights and quotas.is_limited(entry.job.team) else ():
        for name in _types_in(cluster, entry.shape):
            if not quotas.has_room([(entry.job, quotas.weights.of_type(name))]):
                closed[cluster] = closed.get(cluster, 0) | cluster.by_type[name]
    return closed


def book_start(entry: Entry, allocation: Allocation, ledger: Ledger) -> None:
    """In a trial. It also takes the job's part of a weighted limit, so that the plan's other jobs keep to the rest."""
    ledger.book(allocation)
    if ledger.quotas.weights.given:
        ledger.quotas.set_weight(entry.job.id, ledger.quotas.weights.of(allocation, ledger.nodes))
        ledger.quotas.set_charged(entry.job, True)


def within_limits(plan: PreemptionPlan, ledger: Ledger) -> bool:
    """Each job of a plan was placed as if it alone used what its team's limit leaves."""
    starts = [(entry.job, ledger.quotas.weights.of(held, ledger.nodes)) for entry, held in plan.starts.items()]
    stopped = [entry.job for entry in plan.leaving if entry not in plan.starts and not entry.nomination]
    return ledger.quotas.has_room(starts, stopped)


def over_limit_alone(job: Job, shape: JobShape, ledger: Ledger) -> Reason | None:
    """The limit that the job would pass with nothing else running, on the lightest type on which it would pass one."""
    quotas = ledger.quotas
    weights = weights_for(shape, ledger) if quotas.weights else [1.0]
    return next(filter(None, (quotas.over_limit(job, alone=True, weight=each) for each in weights)), None)


def on_affordable_types(request: Request, job: Job, ledger: Ledger) -> Request | None:
    """Without the types on which the job would pass a limit all by itself. None if a group is left with no type."""
    quotas, owned = ledger.quotas, set(gpu_types_in(ledger))
    kept = {name for name in owned if not quotas.over_limit(job, alone=True, weight=quotas.weights.of_type(name))}

    def narrowed(group: TaskGroup) -> TaskGroup:
        asked = set(map(gpu_type_key, group.gpu_types)) or owned
        return group._replace(gpu_types=tuple(sorted(kept & asked))) if group.gpus else group

    request = request.map_groups(narrowed)
    return request if all(group.gpu_types for group in request.groups if group.gpus) else None


def _types_in(cluster: ClusterState, shape: JobShape) -> list[str]:
    groups = [group for group in shape.groups if group.spec.gpus]
    return [
        name
        for name, nodes in cluster.by_type.items()
        if any(nodes & each.nodes.get(cluster, 0) and (not each.gpu_types or name in each.gpu_types) for each in groups)
    ]

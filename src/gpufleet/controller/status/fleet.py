"""The whole fleet as its users see it."""

from collections import Counter, defaultdict

from gpufleet.backends.base import Phase
from gpufleet.controller.clusters.shadow import MOST_DECISIONS, ShadowBackend
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.jobs import job_view
from gpufleet.controller.views import CapView, CloudView, ClusterView, FleetStatus, NodeView, TeamView
from gpufleet.ledger.nodes import NodeState
from gpufleet.model.fleet import Cluster, Queue
from gpufleet.model.units import GPU


def fleet_status(state: ControllerState) -> FleetStatus:
    """Without what has to be read from the database, and without expected starts."""
    accounts, cap = state.ledger.accounts, None
    if accounts.cap:
        charged, period_ends = accounts.charged_at(state.now), accounts.next_period(state.now)
        cap = CapView(accounts.cap.amount, charged, period_ends, state.renting_held)
    shadows = [each.backend for each in state.workers.values() if isinstance(each.backend, ShadowBackend)]
    decisions = sorted((each for shadow in shadows for each in shadow.decisions), key=lambda each: -each.time)
    return FleetStatus(
        time=state.now,
        policy=state.settings.recipe.name,
        shadow=bool(shadows),
        clusters=tuple(_cluster(state, cluster) for cluster in state.nodes.fleet.clusters),
        clouds=_clouds(state),
        cap=cap,
        teams=_teams(state),
        jobs=tuple(job_view(state, record) for record in _queue_first(state)),
        happenings=(),
        differences=tuple(decisions[:MOST_DECISIONS]),
        counts=dict(sum((shadow.counts.copy() for shadow in shadows), state.store.counts)),
        pass_seconds=state.pass_seconds,
    )


def _cluster(state: ControllerState, cluster: Cluster) -> ClusterView:
    name, closed = cluster.name, state.nodes.closed[cluster.name]
    nodes = tuple(_node(state.ledger.named[name, node.name], closed[node.name]) for node in cluster.nodes)
    return ClusterView(name, state.settings.fleet.backends[name].settings.kind, state.workers[name].error, nodes)


def _node(node: NodeState, closed: str) -> NodeView:
    jobs: list[dict[str, None]] = [{} for _ in node.used]
    for task in node.tasks:
        for device in task.devices:
            jobs[device][task.job] = None
    links = node.cluster.links
    return NodeView(
        name=node.spec.name,
        gpu_type=node.spec.gpu_type,
        leaf=links.fabric.leaves[node.leaf.number] if links and node.leaf else "",
        closed=closed,
        used=tuple(held / GPU for held in node.used),
        jobs=tuple(map(tuple, jobs)),
    )


def _clouds(state: ControllerState) -> tuple[CloudView, ...]:
    spent = defaultdict(float, state.store.spent)
    for record in state.records.values():
        if (run := record.real_run) and run.rental:
            spent[run.rental.quote.cloud.name] += run.rental.bill(state.now).cost
    return tuple(
        CloudView(cloud, state.workers[backend].error, state.ledger.accounts.rented[cloud] / GPU, spent[cloud])
        for cloud, backend in state.constraints.backend_of.items()
    )


def _teams(state: ControllerState) -> tuple[TeamView, ...]:
    held, waiting = Counter[str](), Counter[str]()
    for record in state.records.values():
        if record.phase in (Phase.WAITING, Phase.HELD):
            waiting[record.job.team] += record.job.request.gpus
        elif record.run and not record.run.rental:
            held[record.job.team] += record.job.request.gpus
    teams = {team.name: team for team in state.nodes.fleet.queues}
    teams |= {name: Queue(name) for name in sorted({*held, *waiting} - {"", *teams})}
    return tuple(
        TeamView(name, team.quota / GPU, team.limit and team.limit / GPU, held[name] / GPU, waiting[name] / GPU)
        for name, team in teams.items()
    )


def _queue_first(state: ControllerState) -> list[JobRecord]:
    queued = [state.records[entry.job.id] for entry in state.scheduler.queues.waiting_jobs()]
    others = sorted(state.records.values(), key=lambda record: record.phase not in (Phase.WAITING, Phase.HELD))
    return list(dict.fromkeys([*queued, *others]))

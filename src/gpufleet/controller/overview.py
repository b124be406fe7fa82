"""The whole fleet as views."""

from collections import Counter

from gpufleet.backends.base import Phase
from gpufleet.controller.describe import job_view
from gpufleet.controller.desk import Desk
from gpufleet.controller.driver import Driver
from gpufleet.controller.record import Record
from gpufleet.controller.views import CapView, CloudView, ClusterView, NodeView, Snapshot, TeamView
from gpufleet.ledger.nodes import NodeState
from gpufleet.model.fleet import Queue
from gpufleet.model.units import GPU

_HAPPENINGS = 100


def snapshot_of(driver: Driver) -> Snapshot:
    desk = driver.desk
    state = desk.scheduler.state
    accounts, spent = state.ledger.accounts, desk.money.spent(desk.rentals(), desk.now)
    cap = accounts.cap
    return Snapshot(
        time=desk.now,
        policy=desk.settings.recipe.name,
        shadow=desk.settings.shadow,
        clusters=tuple(
            ClusterView(
                name,
                desk.sites[name].backend.setup.settings.kind,
                desk.sites[name].trouble,
                tuple(_node(desk, node) for node in cluster.nodes),
            )
            for name, cluster in state.ledger.clusters.items()
        ),
        clouds=tuple(
            CloudView(cloud, desk.sites[site].trouble, accounts.rented[cloud] / GPU, spent[cloud])
            for cloud, site in desk.site_of.items()
        ),
        cap=CapView(
            cap.amount,
            accounts.charged_at(desk.now),
            accounts.next_period(desk.now),
            desk.renting_held,
        )
        if cap
        else None,
        teams=_teams(desk),
        jobs=tuple(job_view(desk, record) for record in _queue_first(desk)),
        happenings=tuple(desk.journal.happenings(_HAPPENINGS)),
        differences=driver.shadow.differences,
        counts=dict(desk.journal.counts),
        pass_seconds=driver.pass_seconds,
    )


def _node(desk: Desk, node: NodeState) -> NodeView:
    jobs: list[dict[str, None]] = [{} for _ in node.used]
    for slot in node.tasks:
        for device in slot.devices:
            jobs[device][slot.job] = None
    links = node.cluster.links
    return NodeView(
        name=node.spec.name,
        gpu_type=node.spec.gpu_type,
        leaf=links.fabric.leaves[node.leaf.number] if links and node.leaf else "",
        closed=desk.atlas.closed[node.number],
        used=tuple(held / GPU for held in node.used),
        jobs=tuple(map(tuple, jobs)),
    )


def _teams(desk: Desk) -> tuple[TeamView, ...]:
    held, waiting = Counter[str](), Counter[str]()
    for record in desk.records.values():
        if record.phase in (Phase.WAITING, Phase.HELD):
            waiting[record.job.team] += record.job.request.gpus
        elif record.run and not record.run.rental:
            held[record.job.team] += record.job.request.gpus
    teams = {team.name: team for team in desk.atlas.fleet.queues}
    teams |= {name: Queue(name) for name in sorted({*held, *waiting} - {"", *teams})}
    return tuple(
        TeamView(name, team.quota / GPU, team.limit and team.limit / GPU, held[name] / GPU, waiting[name] / GPU)
        for name, team in teams.items()
    )


def _queue_first(desk: Desk) -> list[Record]:
    queued = [desk.records[entry.job.id] for entry in desk.scheduler.queues.waiting_jobs()]
    others = sorted(desk.records.values(), key=lambda record: record.phase not in (Phase.WAITING, Phase.HELD))
    return list(dict.fromkeys([*queued, *others]))

"""The fleet in totals."""

from gpufleet.controller.pages.nodes import NodeTable
from gpufleet.controller.pages.views import ClusterSummary, Overview, ShadowSummary
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.fabric import fabric_faults
from gpufleet.controller.status.fleet import cap_view, cloud_views, shadow_decisions
from gpufleet.controller.status.teams import JobTotals
from gpufleet.controller.views import JobEvent, TeamView
from gpufleet.model.units import GPU

_MOST_TEAMS, _MOST_DIFFERENCES = 8, 100


def overview_of(state: ControllerState, totals: JobTotals, nodes: NodeTable, events: list[JobEvent]) -> Overview:
    settings, faults = state.settings, fabric_faults(state)
    clusters = [
        ClusterSummary(
            name=name,
            kind=settings.fleet.backends[name].settings.kind,
            trouble=state.workers[name].error,
            fabric_faults=faults.get(name, ()),
            gpu_types=sorted({device.type for row in rows for device in row.node.devices} - {""}),
            nodes=len(rows),
            closed_nodes=sum(row.closed for row in rows),
            gpus=sum(len(row.jobs) for row in rows),
            held_gpus=sum(row.held for row in rows) / GPU,
        )
        for name, rows in nodes.clusters.items()
        if name in state.workers  # the table may be older than an edit of the fleet file
    ]
    return Overview(
        time=state.now,
        policy=settings.recipe.name,
        currency=settings.fleet.fleet.currency,
        clusters=clusters,
        clouds=cloud_views(state),
        cap=cap_view(state),
        phases={phase.value: count for phase, count in totals.phases.items()},
        waiting_jobs=totals.waiting_jobs,
        waiting_gpus=totals.waiting_gpus / GPU,
        teams=sorted(totals.teams, key=lambda team: (-_fullest_budget(team), -team.gpus))[:_MOST_TEAMS],
        team_count=len(totals.teams),
        happenings=events,
        shadow=_shadow(state) if settings.shadow else None,
        webhooks=state.webhooks.views(),
    )


def _shadow(state: ControllerState) -> ShadowSummary:
    decisions = shadow_decisions(state.workers)
    different = [each for each in decisions if not each.same]
    return ShadowSummary(len(decisions), len(decisions) - len(different), different[:_MOST_DIFFERENCES])


def _fullest_budget(team: TeamView) -> float:
    return max(
        ((each.used + each.committed) / each.amount if each.amount else 1.0 for each in team.budgets), default=-1.0
    )

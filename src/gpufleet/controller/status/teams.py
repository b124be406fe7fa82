"""What the jobs add up to, in all and for each team."""

from collections import Counter, defaultdict

from gpufleet.backends.base import Phase
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.views import BudgetView, TeamView
from gpufleet.ledger.budgets import Budgets
from gpufleet.ledger.quotas import Quotas
from gpufleet.ledger.transaction import Transaction
from gpufleet.model.fleet import Queue
from gpufleet.model.units import GPU

NOT_STARTED = (Phase.WAITING, Phase.HELD)


class JobTotals:
    """Making it needs the controller's lock."""

    def __init__(self, state: ControllerState) -> None:
        index, weights = state.job_index, state.ledger.quotas.job_weights
        # Without other schedulers' jobs, and in thousandths.
        self.waiting_jobs, self.waiting_gpus = len(index.queued), index.queued_gpus.total()
        self.phases = {phase: 0 for phase in Phase if not phase.ended} | {Phase.WAITING: len(index.queued)}
        held, waiting = defaultdict[str, int](int), defaultdict[str, int](int, index.queued_gpus)
        for id, weight in weights.items():
            if job := index.queued.get(id):
                waiting[job.team] += round(job.request.gpus * weight) - job.request.gpus
        for record in index.others.values():
            job, phase = record.job, record.phase
            gpus = job.request.gpus
            weighted = round(gpus * weights[job.id]) if weights and job.id in weights else gpus
            self.phases[phase] += 1
            if phase in NOT_STARTED:
                waiting[job.team] += weighted
                if record.managed:
                    self.waiting_jobs += 1
                    self.waiting_gpus += gpus
            elif (run := record.real_run) and run.tasks and not run.rental:
                held[job.team] += weighted
        self.teams = team_views(state, held, waiting)


def team_views(state: ControllerState, held: dict[str, int], waiting: dict[str, int]) -> tuple[TeamView, ...]:
    """A parent's figures include its children's. GPUs count as they do against quotas."""
    tree = Quotas(state.nodes.fleet.queues, Transaction())
    held, waiting = _with_parents(tree, held), _with_parents(tree, waiting)
    teams = tree.queues | {name: Queue(name) for name in sorted({*held, *waiting} - {"", *tree.queues})}
    budgets = _budget_views(state.ledger.budgets, state.now)
    return tuple(
        TeamView(
            name,
            tree.quota_of(team) / GPU,
            team.limit and team.limit / GPU,
            held[name] / GPU,
            waiting[name] / GPU,
            tuple(budgets[name]),
        )
        for name, team in teams.items()
    )


def _budget_views(budgets: Budgets, now: float) -> defaultdict[str, list[BudgetView]]:
    views, used = defaultdict[str, list[BudgetView]](list), budgets.used(now)
    for limit in budgets.limits:
        _, unit, start, end = account = budgets.account(limit, now)
        so_far, held = used.get(account, 0.0), start < budgets.restored_at
        committed = max(0.0, budgets.charged(account) - so_far)
        views[limit.team].append(BudgetView(unit.value, limit.amount, so_far, committed, start, end, held))
    return views


def _with_parents(tree: Quotas, amounts: dict[str, int]) -> Counter[str]:
    totals = Counter[str]()
    for name, amount in amounts.items():
        for team in tree.path(name):
            totals[team.name] += amount
    return totals

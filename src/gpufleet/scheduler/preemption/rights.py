"""Stops by right of priority or quota: the lowest priorities go first, and of those as few GPUs as will do."""

import math
from collections.abc import Callable

from gpufleet.model.reason import Cause
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.view import SchedulerView

RIGHTS = (Cause.PRIORITY, Cause.RECLAIMED)

Tier = tuple[float, float]
"""Whether a victim is merely outranked, and its priority. None is stopped if those of lower tiers would do."""

ABOVE_ALL: Tier = (math.inf, math.inf)

_TIE = 0.01  # GPUs


def tier_of(state: SchedulerView, entry: Entry, victim: Entry) -> Tier:
    return state.ledger.quotas.right_to_stop(entry.job, victim.job) not in RIGHTS, victim.job.priority


def harm_by_right(entry: Entry, victim: Entry) -> float:
    """The GPUs that are stopped. Fewer jobs, and then lower priorities, break ties."""
    below = entry.job.priority - victim.job.priority
    return victim.shape.gpus / GPU + _TIE * (1.5 - math.atan(below) / math.pi)


def was_spared(victim: Entry, entry: Entry) -> bool:
    """Whether the waiting job was stopped by right while this one was left running."""
    return entry.stopped_for in RIGHTS and victim.since < entry.since


def from_lowest_tiers(
    state: SchedulerView, entry: Entry, plan_below: Callable[[Tier], PreemptionPlan | None]
) -> PreemptionPlan | None:
    """The plan whose highest victim is lowest. A higher one would only go on to stop the lower ones itself."""
    best = plan_below(ABOVE_ALL)
    if best is None or not (stopped := [each for each in best.leaving if _is_stopped(each, best)]):
        return best
    top = max(tier_of(state, entry, each) for each in stopped)
    running = {tier_of(state, entry, each) for cluster in entry.shape.options for each in state.preemptible[cluster]}
    ceilings = sorted(tier for tier in running if tier <= top)[1:]
    while ceilings:  # by halves, since every job may have a priority of its own
        middle = len(ceilings) // 2
        if plan := plan_below(ceilings[middle]):
            best, ceilings = plan, ceilings[:middle]
        else:
            ceilings = ceilings[middle + 1 :]
    return best


def _is_stopped(victim: Entry, plan: PreemptionPlan) -> bool:
    return victim.state is RUNNING and victim not in plan.starts

"""Turns a search for victims into a plan, if that gains more than it costs."""

import math
from functools import partial
from typing import Final

from gpufleet.model.units import HOUR, MINUTE
from gpufleet.policy.auto.room_candidates import RunningJobs, most_idle
from gpufleet.policy.auto.room_search import RoomSearch, RoomStage
from gpufleet.policy.auto.saves import StopTime, cheapest_time
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.preemption.reservation import fits_within
from gpufleet.scheduler.preemption.rights import RIGHTS, Tier, from_lowest_tiers
from gpufleet.scheduler.preemption.shortlist import SEARCH_INTERVAL, has_many_nodes, shortlist
from gpufleet.scheduler.preemption.victims import find_victims, guaranteed_among
from gpufleet.scheduler.view import NodesByCluster

_TRIES: Final = 3
_LONG_QUEUE: Final = 32  # jobs
_LONG_WAIT: Final = 12 * HOUR
_PAUSE: Final = 1 / 8  # of the time that a job has waited
_LONGEST_WAIT_BY_RIGHT: Final = 5 * MINUTE  # for a save


class RoomPlanner:
    """`CheapestPreemption` says what the settings mean."""

    def __init__(self, stage: RoomStage) -> None:
        self._stage, self._state = stage, stage.state
        self.running = RunningJobs(stage.state, stage.rank, stage.margin, stage.stop_until)
        self._failed: dict[RequestClass, tuple[Entry, float]] = {}  # each one's last failed search, and its time

    def forget_failure(self, entry: Entry) -> None:
        if (failure := self._failed.get(entry.request_class)) and failure[0] is entry:
            del self._failed[entry.request_class]

    def forget_failures(self) -> None:
        self._failed.clear()

    def plan(self, entry: Entry, avoid: NodesByCluster) -> PreemptionPlan | None:
        now, (last, failed_at) = self._state.now, self._failed.get(entry.request_class, (None, 0.0))
        if last is entry and now < failed_at + self._pause(entry, failed_at):
            return None
        if self._stage.has_rights(entry):  # which must not depend on which nodes are sampled
            plan = from_lowest_tiers(self._state, entry, partial(self._plan_below, entry, avoid, None))
        else:
            among = shortlist(entry, int(now // SEARCH_INTERVAL)) if has_many_nodes(entry) else None
            plan = self._plan_below(entry, avoid, among, None)
        if not plan and self._pause(entry, now):
            self._failed[entry.request_class] = entry, now
        return plan

    def _pause(self, entry: Entry, failed_at: float) -> float:
        """After a failed search. In an overloaded fleet, nearly every one for a job that has waited long fails."""
        waited, queue = failed_at - entry.since, entry.request_class.queue
        if waited >= _LONG_WAIT and queue.length >= _LONG_QUEUE and not self._stage.has_rights(entry):
            return _PAUSE * waited
        return SEARCH_INTERVAL if has_many_nodes(entry) else 0.0

    def stop_time(self, entry: Entry, plan: PreemptionPlan) -> StopTime:
        if _by_right(plan):
            return cheapest_time(plan.leaving, self._state.now, 1.0, entry.since + _LONGEST_WAIT_BY_RIGHT)
        return cheapest_time(plan.leaving, self._state.now, self._stage.lost_work)

    def _plan_below(
        self, entry: Entry, avoid: NodesByCluster, among: NodesByCluster | None, ceiling: Tier | None
    ) -> PreemptionPlan | None:
        # Moves alone free no GPUs, so they can help only if enough are idle already.
        scattered = self._stage.moves and most_idle(entry.shape) >= entry.shape.whole_gpus
        candidates = None
        if not (among or scattered or self._state.ledger.quotas.is_owed(entry.job)):
            candidates = self.running.giving_way_to(entry)
            if not candidates:
                return None
        search = RoomSearch(self._stage, entry, ceiling, scattered)
        for _ in range(_TRIES):
            eviction = find_victims(self._state, entry, search.harm, avoid, among, ceiling is not None, candidates)
            if eviction is None:
                return None
            starts = search.with_moves(eviction)
            stopped = [victim for victim in eviction.victims if victim not in starts and victim.state is RUNNING]
            wrongly = [victim for victim in stopped if search.harm_of_stop(victim) == math.inf]
            wrongly += guaranteed_among(self._state, entry, stopped)
            if not wrongly:
                plan = PreemptionPlan(
                    {victim: search.reason(victim, victim in starts) for victim in eviction.victims}, starts
                )
                return plan if self._worthwhile(entry, plan) else None
            search.spared.update(wrongly)
        return None

    def _worthwhile(self, entry: Entry, plan: PreemptionPlan) -> bool:
        stage, state = self._stage, self._state
        restarts = sum(victim.state is RUNNING for victim in plan.leaving)
        if not restarts or _by_right(plan):
            return True
        if (bursting := state.find(Bursting)) and bursting.should_rent_first(entry):
            return False
        stopping = len({victim for other in state.plans for victim in other.leaving})
        if stopping and stopping + restarts > stage.max_at_once:
            return False
        stop = self.stop_time(entry, plan)
        cost = stage.gain * restarts * state.restart_cost + stage.lost_work * stop.lost + (stop.time - state.now)
        return not fits_within(cost, state, entry, shortlist(entry))


def _by_right(plan: PreemptionPlan) -> bool:
    return any(reason.cause in RIGHTS for reason in plan.leaving.values())

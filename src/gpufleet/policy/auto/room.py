"""Makes room by the cheapest moves and stops, when that gains more than it costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from annotated_types import Ge

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.units import HOUR, MINUTE
from gpufleet.policy.auto.room_candidates import RunningJobs, most_idle
from gpufleet.policy.auto.room_search import LOSS_SCALE, RoomSearch
from gpufleet.policy.auto.saves import StopTime, cheapest_time
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.features.preemption import MakeRoom
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry, RequestClass
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.preemption.reservation import fits_within
from gpufleet.scheduler.preemption.rights import RIGHTS, Tier, from_lowest_tiers, harm_by_right
from gpufleet.scheduler.preemption.shortlist import SEARCH_INTERVAL, has_many_nodes, shortlist
from gpufleet.scheduler.preemption.victims import find_victims, guaranteed_among
from gpufleet.scheduler.stages import Order
from gpufleet.scheduler.view import NodesByCluster, SchedulerView

_TRIES = 3
_LONG_QUEUE = 32  # jobs
_LONG_WAIT = 12 * HOUR
_PAUSE = 1 / 8  # of the time that a job has waited
_LONGEST_WAIT_BY_RIGHT = 5 * MINUTE  # for a save


@dataclass
class CheapestPreemption(MakeRoom):
    """Moves jobs that fit elsewhere, and stops those whose rank is over `margin` times the waiting job's.

    It does so only if the job would otherwise wait `gain` times as long as the restarts take. A job is
    restarted at most `max_restarts` times, and not within `rest` seconds of its last restart. After
    `stop_until` restarts it is only moved: a long job that spent them all on stops would pin its node for
    weeks. At most `max_at_once` jobs are being stopped at a time, unless one plan needs more. Priority and
    quota are rights, which these limits do not curb.

    A second of work that a periodic job loses counts as `lost_work` seconds of waiting, since it is done again on
    GPUs that others wait for. So the stop often waits for the job's next save. A right waits five minutes at most.

    A job without rights that has waited half a day in a long queue pauses after each search that fails.
    """

    uses_estimates = True

    margin: Annotated[float, Ge(1)] = 2.0
    gain: Annotated[float, Ge(0)] = 2.0
    max_restarts: Annotated[int, Ge(0)] = 40
    stop_until: Annotated[int, Ge(0)] = 20
    rest: Annotated[float, Ge(0)] = 120.0
    max_at_once: Annotated[int, Ge(1)] = 32
    moves: bool = True
    lost_work: Annotated[float, Ge(1)] = 20.0

    def may_stop_later(self, entry: Entry) -> bool:
        return entry.job.checkpointable and entry.attempts < min(self.stop_until, self.max_restarts)

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._failed: dict[RequestClass, tuple[Entry, float]] = {}  # each one's last failed search, and its time
        order = state.find(Order)
        assert order
        self.rank = order.rank
        self._running = RunningJobs(state, order.rank, self.margin, self.stop_until)

    def on_start(self, entry: Entry) -> None:
        self._running.add(entry)

    on_speed = on_start

    def on_update(self, entry: Entry) -> None:
        super().on_update(entry)
        self._running.add(entry)

    def on_leave(self, entry: Entry) -> None:
        self._running.remove(entry)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self._failed.clear()

    def plan(self, entry: Entry, avoid: NodesByCluster) -> PreemptionPlan | None:
        now, (last, failed_at) = self.state.now, self._failed.get(entry.request_class, (None, 0.0))
        if last is entry and now < failed_at + self._pause(entry, failed_at):
            return None
        if self.has_rights(entry):  # which must not depend on which nodes are sampled
            plan = from_lowest_tiers(self.state, entry, partial(self._plan_below, entry, avoid, None))
        else:
            among = shortlist(entry, int(now // SEARCH_INTERVAL)) if has_many_nodes(entry) else None
            plan = self._plan_below(entry, avoid, among, None)
        if not plan and self._pause(entry, now):
            self._failed[entry.request_class] = entry, now
        return plan

    def _pause(self, entry: Entry, failed_at: float) -> float:
        """After a failed search. In an overloaded fleet, nearly every one for a job that has waited long fails."""
        waited = failed_at - entry.since
        if waited >= _LONG_WAIT and entry.request_class.queue.length >= _LONG_QUEUE and not self.has_rights(entry):
            return _PAUSE * waited
        return SEARCH_INTERVAL if has_many_nodes(entry) else 0.0

    def harm_by_right(self, entry: Entry, victim: Entry) -> float:
        return harm_by_right(entry, victim) * (1 + victim.lost_by_stop(self.state.now) / LOSS_SCALE)

    def save_to_wait_for(self, entry: Entry, plan: PreemptionPlan) -> tuple[Entry, float] | None:
        best = self._stop_time(entry, plan)
        return (best.saver, best.time) if best.saver else None

    def _stop_time(self, entry: Entry, plan: PreemptionPlan) -> StopTime:
        if _by_right(plan):
            return cheapest_time(plan.leaving, self.state.now, 1.0, entry.since + _LONGEST_WAIT_BY_RIGHT)
        return cheapest_time(plan.leaving, self.state.now, self.lost_work)

    def _plan_below(
        self, entry: Entry, avoid: NodesByCluster, among: NodesByCluster | None, ceiling: Tier | None
    ) -> PreemptionPlan | None:
        # Moves alone free no GPUs, so they can help only if enough are idle already.
        scattered = self.moves and most_idle(entry.shape) >= entry.shape.whole_gpus
        candidates = None
        if not (among or scattered or self.state.ledger.quotas.is_owed(entry.job)):
            candidates = self._running.giving_way_to(entry)
            if not candidates:
                return None
        search = RoomSearch(self, entry, ceiling, scattered)
        for _ in range(_TRIES):
            eviction = find_victims(self.state, entry, search.harm, avoid, among, ceiling is not None, candidates)
            if eviction is None:
                return None
            starts = search.with_moves(eviction)
            stopped = [victim for victim in eviction.victims if victim not in starts and victim.state is RUNNING]
            wrongly = [victim for victim in stopped if search.harm_of_stop(victim) == math.inf]
            wrongly += guaranteed_among(self.state, entry, stopped)
            if not wrongly:
                plan = PreemptionPlan(
                    {victim: search.reason(victim, victim in starts) for victim in eviction.victims}, starts
                )
                return plan if self._worthwhile(entry, plan) else None
            search.spared.update(wrongly)
        return None

    def _worthwhile(self, entry: Entry, plan: PreemptionPlan) -> bool:
        state = self.state
        restarts = sum(victim.state is RUNNING for victim in plan.leaving)
        if not restarts or _by_right(plan):
            return True
        if (bursting := state.find(Bursting)) and bursting.should_rent_first(entry):
            return False
        stopping = len({victim for other in state.plans for victim in other.leaving})
        if stopping and stopping + restarts > self.max_at_once:
            return False
        stop = self._stop_time(entry, plan)
        cost = self.gain * restarts * state.restart_cost + self.lost_work * stop.lost + (stop.time - state.now)
        return not fits_within(cost, state, entry, shortlist(entry))


def _by_right(plan: PreemptionPlan) -> bool:
    return any(reason.cause in RIGHTS for reason in plan.leaving.values())

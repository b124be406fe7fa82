"""Makes room by the cheapest moves and stops, when that gains more than it costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge

from gpufleet.ledger.nodes import NodeState
from gpufleet.policy.auto.room_plans import RoomPlanner
from gpufleet.policy.auto.room_search import LOSS_SCALE
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.preemption.rights import harm_by_right
from gpufleet.scheduler.preemption.stage import MakeRoom
from gpufleet.scheduler.stages import Order
from gpufleet.scheduler.view import NodesByCluster, SchedulerView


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
        order = state.find(Order)
        assert order
        self.rank = order.rank
        self._planner = RoomPlanner(self)

    def on_start(self, entry: Entry) -> None:
        self._planner.running.add(entry)

    on_speed = on_start

    def on_update(self, entry: Entry) -> None:
        super().on_update(entry)
        self._planner.running.add(entry)

    def on_leave(self, entry: Entry) -> None:
        self._planner.running.remove(entry)

    def on_end(self, entry: Entry) -> None:
        self._planner.forget_failure(entry)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self._planner.forget_failures()

    def plan(self, entry: Entry, avoid: NodesByCluster) -> PreemptionPlan | None:
        return self._planner.plan(entry, avoid)

    def harm_by_right(self, entry: Entry, victim: Entry) -> float:
        return harm_by_right(entry, victim) * (1 + victim.lost_by_stop(self.state.now) / LOSS_SCALE)

    def save_to_wait_for(self, entry: Entry, plan: PreemptionPlan) -> tuple[Entry, float] | None:
        best = self._planner.stop_time(entry, plan)
        return (best.saver, best.time) if best.saver else None

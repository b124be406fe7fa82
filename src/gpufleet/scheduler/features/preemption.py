"""Stops or moves running jobs for one that does not fit, or that its team's limit keeps out. The stage chooses them."""

import math
from functools import partial

from gpufleet.model.reason import BUDGET_WAITS, Cause, Reason
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.placement.weighted_limits import nodes_over_limit
from gpufleet.scheduler.preemption.limits import plan_under_limit
from gpufleet.scheduler.preemption.stage import MakeRoom


class Preemption(Feature):
    def __init__(self, parts: SchedulerParts, stage: MakeRoom) -> None:
        super().__init__(parts)
        self._stage = stage
        self._retry_at: dict[WaitQueue, float] = {}  # when the first save that a job there waits for is due

    def on_start(self, entry: Entry) -> None:
        if entry.job.preemptible and entry.allocation.tasks:
            self.state.preemptible[self.state.ledger.cluster_of(entry.allocation)][entry] = None

    def on_leave(self, entry: Entry) -> None:
        if entry.job.preemptible and entry.allocation.tasks:
            del self.state.preemptible[self.state.ledger.cluster_of(entry.allocation)][entry]

    def on_update(self, entry: Entry) -> None:
        if entry.job.preemptible:
            self.on_start(entry)
        elif entry.allocation.tasks:
            self.state.preemptible[self.state.ledger.cluster_of(entry.allocation)].pop(entry, None)

    def before_scheduling(self) -> None:
        if self._retry_at:
            for queue in [queue for queue, time in self._retry_at.items() if time <= self.state.now]:
                del self._retry_at[queue]
                self.queues.retry(queue)

    def next_wake(self) -> float:
        return min(self._retry_at.values()) if self._retry_at else math.inf

    def on_no_room(self, entry: Entry) -> bool:
        return self._is_worth_a_search(entry) and self._carry_out(entry, self._plan(entry))

    def on_over_limit(self, entry: Entry) -> bool:
        stage = self._stage
        if not stage.has_rights(entry) or not self._is_worth_a_search(entry):
            return False
        if (site := self.state.ledger.sites.of(entry.job)) and site.over_limit(entry.job, self.state.now):
            return False  # as in Slurm, no job is stopped to lift one of a site's limits
        if self.state.ledger.budgets and (limit := self.placer.limit_reached(entry)) and limit.cause in BUDGET_WAITS:
            return False  # nor does any stop lift a budget
        harm, find_room = partial(stage.harm_by_right, entry), partial(self._find_room, entry)
        return self._carry_out(entry, plan_under_limit(self.state, entry, harm, find_room))

    def _is_worth_a_search(self, entry: Entry) -> bool:
        if not self.state.preemptible or not entry.job.may_preempt:
            return False
        return entry.request_class.searched != (entry.request_class.queue.epoch, entry.key)

    def _carry_out(self, entry: Entry, plan: PreemptionPlan | None) -> bool:
        request_class, queue = entry.request_class, entry.request_class.queue
        if plan and (save := self._stage.save_to_wait_for(entry, plan)):
            self._retry_at[queue] = min(save[1], self._retry_at.get(queue, math.inf))
            request_class.stuck_at = queue.epoch
            request_class.diagnosis = Reason(Cause.NEXT_SAVE, other=save[0].job.id)
        elif plan and self.nominations.commit(plan):
            return True
        request_class.searched = queue.epoch, entry.key
        return False

    def _find_room(self, entry: Entry) -> PreemptionPlan | None:
        offer, closed = self.placer.offer(entry), nodes_over_limit(entry, self.state.ledger)
        return PreemptionPlan({}, {entry: offer[1]}) if offer else self._stage.plan(entry, closed)

    def _plan(self, entry: Entry) -> PreemptionPlan | None:
        plan = self._stage.plan(entry, {})
        # Reservations are costly to work out, so they are consulted only once there is a plan.
        if plan and (reserved := self.placer.reserved_against(entry)):
            nodes = [self.state.ledger.nodes[task.node] for task in plan.starts[entry].tasks]
            if any(node.bit & reserved.nodes.get(node.cluster, 0) for node in nodes):
                return self._stage.plan(entry, reserved.nodes)
        return plan

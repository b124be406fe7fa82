"""The stage that chooses which running jobs to stop or move for one that waits."""

from abc import ABC, abstractmethod

from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.plugin import Stage
from gpufleet.scheduler.preemption.rights import harm_by_right
from gpufleet.scheduler.view import NodesByCluster, SchedulerView


class MakeRoom(Stage, ABC):
    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._least_priority = 0

    def on_arrive(self, entry: Entry) -> None:
        self._least_priority = min(self._least_priority, entry.job.priority)

    on_update = on_arrive

    def has_rights(self, entry: Entry) -> bool:
        """Whether this waiting job might stop another by right of priority or quota."""
        return entry.job.priority > self._least_priority or self.state.ledger.quotas.is_owed(entry.job)

    @abstractmethod
    def plan(self, entry: Entry, avoid: NodesByCluster) -> PreemptionPlan | None:
        """A plan under which the job is certain to start, away from these nodes, or None."""

    def harm_by_right(self, entry: Entry, victim: Entry) -> float:
        return harm_by_right(entry, victim)

    def save_to_wait_for(self, entry: Entry, plan: PreemptionPlan) -> tuple[Entry, float] | None:
        """The victim that should save before the plan is made again, and when it is expected to."""
        return None

    def may_stop_later(self, entry: Entry) -> bool:
        """Whether this waiting job, once started, could be stopped for another."""
        return entry.job.checkpointable

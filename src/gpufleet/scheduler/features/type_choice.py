"""Gives out the types of GPU. The stage says which job should have which; stopping and starting them is here."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from gpufleet.model.reason import Cause, Reason
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.gpu_types import OnOneType
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.placement.budgeted import within_budgets
from gpufleet.scheduler.plugin import Stage


class GpuTypeStage(Stage, ABC):
    """Types are named by `gpu_type_key`, as in a shape's `by_type`."""

    needs_speeds: ClassVar[bool] = True

    def cost(self, entry: Entry, gpu_type: str) -> float:
        """Of starting the job there. It starts on the cheapest type that has room."""
        return -self.state.speed(entry.job, gpu_type)

    def types_to_wait_for(self) -> Iterable[tuple[Entry, tuple[str, ...]]]:
        """Waiting jobs, each with the only types that it should start on from now."""
        return ()

    @abstractmethod
    def plan(self) -> PreemptionPlan | None:
        """Asked before and after the queues are walked, until there is none."""

    def allows_stop(self, entry: Entry, victim: Entry) -> bool:
        """Whether the waiting job may stop one that it outranks. This stage would otherwise undo that."""
        return True


class TypeChoice(Feature):
    def __init__(self, parts: SchedulerParts, stage: GpuTypeStage) -> None:
        super().__init__(parts)
        self._stage = stage
        self.placer.type_cost = stage.cost

    def before_scheduling(self) -> None:
        for entry, gpu_types in self._stage.types_to_wait_for():
            found = self.state.classifier.class_for(entry.job, gpu_types)
            if isinstance(found, RequestClass) and found is not entry.request_class:
                self.jobs.update(entry, entry.job, found)

    def before_queue(self, queue: WaitQueue) -> None:
        self._carry_out_plans()

    def after_scheduling(self, queues_changed: bool) -> None:
        self._carry_out_plans()

    def on_blocked(self, entry: Entry) -> None:
        """Say so if the job could have started on a type that it passes over."""
        own, epoch = entry.request_class, entry.request_class.queue.epoch
        if own.stuck_at != epoch and isinstance(whole := self.state.classifier.class_for(entry.job), RequestClass):
            for name in sorted(whole.shape.by_type.keys() - own.shape.by_type.keys()):
                with OnOneType(entry, whole.shape.by_type[name]):
                    if self.placer.offer(entry):
                        own.stuck_at, own.diagnosis = epoch, Reason(Cause.FASTER_GPU, other=name)

    def _carry_out_plans(self) -> None:
        while plan := self._stage.plan():
            waiting = {entry: each for entry, each in plan.starts.items() if entry.state is WAITING}
            if plan.leaving:
                if self.state.ledger.budgets and not within_budgets(plan, self.state.ledger, self.state.now):
                    return
                plan.starts = {entry: each for entry, each in plan.starts.items() if entry not in waiting}
                if not self.nominations.commit(plan):
                    return
            # One by one, since each counts against the limits that the next must keep.
            for entry, allocation in waiting.items():
                if not self.placer.is_within_limits(entry, allocation):
                    self.queues.retry(entry.request_class.queue)
                elif plan.leaving:
                    plan.starts[entry] = allocation
                    self.jobs.nominate(entry, allocation)
                else:
                    self.jobs.start(entry, allocation)

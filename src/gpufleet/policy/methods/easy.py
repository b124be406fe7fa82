"""EASY backfilling (Lifka, 1995), on nodes instead of a count of processors."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from gpufleet.model.reason import Cause, Reason
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.plugin import ReservedNodes
from gpufleet.scheduler.preemption.reservation import ExpectedEnds, Reservation, earliest_fit
from gpufleet.scheduler.stages import ReservationStage
from gpufleet.scheduler.view import SchedulerView


@dataclass
class Backfill(ReservationStage):
    """Reserve for the first job that cannot start. Others may use its nodes only if they should end in time.

    Every job is expected to run until this `quantile` of its estimate.
    """

    uses_estimates = True

    quantile: Annotated[float, Interval(ge=0, le=1)] = 0.9

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._first: Entry | None = None
        self._reservation: Reservation | None = None

    def before_queue(self, queue: WaitQueue) -> None:
        self._first = self._reservation = None

    def on_blocked(self, entry: Entry) -> None:
        self._first = self._first or entry

    def reserved_against(self, entry: Entry) -> ReservedNodes | None:
        if self._first is None:
            return None
        # Worked out only now, since in most passes nothing fits and it would go unused.
        first, ends_in = self._first, ExpectedEnds(self.state, self.quantile)
        self._reservation = held = self._reservation or earliest_fit(first, ends_in, first.shape.options)
        if held is None or self.state.time_left(entry, self.quantile) <= held.wait:
            return None
        return ReservedNodes({held.cluster: held.closed_to(entry)}, Reason(Cause.RESERVED, other=held.entry.job.id))

"""Reservations that are kept when keeping them saves more waiting than it causes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import DAY, HOUR
from gpufleet.policy.auto.reserve.firm import FirmReservations
from gpufleet.policy.auto.reserve.outlook import QueueOutlook
from gpufleet.policy.auto.weights import LARGE_JOB_WEIGHT, size_weight, urgency
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.plugin import ReservedNodes
from gpufleet.scheduler.preemption.reservation import Reservation
from gpufleet.scheduler.preemption.stage import MakeRoom
from gpufleet.scheduler.stages import ReservationStage
from gpufleet.scheduler.view import SchedulerView

_DISTANT = 4 * HOUR


@dataclass
class WeighedReservations(ReservationStage):
    """Holds nodes for a waiting gang, and lets another job onto them only if that is the lesser delay.

    Going first, the job delays the gang's class by as long as it is expected to outstay the reservation, up to
    `horizon` seconds. Going second, it leaves GPUs idle, and the whole queue waits for the reservation and for the
    gang. Each delay counts once for every job that bears it, `large` times for large jobs, and more as they age.
    A job that should end in time is never kept waiting.

    A gang is a job of `gang` GPUs or more and twice the other's size. It is not protected from jobs that
    could be stopped for it later.

    `FirmReservations` come first, and bound every wait by way of `patience`.
    """

    uses_estimates = True

    gang: Annotated[int, Ge(1)] = 8
    patience: Annotated[float, Ge(0)] = DAY
    horizon: Annotated[float, Gt(0)] = DAY
    large: Annotated[float, Gt(0)] = LARGE_JOB_WEIGHT

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._outlook = QueueOutlook(state)
        self._firm = FirmReservations(state, self._outlook, self.patience)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self._outlook.forget_all()
        self._firm.forget_all()

    def before_queue(self, queue: WaitQueue) -> None:
        self._outlook.begin_walk()
        self._firm.begin_walk()

    def on_start(self, entry: Entry) -> None:
        self._outlook.forget(entry)
        self._firm.forget(entry)

    on_nominate = on_update = on_end = on_start

    def on_finish(self, entry: Entry) -> None:
        self._firm.on_finish(entry)

    def reserved_against(self, entry: Entry) -> ReservedNodes | None:
        if self._firm.overdue_in(entry.request_class.queue) is entry:
            return None
        firm = self._firm.against(entry)
        if firm and not self._backfills(entry, firm):
            return _closed_to(entry, firm)
        held = self._weighed_beside(entry)
        if held is None or not (delay := self._delay_to_gang(held, entry)):
            return None
        reserved = _closed_to(entry, held)
        if delay > self._delay_to_queue(held, entry) and not self._backfills(entry, held):
            return reserved
        # Going elsewhere delays nobody.
        return reserved if self.state.placer.offer(entry, reserved.nodes) else None

    def _backfills(self, entry: Entry, held: Reservation) -> bool:
        """Less certainty will do beside a reservation that is itself a distant guess."""
        return self.state.time_left(entry, 0.9 if held.wait <= _DISTANT else 0.5) <= held.wait

    def _weighed_beside(self, entry: Entry) -> Reservation | None:
        gang = self._gang_beside(entry)
        if gang is None:
            return None
        room = self.state.find(MakeRoom)
        if room and room.may_stop_later(entry) and self.state.now - gang.since < self.patience:
            return None
        return self._outlook.reservation(gang)

    def _gang_beside(self, entry: Entry) -> Entry | None:
        """The first waiting gang, even one that stands behind this job: small jobs nearly always rank first."""
        least = max(self.gang, 2 * entry.shape.whole_gpus)
        for _, _, _, other in entry.request_class.queue.heads:
            if other.shape.whole_gpus >= least and self._outlook.may_reserve(other, entry):
                return other
        return None

    def _delay_to_gang(self, held: Reservation, entry: Entry) -> float:
        forecast, ran = self.state.estimator.forecast(entry.job), entry.ran(self.state.now)
        outstays = forecast.mean_remaining(ran, held.wait + self.horizon) - forecast.mean_remaining(ran, held.wait)
        # A gang has nearly always waited longer than the job. Counted in full, that would make every reservation firm.
        weight = size_weight(held.entry, self.large) * math.sqrt(self._urgency(held.entry))
        return len(held.entry.request_class.keys) * weight * outstays

    def _delay_to_queue(self, held: Reservation, entry: Entry) -> float:
        weight = size_weight(entry, self.large) * self._urgency(entry)
        waiting = self._outlook.waiting(entry.request_class.queue, held.cluster)
        return waiting * weight * (held.wait + self._outlook.turn(held.entry))

    def _urgency(self, entry: Entry) -> float:
        return urgency(self.state.now - entry.since, early=11 * HOUR, ceiling=10, late=4 * DAY)


def _closed_to(entry: Entry, held: Reservation) -> ReservedNodes:
    return ReservedNodes({held.cluster: held.closed_to(entry)}, Reason(Cause.RESERVED, other=held.entry.job.id))

"""Reservations that are kept when keeping them saves more waiting than it causes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from annotated_types import Ge, Gt

from gpufleet.ledger.nodes import ClusterState, NodeState
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import DAY, HOUR, MINUTE
from gpufleet.policy.auto.weights import LARGE_JOB_WEIGHT, size_weight, urgency
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.features.preemption import MakeRoom
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.plugin import ReservedNodes
from gpufleet.scheduler.preemption.reservation import Reservation, earliest_fit, roughly_ends_in
from gpufleet.scheduler.preemption.shortlist import SEARCH_INTERVAL, has_many_nodes, shortlist
from gpufleet.scheduler.stages import ReservationStage
from gpufleet.scheduler.view import SchedulerView

_END_QUANTILE = 0.85  # a gang waits for the last of many jobs, which ends later than their medians say
_BACKFILL_QUANTILE = 0.9
_FIRM_AFTER = HOUR
_SHORT_DRAIN = 10 * MINUTE


@dataclass
class WeighedReservations(ReservationStage):
    """Holds nodes for a waiting gang, and lets another job onto them only if that is the lesser delay.

    Going first, the job delays the gang's class by as long as it is expected to outstay the reservation, up to
    `horizon` seconds. Going second, it leaves GPUs idle, and the whole queue waits for the reservation and for the
    gang. Each delay counts once for every job that bears it, `large` times for large jobs, and more as they age.
    A job that will very likely end in time is never kept waiting.

    A gang is a job of `gang` GPUs or more and twice the other's size. It is not protected from jobs that
    could be stopped for it later. After `patience` seconds of waiting, any job is protected from all.

    A job that needs over half a cluster never starts by chance. After an hour, or later if its nodes are slow to
    drain, its reservation is firm: jobs that came after it get those nodes only if they should end in time.
    """

    uses_estimates = True

    gang: Annotated[int, Ge(1)] = 8
    patience: Annotated[float, Ge(0)] = DAY
    horizon: Annotated[float, Gt(0)] = DAY
    large: Annotated[float, Gt(0)] = LARGE_JOB_WEIGHT

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._overdue: Entry | None = None
        self._reservations: dict[Entry, Reservation | None] = {}
        self._stand_until = -math.inf
        self._waiting_for: dict[ClusterState, int] = {}

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self._reservations = {}

    def before_queue(self, queue: WaitQueue) -> None:
        """Reservations are worked out anew for each walk, but on a large fleet they stand for a while."""
        self._overdue, now = None, self.state.now
        self._waiting_for.clear()
        if now >= self._stand_until:
            self._reservations, self._stand_until = {}, now + SEARCH_INTERVAL
        elif self._reservations:
            self._reservations = {gang: held for gang, held in self._reservations.items() if has_many_nodes(gang)}

    def on_blocked(self, entry: Entry) -> None:
        if self._overdue is None and self.state.now - entry.since >= self.patience and self._cannot_rent(entry):
            self._overdue = entry

    def reserved_against(self, entry: Entry) -> ReservedNodes | None:
        if (firm := self._firm_beside(entry)) and not self._backfills(entry, firm):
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
        return self.state.time_left(entry, _BACKFILL_QUANTILE) <= held.wait

    def _firm_beside(self, entry: Entry) -> Reservation | None:
        for _, _, _, gang in entry.request_class.queue.heads:
            waited, gpus = self.state.now - gang.since, gang.shape.whole_gpus
            if (
                waited >= _FIRM_AFTER
                and gpus > entry.shape.whole_gpus
                and gang.serial < entry.serial
                and all(2 * gpus > cluster.gpus for cluster in gang.shape.options)
                and self._may_reserve(gang, entry)
                and (held := self._reservation(gang))
                # The GPU time left idle grows with the drain, and so does the number of jobs that it holds up.
                and waited >= held.wait**2 / _SHORT_DRAIN
            ):
                return held
        return None

    def _weighed_beside(self, entry: Entry) -> Reservation | None:
        gang = self._gang_beside(entry) or self._overdue
        if gang is None:
            return None
        room = self.state.find(MakeRoom)
        if room and room.may_stop_later(entry) and self.state.now - gang.since < self.patience:
            return None
        return self._reservation(gang)

    def _reservation(self, gang: Entry) -> Reservation | None:
        if gang not in self._reservations:
            ends_in = partial(roughly_ends_in, self.state, quantile=_END_QUANTILE)
            self._reservations[gang] = earliest_fit(gang, ends_in, shortlist(gang))
        return self._reservations[gang]

    def _gang_beside(self, entry: Entry) -> Entry | None:
        """The first waiting gang, even one that stands behind this job: small jobs nearly always rank first."""
        least = max(self.gang, 2 * entry.shape.whole_gpus)
        for _, _, _, other in entry.request_class.queue.heads:
            if other.shape.whole_gpus >= least and self._may_reserve(other, entry):
                return other
        return None

    def _may_reserve(self, gang: Entry, against: Entry) -> bool:
        standing = against.request_class.queue.standing
        return (
            gang.job.priority >= against.job.priority
            and (not standing or standing(gang) <= standing(against))
            and not self.state.placer.limit_reached(gang)
            and self._cannot_rent(gang)
        )

    def _cannot_rent(self, entry: Entry) -> bool:
        """GPUs held idle for a job that could rent would only send others to the cloud in its place."""
        bursting = self.state.find(Bursting)
        return not bursting or not bursting.may_rent(entry)

    def _delay_to_gang(self, held: Reservation, entry: Entry) -> float:
        forecast, ran = self.state.estimator.forecast(entry.job), entry.ran(self.state.now)
        outstays = forecast.mean_remaining(ran, held.wait + self.horizon) - forecast.mean_remaining(ran, held.wait)
        # A gang has nearly always waited longer than the job. Counted in full, that would make every reservation firm.
        weight = size_weight(held.entry, self.large) * math.sqrt(self._urgency(held.entry))
        return len(held.entry.request_class.keys) * weight * outstays

    def _delay_to_queue(self, held: Reservation, entry: Entry) -> float:
        state, gang = self.state, held.entry
        notes = state.notes(gang)
        if "turn" not in notes:
            notes["turn"] = state.estimator.forecast(gang.job).mean_remaining(gang.ran(state.now), HOUR)
        weight = size_weight(entry, self.large) * self._urgency(entry)
        return self._waiting(entry.request_class.queue, held.cluster) * weight * (held.wait + notes["turn"])

    def _waiting(self, queue: WaitQueue, cluster: ClusterState) -> int:
        """How many jobs could use GPUs of this cluster."""
        if cluster not in self._waiting_for:
            self._waiting_for[cluster] = sum(
                len(head.request_class.keys)
                for _, _, _, head in queue.heads
                if cluster in head.shape.options and not self.state.placer.limit_reached(head)
            )
        return self._waiting_for[cluster]

    def _urgency(self, entry: Entry) -> float:
        return urgency(self.state.now - entry.since, early=11 * HOUR, ceiling=10, late=4 * DAY)


def _closed_to(entry: Entry, held: Reservation) -> ReservedNodes:
    return ReservedNodes({held.cluster: held.closed_to(entry)}, Reason(Cause.RESERVED, other=held.entry.job.id))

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
from gpufleet.scheduler.placement.victim_sets import nodes_of
from gpufleet.scheduler.plugin import ReservedNodes
from gpufleet.scheduler.preemption.reservation import Reservation, earliest_fit, roughly_ends_in
from gpufleet.scheduler.preemption.shortlist import SEARCH_INTERVAL, has_many_nodes, shortlist
from gpufleet.scheduler.stages import ReservationStage
from gpufleet.scheduler.view import SchedulerView

_END_QUANTILE = 0.85  # a gang waits for the last of many jobs, which ends later than their medians say
_DRAIN_AFTER = HOUR
_DISTANT = 4 * HOUR
_SHORT_DRAIN = 10 * MINUTE
_OVERDUE = 8.0  # times the delay that a firm reservation would cause


@dataclass
class WeighedReservations(ReservationStage):
    """Holds nodes for a waiting gang, and lets another job onto them only if that is the lesser delay.

    Going first, the job delays the gang's class by as long as it is expected to outstay the reservation, up to
    `horizon` seconds. Going second, it leaves GPUs idle, and the whole queue waits for the reservation and for the
    gang. Each delay counts once for every job that bears it, `large` times for large jobs, and more as they age.
    A job that should end in time is never kept waiting.

    A gang is a job of `gang` GPUs or more and twice the other's size. It is not protected from jobs that
    could be stopped for it later.

    Small delays could add up for ever, so two kinds of reservation are firm against all later jobs. One is for a job
    of over half a cluster, which never starts by chance: after an hour, or later if its nodes are slow to drain.
    The other is for any job that has waited `patience` seconds, and eight times the delay that it would cause.
    """

    uses_estimates = True

    gang: Annotated[int, Ge(1)] = 8
    patience: Annotated[float, Ge(0)] = DAY
    horizon: Annotated[float, Gt(0)] = DAY
    large: Annotated[float, Gt(0)] = LARGE_JOB_WEIGHT

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._looked_for_overdue = False  # in this walk
        self._overdue: dict[WaitQueue, Entry] = {}
        self._last_held: dict[Entry, Reservation] = {}  # on a large fleet, where a search sees only some nodes
        self._reservations: dict[Entry, Reservation | None] = {}
        self._stand_until = -math.inf
        self._waiting_for: dict[ClusterState, int] = {}

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self._reservations, self._last_held, self._overdue = {}, {}, {}

    def before_queue(self, queue: WaitQueue) -> None:
        """Reservations are worked out anew for each walk, but on a large fleet they stand for a while."""
        self._looked_for_overdue, now = False, self.state.now
        self._waiting_for.clear()
        if now >= self._stand_until:
            self._reservations, self._stand_until = {}, now + SEARCH_INTERVAL
        elif self._reservations:
            self._reservations = {gang: held for gang, held in self._reservations.items() if has_many_nodes(gang)}

    def on_start(self, entry: Entry) -> None:
        self._last_held.pop(entry, None)
        if self._overdue:
            self._overdue = {queue: other for queue, other in self._overdue.items() if other is not entry}

    on_nominate = on_update = on_end = on_start

    def reserved_against(self, entry: Entry) -> ReservedNodes | None:
        overdue = self._overdue_in(entry.request_class.queue)
        if overdue is entry:
            return None
        if overdue and overdue.serial < entry.serial and self._may_reserve(overdue, entry):
            firm = self._reservation(overdue)
        else:
            firm = self._draining_beside(entry)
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

    def _draining_beside(self, entry: Entry) -> Reservation | None:
        """For a job of over half a cluster. Jobs that came before it give way too, if that will not take long."""
        for _, _, _, gang in entry.request_class.queue.heads:
            waited, gpus = self.state.now - gang.since, gang.shape.whole_gpus
            if (
                waited >= _DRAIN_AFTER
                and gpus > entry.shape.whole_gpus
                and all(2 * gpus > cluster.gpus for cluster in gang.shape.options)
                and self._may_reserve(gang, entry)
                and (held := self._reservation(gang))
                # The GPU time left idle grows with the drain, and so does the number of jobs that it holds up.
                and waited >= held.wait**2 / _SHORT_DRAIN
                and (gang.serial < entry.serial or held.wait + self._turn(gang) < _DRAIN_AFTER)
            ):
                return held
        return None

    def _overdue_in(self, queue: WaitQueue) -> Entry | None:
        """A job that has waited far longer than the others would for it. That stands once they begin to queue."""
        if queue not in self._overdue and not self._looked_for_overdue:
            self._looked_for_overdue = True
            if found := next((head for _, _, _, head in queue.heads if self._is_overdue(head)), None):
                self._overdue[queue] = found
        return self._overdue.get(queue)

    def _is_overdue(self, entry: Entry) -> bool:
        if self.state.now - entry.since < self.patience or not entry.shape.options or not self._must_wait(entry):
            return False
        own, turn = entry.request_class, self._turn(entry)
        others = max(self._waiting(own.queue, cluster) for cluster in entry.shape.options) - len(own.keys)
        worth = (self.state.now - entry.since) / _OVERDUE / max(1, others)
        return worth >= turn and (held := self._reservation(entry)) is not None and worth >= held.wait + turn

    def _weighed_beside(self, entry: Entry) -> Reservation | None:
        gang = self._gang_beside(entry)
        if gang is None:
            return None
        room = self.state.find(MakeRoom)
        if room and room.may_stop_later(entry) and self.state.now - gang.since < self.patience:
            return None
        return self._reservation(gang)

    def _reservation(self, gang: Entry) -> Reservation | None:
        if gang not in self._reservations:
            ends_in = partial(roughly_ends_in, self.state, quantile=_END_QUANTILE)
            among = shortlist(gang)
            if last := self._last_held.get(gang):  # or nodes that have half drained would be given up
                among = among | {last.cluster: among.get(last.cluster, 0) | nodes_of(last.sets)}
            held = self._reservations[gang] = earliest_fit(gang, ends_in, among)
            if held and has_many_nodes(gang):
                self._last_held[gang] = held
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
            and self._must_wait(gang)
        )

    def _must_wait(self, entry: Entry) -> bool:
        """For nodes. GPUs held idle for a job that could rent would only send others to the cloud in its place."""
        bursting = self.state.find(Bursting)
        return not (bursting and bursting.may_rent(entry)) and not self.state.placer.limit_reached(entry)

    def _delay_to_gang(self, held: Reservation, entry: Entry) -> float:
        forecast, ran = self.state.estimator.forecast(entry.job), entry.ran(self.state.now)
        outstays = forecast.mean_remaining(ran, held.wait + self.horizon) - forecast.mean_remaining(ran, held.wait)
        # A gang has nearly always waited longer than the job. Counted in full, that would make every reservation firm.
        weight = size_weight(held.entry, self.large) * math.sqrt(self._urgency(held.entry))
        return len(held.entry.request_class.keys) * weight * outstays

    def _delay_to_queue(self, held: Reservation, entry: Entry) -> float:
        weight = size_weight(entry, self.large) * self._urgency(entry)
        return self._waiting(entry.request_class.queue, held.cluster) * weight * (held.wait + self._turn(held.entry))

    def _turn(self, gang: Entry) -> float:
        """How long it is expected to run, up to an hour."""
        state = self.state
        notes = state.notes(gang)
        if "turn" not in notes:
            notes["turn"] = state.estimator.forecast(gang.job).mean_remaining(gang.ran(state.now), HOUR)
        return notes["turn"]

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

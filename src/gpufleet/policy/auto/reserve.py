"""Reservations that are kept when keeping them saves more waiting than it causes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from annotated_types import Ge, Gt

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import DAY, HOUR
from gpufleet.policy.auto.ageing import urgency
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.features.preemption import MakeRoom
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.plugin import ReservedNodes
from gpufleet.scheduler.preemption.reservation import Reservation, earliest_fit, roughly_ends_in
from gpufleet.scheduler.preemption.shortlist import SEARCH_INTERVAL, has_many_nodes, shortlist
from gpufleet.scheduler.stages import ReservationStage
from gpufleet.scheduler.view import NodesByCluster, SchedulerView


@dataclass
class WeighedReservations(ReservationStage):
    """Holds nodes for a waiting gang, and lets another job onto them only if that is the lesser delay.

    Going first, the job delays the gang's class by as long as it is expected to outstay the reservation, up
    to `horizon` seconds. Going second, its own class waits for the reservation and for the gang. Each delay
    counts once for every job in the class, and more as they age, so every reservation ends up firm.

    A gang is a job of `gang` GPUs or more and twice the other's size. It is not protected from jobs that
    could be stopped for it later. After `patience` seconds of waiting, any job is protected from all.

    A job of at most `gang` GPUs is easy to place elsewhere and pins a node if it is not. So its own delay
    counts for half, and it also avoids the nodes that the next gang of that class would need.
    """

    uses_estimates = True

    gang: Annotated[int, Ge(1)] = 8
    patience: Annotated[float, Ge(0)] = DAY
    horizon: Annotated[float, Gt(0)] = DAY

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._overdue: Entry | None = None
        self._reservations: dict[Entry, Reservation | None] = {}
        self._stand_until = -math.inf

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self._reservations = {}

    def before_queue(self, queue: WaitQueue) -> None:
        """Reservations are worked out anew for each walk, but on a large fleet they stand for a while."""
        self._overdue, now = None, self.state.now
        if now >= self._stand_until:
            self._reservations, self._stand_until = {}, now + SEARCH_INTERVAL
        elif self._reservations:
            self._reservations = {gang: held for gang, held in self._reservations.items() if has_many_nodes(gang)}

    def on_blocked(self, entry: Entry) -> None:
        if self._overdue is None and self.state.now - entry.since >= self.patience and self._cannot_rent(entry):
            self._overdue = entry

    def reserved_against(self, entry: Entry) -> ReservedNodes | None:
        holder = self._gang_beside(entry) or self._overdue
        if holder is None:
            return None
        room = self.state.find(MakeRoom)
        if room and room.may_stop_later(entry) and self.state.now - holder.since < self.patience:
            return None
        small, closed = entry.shape.whole_gpus <= self.gang, NodesByCluster()
        for held in self._held_for(holder, next_too=small):
            if self._delay_to_gang(held, entry) > self._delay_to_job(held, entry) * (0.5 if small else 1.0):
                closed[held.cluster] = closed.get(held.cluster, 0) | held.closed_to(entry)
        return ReservedNodes(closed, Reason(Cause.RESERVED, other=holder.job.id)) if closed else None

    def _held_for(self, holder: Entry, next_too: bool) -> Iterator[Reservation]:
        after = holder.request_class.after(holder.key) if next_too else None
        held = None
        for gang in (holder, after[-1]) if after else (holder,):
            if gang not in self._reservations:
                self._reservations[gang] = earliest_fit(
                    gang, partial(roughly_ends_in, self.state), shortlist(gang), held
                )
            held = self._reservations[gang]
            if held is None:
                return
            yield held

    def _gang_beside(self, entry: Entry) -> Entry | None:
        """The first waiting gang, even one that stands behind this job: small jobs nearly always rank first."""
        least, priority = max(self.gang, 2 * entry.shape.whole_gpus), entry.job.priority
        for _, _, _, other in entry.request_class.queue.heads:
            if (
                other.shape.whole_gpus >= least
                and other.job.priority >= priority
                and self._as_entitled(other, entry)
                and self._cannot_rent(other)
            ):
                return other
        return None

    def _cannot_rent(self, entry: Entry) -> bool:
        """GPUs held idle for a job that could rent would only send others to the cloud in its place."""
        bursting = self.state.find(Bursting)
        return not bursting or not bursting.may_rent(entry)

    def _as_entitled(self, gang: Entry, entry: Entry) -> bool:
        standing = entry.request_class.queue.standing
        return not standing or (standing(gang) <= standing(entry) and not self.state.ledger.quotas.over_limit(gang.job))

    def _delay_to_gang(self, held: Reservation, entry: Entry) -> float:
        forecast, ran = self.state.estimator.forecast(entry.job), entry.ran(self.state.now)
        outstays = forecast.mean_remaining(ran, held.wait + self.horizon) - forecast.mean_remaining(ran, held.wait)
        return self._weight(held.entry) * outstays

    def _delay_to_job(self, held: Reservation, entry: Entry) -> float:
        state, gang = self.state, held.entry
        notes = state.notes(gang)
        if "turn" not in notes:
            notes["turn"] = state.estimator.forecast(gang.job).mean_remaining(gang.ran(state.now), HOUR)
        return self._weight(entry) * (held.wait + notes["turn"])

    def _weight(self, entry: Entry) -> float:
        return len(entry.request_class.keys) * urgency(
            self.state.now - entry.since, early=6 * HOUR, ceiling=10, late=4 * DAY
        )

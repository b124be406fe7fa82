"""When and where waiting jobs are expected to fit, and how many others wait with them."""

import math
from typing import Final

from gpufleet.ledger.nodes import ClusterState
from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.units import HOUR
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.placement.node_victims import nodes_of
from gpufleet.scheduler.preemption.reservation import Reservation, earliest_fit, roughly_ends_in
from gpufleet.scheduler.preemption.shortlist import SEARCH_INTERVAL, has_many_nodes, shortlist
from gpufleet.scheduler.view import SchedulerView

_END_QUANTILE: Final = 0.85  # a gang waits for the last of many jobs, which ends later than their medians say


class QueueOutlook:
    """Answers are worked out anew for each walk, but on a large fleet a reservation stands for a while."""

    def __init__(self, state: SchedulerView) -> None:
        self._state = state
        self._reservations: dict[Entry, Reservation | None] = {}
        self._last_held: dict[Entry, Reservation] = {}  # on a large fleet, where a search sees only some nodes
        self._stand_until = -math.inf
        self._waiting_for: dict[ClusterState, int] = {}

    def begin_walk(self) -> None:
        self._waiting_for.clear()
        if self._state.now >= self._stand_until:
            self._reservations, self._stand_until = {}, self._state.now + SEARCH_INTERVAL
        elif self._reservations:
            self._reservations = {gang: held for gang, held in self._reservations.items() if has_many_nodes(gang)}

    def forget(self, entry: Entry) -> None:
        self._last_held.pop(entry, None)

    def forget_all(self) -> None:
        self._reservations, self._last_held = {}, {}

    def reservation(self, gang: Entry) -> Reservation | None:
        if gang not in self._reservations:
            among = shortlist(gang)
            if last := self._last_held.get(gang):  # or nodes that have half drained would be given up
                among = among | {last.cluster: among.get(last.cluster, 0) | nodes_of(last.sets)}
            held = self._reservations[gang] = earliest_fit(gang, self._ends_in, among)
            if held and has_many_nodes(gang):
                self._last_held[gang] = held
        return self._reservations[gang]

    def _ends_in(self, task: TaskAllocation) -> float:
        return roughly_ends_in(self._state, task, _END_QUANTILE)

    def may_reserve(self, gang: Entry, against: Entry) -> bool:
        standing = against.request_class.queue.standing
        return (
            gang.job.priority >= against.job.priority
            and (not standing or standing(gang) <= standing(against))
            and self.must_wait(gang)
        )

    def must_wait(self, entry: Entry) -> bool:
        """For nodes. GPUs held idle for a job that could rent would only send others to the cloud in its place."""
        bursting = self._state.find(Bursting)
        return not (bursting and bursting.may_rent(entry)) and not self._state.placer.limit_reached(entry)

    def turn(self, gang: Entry) -> float:
        """How long it is expected to run, up to an hour."""
        state = self._state
        notes = state.notes(gang)
        if "turn" not in notes:
            notes["turn"] = state.estimator.forecast(gang.job).mean_remaining(gang.ran(state.now), HOUR)
        return notes["turn"]

    def waiting(self, queue: WaitQueue, cluster: ClusterState) -> int:
        """How many jobs could use GPUs of this cluster."""
        if cluster not in self._waiting_for:
            heads = self._state.placer.under_limits([key[3] for key in queue.heads if cluster in key[3].shape.options])
            self._waiting_for[cluster] = sum([len(head.request_class.keys) for head in heads])
        return self._waiting_for[cluster]

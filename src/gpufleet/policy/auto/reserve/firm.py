"""The reservations that bound every job's wait, since small delays could otherwise add up for ever."""

import math

from gpufleet.model.units import HOUR, MINUTE
from gpufleet.policy.auto.reserve.outlook import QueueOutlook
from gpufleet.scheduler.jobs.queue import Entry, Key, WaitQueue
from gpufleet.scheduler.preemption.reservation import Reservation
from gpufleet.scheduler.view import SchedulerView

_DRAIN_AFTER = HOUR
_SHORT_DRAIN = 10 * MINUTE
_OVERDUE = 8.0  # times the delay that a firm reservation would cause
_CLASSES_IN_A_LOOK = 50


class FirmReservations:
    """Two kinds of job have a reservation that holds against all later jobs.

    One is a wide job, of over half a cluster, which never starts by chance: after an hour, or later if its nodes are
    slow to drain. The other has waited `patience` seconds, and eight times the delay that it would cause.
    """

    def __init__(self, state: SchedulerView, outlook: QueueOutlook, patience: float) -> None:
        self._state, self._outlook, self._patience = state, outlook, patience
        self._looked_for_overdue = False  # in this walk
        self._looked_up_to: dict[WaitQueue, int] = {}
        self._overdue: dict[WaitQueue, Entry] = {}
        self._keeps_order_until: dict[WaitQueue, float] = {}
        self._smallest_cluster = _fewest_gpus(state)

    def begin_walk(self) -> None:
        self._looked_for_overdue = False

    def forget(self, entry: Entry) -> None:
        if self._overdue:
            self._overdue = {queue: other for queue, other in self._overdue.items() if other is not entry}

    def forget_all(self) -> None:
        self._overdue, self._smallest_cluster = {}, _fewest_gpus(self._state)

    def on_finish(self, entry: Entry) -> None:
        """The jobs that a wide job held up get as long as it took, or a batch of wide jobs would shut them out."""
        if _is_wide(entry):
            self._keeps_order_until[entry.request_class.queue] = self._state.now + entry.progress

    def against(self, entry: Entry) -> Reservation | None:
        overdue = self.overdue_in(entry.request_class.queue)
        if overdue and overdue.serial < entry.serial and self._outlook.may_reserve(overdue, entry):
            return self._outlook.reservation(overdue)
        return self._for_a_wide_job(entry)

    def overdue_in(self, queue: WaitQueue) -> Entry | None:
        """A job that has waited far longer than the others would for it. That stands once they begin to queue."""
        if queue not in self._overdue and not self._looked_for_overdue:
            self._looked_for_overdue = True
            for _, _, _, head in self._next_heads(queue):
                if self._is_overdue(head):
                    self._overdue[queue] = head
                    break
        return self._overdue.get(queue)

    def _next_heads(self, queue: WaitQueue) -> list[Key]:
        """Of a queue with very many classes, each walk looks at the next few."""
        first = self._looked_up_to.get(queue, 0)
        if first >= len(queue.heads):
            first = 0
        self._looked_up_to[queue] = first + _CLASSES_IN_A_LOOK
        return queue.heads[first : first + _CLASSES_IN_A_LOOK]

    def _is_overdue(self, entry: Entry) -> bool:
        outlook, waited = self._outlook, self._state.now - entry.since
        if waited < self._patience or not entry.shape.options or not outlook.must_wait(entry):
            return False
        own, turn = entry.request_class, outlook.turn(entry)
        others = max(outlook.waiting(own.queue, cluster) for cluster in entry.shape.options) - len(own.keys)
        worth = waited / _OVERDUE / max(1, others)
        return worth >= turn and (held := outlook.reservation(entry)) is not None and worth >= held.wait + turn

    def _for_a_wide_job(self, entry: Entry) -> Reservation | None:
        too_few = max(entry.shape.whole_gpus, self._smallest_cluster // 2)
        for _, _, _, gang in entry.request_class.queue.heads:
            if (
                gang.shape.whole_gpus > too_few
                and (waited := self._state.now - gang.since) >= _DRAIN_AFTER
                and _is_wide(gang)
                and self._outlook.may_reserve(gang, entry)
                and (held := self._outlook.reservation(gang))
                # The GPU time left idle grows with the drain, and so does the number of jobs that it holds up.
                and waited >= held.wait**2 / _SHORT_DRAIN
                and (gang.serial < entry.serial or self._passes_earlier_jobs(held))
            ):
                return held
        return None

    def _passes_earlier_jobs(self, held: Reservation) -> bool:
        """If that will not take long. In an overloaded queue, a wide job would otherwise wait for the whole backlog."""
        return (
            self._state.now >= self._keeps_order_until.get(held.entry.request_class.queue, -math.inf)
            and held.wait + self._outlook.turn(held.entry) < _DRAIN_AFTER
        )


def _fewest_gpus(state: SchedulerView) -> int:
    return min([cluster.gpus for cluster in state.ledger.clusters.values()], default=0)


def _is_wide(entry: Entry) -> bool:
    return all(2 * entry.shape.whole_gpus > cluster.gpus for cluster in entry.shape.options)

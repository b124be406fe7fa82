"""Counts jobs against their queues, and keeps them within the limits."""

from collections.abc import Sequence

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.reason import Reason
from gpufleet.scheduler.features.base import Feature
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.placement.weighted_limits import nodes_over_limit, weights_for


class QuotaEnforcer(Feature):
    """Rented GPUs count against no quota."""

    def check_limits(self, entry: Entry) -> Reason | None:
        return self.state.ledger.quotas.over_limit(entry.job)

    def on_nominate(self, entry: Entry) -> None:
        self.state.ledger.quotas.set_charged(entry.job, True)

    def on_start(self, entry: Entry) -> None:
        if entry.allocation.tasks and entry.state is RUNNING:
            self.state.ledger.quotas.set_charged(entry.job, True)

    def on_stop_failed(self, entry: Entry) -> None:
        self.on_start(entry)

    def on_revoke(self, entry: Entry) -> None:
        self.state.ledger.quotas.set_charged(entry.job, False)
        self.queues.retry_all()  # quotas span the fleet, so what a team gives back in one cluster matters in all


class QuotaWeigher(Feature):
    """Tells the quotas what each job's GPUs count as. It comes after the features that have other limits."""

    def check_limits(self, entry: Entry) -> Reason | None:
        """A job is at its limit also if that closes some types to it, and the others have no room."""
        ledger = self.state.ledger
        if not nodes_over_limit(entry, ledger) or self.placer.offer(entry):
            return None
        reasons = (ledger.quotas.over_limit(entry.job, weight=each) for each in weights_for(entry.shape, ledger))
        return next(filter(None, reasons))

    def on_arrive(self, entry: Entry) -> None:
        self._weigh(entry)

    def on_update(self, entry: Entry) -> None:
        self._weigh(entry)

    def on_nominate(self, entry: Entry) -> None:
        self._weigh(entry)
        if entry.attempt:  # a move to a lighter type leaves room under its team's limit
            self.queues.retry_all()

    def on_start(self, entry: Entry) -> None:
        self._weigh(entry)

    def on_revoke(self, entry: Entry) -> None:
        self._weigh(entry)

    def on_end(self, entry: Entry) -> None:
        self.state.ledger.quotas.set_weight(entry.job.id, 1.0)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        for entry in self.state.entries.values():
            self._weigh(entry)

    def _weigh(self, entry: Entry) -> None:
        ledger, held = self.state.ledger, entry.nomination or entry.allocation
        weight = ledger.quotas.weights.of(held, ledger.nodes) if held.tasks else weights_for(entry.shape, ledger)[0]
        ledger.quotas.set_weight(entry.job.id, weight)

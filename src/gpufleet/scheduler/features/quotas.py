"""Counts jobs against their queues, keeps them within the limits, and orders teams."""

from typing import Any

from gpufleet.model.reason import Reason
from gpufleet.scheduler.features.base import Feature
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.stages import FairShare
from gpufleet.scheduler.view import SchedulerView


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


class TeamOrder:
    """Jobs within their quota go first; then higher priorities; then the teams that fair share favours."""

    def __init__(self, state: SchedulerView, share: FairShare | None) -> None:
        self._quotas, self._share = state.ledger.quotas, share

    def __call__(self, entry: Entry) -> tuple[Any, ...]:
        borrows = bool(self._quotas.queues) and self._quotas.would_borrow(entry.job)
        return borrows, -entry.job.priority, self._share.standing(entry) if self._share else ()

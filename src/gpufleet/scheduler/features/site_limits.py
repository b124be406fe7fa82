"""Keeps jobs within the limits of a Slurm site's QOS and associations, under every policy."""

import math
from collections.abc import Sequence

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.allocation import Allocation
from gpufleet.model.reason import Reason
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import RUNNING


class SiteLimitEnforcer(Feature):
    """As with quotas, a job counts from when it is given nodes until it is told to stop. Rented GPUs do not count."""

    def __init__(self, parts: SchedulerParts) -> None:
        super().__init__(parts)
        self._retry_at = math.inf

    def check_limits(self, entry: Entry) -> Reason | None:
        limits, now = self.state.ledger.sites.of(entry.job), self.state.now
        if not limits or not (reason := limits.over_limit(entry.job, now)):
            return None
        if limits.eases_with_time(entry.job):
            period = limits.site.settings.calc_period
            self._retry_at = min(self._retry_at, (now // period + 1) * period)
        return reason

    def on_nominate(self, entry: Entry) -> None:
        if entry.nomination:
            self._charge(entry, entry.nomination, self.state.now)

    def on_start(self, entry: Entry) -> None:
        if entry.state is RUNNING:
            self._charge(entry, entry.allocation, entry.since)

    def on_stop_failed(self, entry: Entry) -> None:
        self.on_start(entry)

    def on_update(self, entry: Entry) -> None:
        if entry.state is RUNNING:
            self.on_revoke(entry)
            self.on_start(entry)

    def on_revoke(self, entry: Entry) -> None:
        for limits in self.state.ledger.sites.by_cluster.values():
            if limits.release(entry.job.id):
                self.queues.retry(entry.request_class.queue)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        """A cluster may have been given rules while jobs ran there."""
        sites = self.state.ledger.sites
        for entry in self.state.entries.values():
            if (limits := sites.of(entry.job)) and entry.job.id not in limits.charges:
                self.on_start(entry)
                self.on_nominate(entry)

    def before_scheduling(self) -> None:
        if self._retry_at <= self.state.now:
            self._retry_at = math.inf
            self.queues.retry_all()

    def next_wake(self) -> float:
        return self._retry_at

    def _charge(self, entry: Entry, allocation: Allocation, since: float) -> None:
        if allocation.tasks and (limits := self.state.ledger.sites.of(entry.job)):
            limits.charge(entry.job, {task.node for task in allocation.tasks}, since)

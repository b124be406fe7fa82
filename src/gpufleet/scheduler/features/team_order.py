"""Orders the teams in each queue."""

import math
from collections.abc import Sequence
from typing import Any

from gpufleet.ledger.nodes import NodeState
from gpufleet.scheduler.features.base import Feature, SchedulerParts
from gpufleet.scheduler.jobs.queue import Entry, SortKey, WaitQueue
from gpufleet.scheduler.jobs.standings import HeadsByStanding
from gpufleet.scheduler.stages import FairShare


class TeamOrder(Feature):
    """Jobs within their quota go first; then higher priorities; then the teams that fair share favours."""

    def __init__(self, parts: SchedulerParts, share: FairShare | None) -> None:
        super().__init__(parts)
        self._share = share
        self._heads: dict[WaitQueue, HeadsByStanding] = {}

    def standing(self, entry: Entry) -> tuple[Any, ...]:
        quotas = self.state.ledger.quotas
        borrows = bool(quotas.queues) and quotas.would_borrow(entry.job)
        return borrows, -entry.job.priority, self._share.standing(entry) if self._share else ()

    def heads_in_order(self, queue: WaitQueue) -> list[SortKey]:
        """The sort key of each class's first job. Only those that may have changed are worked out again."""
        if queue not in self._heads:
            self._heads[queue] = HeadsByStanding(queue)
        heads = self._heads[queue]
        for request_class in heads.take_stale(self.state.now):
            first = request_class.keys[0][-1]
            heads.place(
                request_class, self._teams_of(first), self._share.changes_at(first) if self._share else math.inf
            )
        return heads.rows

    def may_have_moved(self, entry: Entry) -> bool:
        """Whether its standing may have changed since `heads_in_order`."""
        heads = self._heads.get(entry.request_class.queue)
        return heads is None or heads.is_stale(entry.request_class)

    def forget(self) -> None:
        self._heads.clear()

    def on_queued(self, entry: Entry) -> None:
        if heads := self._heads.get(entry.request_class.queue):
            heads.class_changed(entry.request_class)

    def on_update(self, entry: Entry) -> None:
        self.forget()

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        self.forget()

    def on_nominate(self, entry: Entry) -> None:
        self._teams_changed(entry)

    def on_start(self, entry: Entry) -> None:
        self._teams_changed(entry)

    def on_revoke(self, entry: Entry) -> None:
        self._teams_changed(entry)

    def on_stop_failed(self, entry: Entry) -> None:
        self._teams_changed(entry)

    def on_leave(self, entry: Entry) -> None:
        self._teams_changed(entry)

    def on_end(self, entry: Entry) -> None:
        self._teams_changed(entry)

    def _teams_changed(self, entry: Entry) -> None:
        for team in self._teams_of(entry):
            for heads in self._heads.values():
                heads.team_changed(team)

    def _teams_of(self, entry: Entry) -> list[str]:
        """Whose use the job's standing depends on: the top of its owner's tree, and its own team for the quota."""
        quotas = self.state.ledger.quotas
        top = quotas.path(entry.job.owner)[0].name
        return [top, entry.job.team] if quotas.queues else [top]

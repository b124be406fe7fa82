"""Slurm's two schedulers: the main one at each event, and backfill every `bf_interval`."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from gpufleet.model.reason import Cause, Reason
from gpufleet.model.slurm import SlurmSettings
from gpufleet.policy.methods.slurm.backfill import BackfillCycle, TryStart, may_hold_nodes
from gpufleet.policy.methods.slurm.site import SiteFinder
from gpufleet.scheduler.features.timed_walks import TimedTraversal
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.plugin import ReservedNodes
from gpufleet.scheduler.stages import BLOCKED, PASSED_OVER, Outcome
from gpufleet.scheduler.view import NodesByCluster, SchedulerView


@dataclass
class MainAndBackfill(TimedTraversal):
    """The main scheduler stops in each partition at the first job that does not fit. Backfill then goes past it.

    Slurm runs both by the clock. Here they run on the same ticks, but only after something has changed.
    """

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._site_of = SiteFinder(state)
        self._reserved: ReservedNodes | None = None
        self._owed: dict[WaitQueue, tuple[float, float]] = {}  # when its next backfill and its next full walk are due

    def reserved_against(self, entry: Entry) -> ReservedNodes | None:
        return self._reserved

    def walk(self, queue: WaitQueue, try_start: Callable[[Entry], Outcome]) -> Entry | None:
        def try_away_from(entry: Entry, reserved: ReservedNodes | None) -> Outcome:
            self._reserved = reserved
            outcome = try_start(entry)
            self._reserved = None
            return outcome

        now, settings = self.state.now, self._site_of(queue.heads[0][-1].job).site.settings
        # A live pass comes a little after the time that it was asked for.
        owed_backfill, owed_full_walk = self._owed.pop(queue, (math.inf, math.inf))
        next_backfill = min(owed_backfill, _tick(now, settings.bf_interval if settings.backfill else -1))
        next_full_walk = min(owed_full_walk, _tick(now, settings.sched_interval))
        depth: int | None = settings.default_queue_depth + 1
        if next_full_walk <= now or next_full_walk == next_backfill == math.inf:
            depth = None
        elif settings.sched_interval < 0:
            depth = 0

        jobs = queue.all_in_order() if depth is None else list(islice(queue.in_order(queue.classes), depth))
        blockers = self._schedule_in_order(jobs, settings, try_away_from)
        fitting = self._classes_with_room(queue, blockers, try_away_from)
        if fitting and next_backfill <= now:
            cycle = BackfillCycle(self.state, settings, self._site_of)
            has_more = cycle.run(queue.all_in_order(), fitting, try_away_from)
            next_backfill = now + settings.bf_interval if has_more else math.inf
        if fitting:
            self._owed[queue] = next_backfill, next_full_walk if len(jobs) == depth else math.inf
            self.walk_again_at[queue] = min(self._owed[queue])
        return None

    def _schedule_in_order(self, jobs: list[Entry], settings: SlurmSettings, try_start: TryStart) -> dict[str, Entry]:
        """Returns the job that holds up each partition. No later job of any partition gets that one's nodes."""
        blockers, closed, seen = dict[str, Entry](), NodesByCluster(), Counter[str]()
        reserved = None
        for entry in jobs:
            partition = self._site_of(entry.job).rules.of(entry.job).partition
            seen[partition.name] += 1
            if partition.name in blockers or 0 < settings.partition_job_depth < seen[partition.name]:
                continue
            if try_start(entry, reserved) in (BLOCKED, PASSED_OVER) and may_hold_nodes(self.state, settings, entry):
                blockers[partition.name] = entry
                for cluster in entry.shape.options:
                    closed[cluster] = closed.get(cluster, 0) | cluster.by_label.get(partition.label, cluster.all)
                reserved = ReservedNodes(closed, Reason(Cause.RESERVED, other=entry.job.id))
        return blockers

    def _classes_with_room(
        self, queue: WaitQueue, blockers: dict[str, Entry], try_start: TryStart
    ) -> set[RequestClass]:
        """Try each class with every node closed to it, which starts nothing and gives it its reason for waiting."""
        fitting = set()
        for head in [key[-1] for key in queue.heads]:
            partition = self._site_of(head.job).rules.of(head.job).partition
            ahead = blockers.get(partition.name) or queue.heads[0][-1]
            reserved = ReservedNodes(head.shape.options, Reason(Cause.RESERVED, other=ahead.job.id))
            if head.state is WAITING and try_start(head, reserved) is PASSED_OVER:
                fitting.add(head.request_class)
        return fitting


def _tick(now: float, interval: int) -> float:
    """The first multiple of the interval from now on. An interval of -1 has none."""
    return math.ceil(now / interval) * interval if interval > 0 else math.inf

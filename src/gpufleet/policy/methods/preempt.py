"""Preemption by rank, which makes shortest-first into SRTF, and Tiresias's order."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt

from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU
from gpufleet.policy.plan import Plan
from gpufleet.policy.queue import Entry
from gpufleet.policy.stage import MakeRoom, Order
from gpufleet.policy.victims import find_victims

_SLACK = 1e-3  # GPU-seconds: a job that is woken at a threshold counts as past it


@dataclass
class Outranked(MakeRoom):
    """Stop jobs that would stand behind the waiting one, those furthest behind first."""

    def plan(self, entry: Entry) -> Plan | None:
        order, priority = self.state.stages.order, entry.job.priority
        rank = order.rank(entry)

        def harm(victim: Entry) -> float:
            theirs = order.rank(victim)
            if (-victim.job.priority, theirs) <= (-priority, rank):
                return math.inf
            return 1 / (1 + theirs)

        eviction = find_victims(self.state, entry, harm)
        if eviction is None:
            return None
        reason = Reason(Cause.OUTRANKED, other=entry.job.id)
        return Plan(dict.fromkeys(eviction.victims, reason), {entry: eviction.placement})


@dataclass
class AttainedService(Order):
    """Tiresias (Gu et al., NSDI 2019): a job drops a level each time its GPU-seconds pass one of `thresholds`."""

    thresholds: tuple[Annotated[float, Gt(0)], ...] = (3200.0,)

    def __post_init__(self) -> None:
        self.thresholds = tuple(sorted(self.thresholds))

    def rank(self, entry: Entry) -> float:
        return self._level(entry)

    def review_at(self, entry: Entry) -> float:
        level, gpus = self._level(entry), entry.job.request.gpus / GPU
        if not entry.placement or not gpus or level == len(self.thresholds):
            return math.inf
        return entry.working_from + self.thresholds[level] / gpus - entry.progress

    def _level(self, entry: Entry) -> int:
        return bisect_right(self.thresholds, entry.ran(self.state.now) * entry.job.request.gpus / GPU + _SLACK)

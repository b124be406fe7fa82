"""Preemption by rank, which makes shortest-first into SRTF, and Tiresias's order."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt

from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU
from gpufleet.scheduler.features.preemption import MakeRoom
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.preemption.victims import find_victims, guaranteed_among, harm_by_right
from gpufleet.scheduler.stages import Order
from gpufleet.scheduler.view import NodesByCluster

_SLACK = 1e-3  # GPU-seconds: a job that is woken at a threshold counts as past it


@dataclass
class PreemptByRank(MakeRoom):
    """Stop jobs of lower priority, borrowers of a team's quota, and jobs that rank behind, the furthest first."""

    def plan(self, entry: Entry, avoid: NodesByCluster) -> PreemptionPlan | None:
        order, quotas = self.state.find(Order), self.state.ledger.quotas
        assert order
        rank, spared = order.rank(entry), set[Entry]()

        def harm(victim: Entry) -> float:
            claim = quotas.right_to_stop(entry.job, victim.job)
            if claim is None or victim in spared:
                return math.inf
            theirs = order.rank(victim)
            if claim is Cause.OUTRANKED:
                return 1 / (1 + theirs) if theirs > rank else math.inf
            return harm_by_right(entry, victim) / (1 + theirs)

        while eviction := find_victims(self.state, entry, harm, avoid):
            if not (guaranteed := guaranteed_among(self.state, entry, eviction.victims)):
                causes = {victim: quotas.right_to_stop(entry.job, victim.job) for victim in eviction.victims}
                leaving = {each: Reason(cause or Cause.OUTRANKED, other=entry.job.id) for each, cause in causes.items()}
                return PreemptionPlan(leaving, {entry: eviction.allocation})
            spared.update(guaranteed)
        return None


@dataclass
class AttainedService(Order):
    """Tiresias (Gu et al., NSDI 2019): a job drops a level each time its GPU-seconds pass one of `thresholds`."""

    thresholds: tuple[Annotated[float, Gt(0)], ...] = (3200.0,)

    def __post_init__(self) -> None:
        self.thresholds = tuple(sorted(self.thresholds))
        self._redone: dict[Entry, float] = {}  # lost work was service too, or two jobs would stop each other for ever

    def on_leave(self, entry: Entry) -> None:
        if entry.job.periodic and entry.attempt:
            self._redone[entry] = self._attained(entry) - entry.progress

    def on_end(self, entry: Entry) -> None:
        self._redone.pop(entry, None)

    def rank(self, entry: Entry) -> float:
        return self._level(entry)

    def review_at(self, entry: Entry) -> float:
        level, gpus = self._level(entry), entry.job.request.gpus / GPU
        if not entry.attempt or not entry.allocation.tasks or not gpus or level == len(self.thresholds):
            return math.inf
        return entry.attempt.time_of(self.thresholds[level] / gpus - self._redone.get(entry, 0.0))

    def _level(self, entry: Entry) -> int:
        return bisect_right(self.thresholds, self._attained(entry) * entry.job.request.gpus / GPU + _SLACK)

    def _attained(self, entry: Entry) -> float:
        return entry.ran(self.state.now) + self._redone.get(entry, 0.0)

"""Preemption by rank, which makes shortest-first into SRTF, and Tiresias's order."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from annotated_types import Gt

from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.preemption.rights import ABOVE_ALL, Tier, from_lowest_tiers, harm_by_right, tier_of
from gpufleet.scheduler.preemption.stage import MakeRoom
from gpufleet.scheduler.preemption.victims import find_victims, guaranteed_among
from gpufleet.scheduler.stages import Order
from gpufleet.scheduler.view import NodesByCluster

_SLACK = 1e-3  # GPU-seconds: a job that is woken at a threshold counts as past it
_BY_RIGHT = 1e-12  # makes any stop by right cheaper than one by rank
_RANK_TIE = 1e-6


@dataclass
class PreemptByRank(MakeRoom):
    """Stop jobs of lower priority, borrowers of a team's quota, and jobs that rank behind, the furthest first.

    Like the methods that it serves, it does not ask how much work a stop loses.
    """

    def plan(self, entry: Entry, avoid: NodesByCluster) -> PreemptionPlan | None:
        if self.has_rights(entry):
            return from_lowest_tiers(self.state, entry, partial(self._plan, entry, avoid))
        return self._plan(entry, avoid, ABOVE_ALL)

    def _plan(self, entry: Entry, avoid: NodesByCluster, ceiling: Tier) -> PreemptionPlan | None:
        order, quotas = self.state.find(Order), self.state.ledger.quotas
        assert order
        rank, spared, has_rights = order.rank(entry), set[Entry](), self.has_rights(entry)

        def harm(victim: Entry) -> float:
            claim = quotas.right_to_stop(entry.job, victim.job)
            if claim is None or victim in spared or (has_rights and tier_of(self.state, entry, victim) >= ceiling):
                return math.inf
            theirs: float = order.rank(victim)
            if claim is Cause.OUTRANKED:
                return 1 / (1 + theirs) if theirs > rank else math.inf
            return _BY_RIGHT * (harm_by_right(entry, victim) + _RANK_TIE / (1 + theirs))

        while eviction := find_victims(self.state, entry, harm, avoid, exact=has_rights):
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

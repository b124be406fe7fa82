"""What it would cost to move or stop each running job, for one job that waits."""

import math
from collections.abc import Callable
from typing import Final, Protocol

from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.model.allocation import Allocation
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import MINUTE
from gpufleet.policy.auto.saves import next_save
from gpufleet.scheduler.features.type_choice import GpuTypeStage
from gpufleet.scheduler.jobs.gpu_types import OnOneType, gpu_types_of
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.preemption.rights import RIGHTS, Tier, tier_of, was_spared
from gpufleet.scheduler.preemption.victims import Eviction
from gpufleet.scheduler.view import Offer, SchedulerView

# Harms. A stop also costs the fraction that the waiting job's rank is of the victim's.
_MOVE: Final = 0.05
_EACH_GPU: Final = 0.001
_STOP: Final = 0.2
_LAST_RESORT: Final = 1000.0  # times the harm of a stop by rank, for a job that may find victims by right
LOSS_SCALE: Final = 10 * MINUTE  # of lost work, which adds 1 to a harm, or doubles one by right


class RoomStage(Protocol):
    """What searches and plans read of `CheapestPreemption`."""

    state: SchedulerView
    margin: float
    gain: float
    max_restarts: int
    stop_until: int
    rest: float
    max_at_once: int
    moves: bool
    lost_work: float

    @property
    def rank(self) -> Callable[[Entry], float]: ...

    def has_rights(self, entry: Entry) -> bool: ...

    def harm_by_right(self, entry: Entry, victim: Entry) -> float: ...


class RoomSearch:
    """The harm of each running job, as seen by one waiting job.

    That has a `ceiling` if it may have rights. It is `scattered` if enough GPUs are idle, so that moves alone may do.
    """

    def __init__(self, stage: RoomStage, entry: Entry, ceiling: Tier | None, scattered: bool) -> None:
        self._ceiling, self._scattered = ceiling, scattered
        self.spared: set[Entry] = set()
        self._stage, self._state, self._entry = stage, stage.state, entry
        self._rank, self._types = stage.rank, stage.state.find(GpuTypeStage)
        self._margin, self._stop_until = stage.margin, stage.stop_until
        self._harms: dict[Entry, float] = {}
        self._destinations: dict[JobShape, dict[ClusterState, NodeSet]] = {}

    def harm(self, victim: Entry) -> float:
        if self.spared and victim in self.spared:
            return math.inf
        harm = self._harms.get(victim)
        if harm is None:
            harm = self._harms[victim] = self._harm_of_move_or_stop(victim)
        return harm

    def _harm_of_move_or_stop(self, victim: Entry) -> float:
        harm = self.harm_of_stop(victim)
        if harm > _MOVE and (self._scattered or harm < math.inf) and self._could_move(victim):
            return min(harm, _MOVE + _EACH_GPU * victim.shape.whole_gpus + self._harm_of_loss(victim))
        return harm

    def harm_of_stop(self, victim: Entry) -> float:
        claim = self._state.ledger.quotas.right_to_stop(self._entry.job, victim.job)
        if claim is None or (self._ceiling and tier_of(self._state, self._entry, victim) >= self._ceiling):
            return math.inf
        if claim is not Cause.OUTRANKED:
            return _STOP * self._stage.harm_by_right(self._entry, victim)
        if self._types and not self._types.allows_stop(self._entry, victim):
            return math.inf
        mine: float = self._entry.key[1]
        theirs = self._rank(victim)
        margin, own = self._margin, self._entry.shape.gpus
        if self._entry.attempts and victim.shape.gpus > own > 0:
            # Or a small job that was stopped to spare a large one would stop that in turn, for being smaller.
            margin *= math.sqrt(victim.shape.gpus / own)
        outranked = theirs > margin * mine and victim.attempts <= self._stop_until
        if not outranked or not self._rested(victim) or was_spared(victim, self._entry):
            return math.inf
        return (_STOP + mine / theirs + self._harm_of_loss(victim)) * (_LAST_RESORT if self._ceiling else 1.0)

    def _harm_of_loss(self, victim: Entry) -> float:
        """Of the work that it would lose now, or of waiting until it has saved."""
        if not victim.job.periodic:
            return 0.0
        now = self._state.now
        return min(victim.lost_by_stop(now), (next_save(victim, now) - now) / self._stage.lost_work) / LOSS_SCALE

    def with_moves(self, eviction: Eviction) -> dict[Entry, Allocation]:
        """The waiting job's place, and a new one for each victim that fits elsewhere."""
        state, starts = self._state, {self._entry: eviction.allocation}
        movers = [victim for victim in eviction.victims if victim.state is RUNNING and self._stage.moves]
        movers = [victim for victim in movers if victim.job.checkpointable]
        free = sum(victim.shape.whole_gpus for victim in eviction.victims) - self._entry.shape.whole_gpus
        movers = [
            each for each in movers if any(each.shape.whole_gpus <= c.idle + max(free, 0) for c in each.shape.options)
        ]
        if not movers:
            return starts
        movers.sort(key=lambda victim: (self.harm_of_stop(victim) < math.inf, -victim.shape.gpus))
        with state.ledger.trial():
            for victim in eviction.victims:
                state.ledger.release(victim.allocation)
            state.ledger.book(eviction.allocation)
            for victim in movers:
                if offer := self._elsewhere(victim):
                    starts[victim] = offer[1]
                    state.ledger.book(offer[1])
        return starts

    def _elsewhere(self, victim: Entry) -> Offer | None:
        """Only a job that might be stopped instead is moved to another type of GPU."""
        if not victim.shape.by_type or self.harm_of_stop(victim) < math.inf:
            return self._state.placer.offer(victim)
        with OnOneType(victim, self._on_its_type(victim)):
            return self._state.placer.offer(victim)

    def _on_its_type(self, victim: Entry) -> JobShape:
        shape = victim.shape
        return shape.by_type.get(min(gpu_types_of(victim.allocation, self._state.ledger), default=""), shape)

    def reason(self, victim: Entry, moved: bool) -> Reason:
        claim = self._state.ledger.quotas.right_to_stop(self._entry.job, victim.job)
        by_right = claim in RIGHTS
        return Reason(claim if claim and (by_right or not moved) else Cause.MAKING_ROOM, other=self._entry.job.id)

    def _rested(self, victim: Entry) -> bool:
        stage = self._stage
        return victim.attempts <= stage.max_restarts and (
            victim.attempts == 1 or self._state.now - victim.since >= stage.rest
        )

    def _could_move(self, victim: Entry) -> bool:
        """A quick guess at whether it fits off its own node. `with_moves` finds out."""
        shape, state = self._on_its_type(victim) if victim.shape.by_type else victim.shape, self._state
        if shape not in self._destinations:
            self._destinations[shape] = {
                cluster: room
                for cluster, nodes in shape.options.items()
                if self._stage.moves
                and shape.whole_gpus <= cluster.idle
                and (room := self._room(victim, cluster, nodes))
            }
        destinations = self._destinations[shape]
        if not destinations or victim.job.priority > self._entry.job.priority or not self._rested(victim):
            return False
        if not victim.job.checkpointable:
            return False
        own = state.ledger.nodes[victim.allocation.tasks[0].node]
        return len(destinations) > 1 or destinations.get(own.cluster, 0) != own.bit

    def _room(self, victim: Entry, cluster: ClusterState, nodes: NodeSet) -> NodeSet:
        shape = victim.shape
        if shape.simple and shape.count == 1 and shape.whole_gpus < len(cluster.by_idle):
            return nodes & cluster.candidates(shape.largest.task or shape.largest.part(shape.whole_gpus))
        return nodes if self._state.placer.fit(victim, cluster, nodes) else 0

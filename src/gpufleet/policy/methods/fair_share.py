"""Fair share by recent use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Gt

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.units import DAY, GPU, HOUR
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.stages import FairShare
from gpufleet.scheduler.view import SchedulerView

_ROUNDING = 1.0  # seconds


@dataclass(slots=True)
class _Usage:
    gpu_hours: float = 0.0
    gpus: float = 0.0  # held now
    as_of: float = 0.0


@dataclass
class RecentUse(FairShare):
    """Teams that have used least, for their weight, go first. Use fades by half every `half_life` seconds.

    The GPUs that a team holds count as if it kept them for one more half-life, or whoever is ahead would take
    all that come free at once. In a tree of teams, the parents are compared first. Teams whose use differs by
    less than the factor `tolerance` may stand level. The one that holds least then goes first.
    A GPU counts as much as the fleet's weight for its type.
    """

    saved_as = "fair-share"

    half_life: Annotated[float, Gt(0)] = DAY
    tolerance: Annotated[float, Gt(1)] = 1.25

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._usage: dict[str, _Usage] = {}
        self._queues = state.ledger.quotas.queues

    def standing(self, entry: Entry) -> tuple[float, ...]:
        standing: list[float] = []
        for queue in self.state.ledger.quotas.path(entry.job.owner):
            usage = self._until_now(queue.name)
            standing += self._level(usage, queue.weight), usage.gpus / queue.weight
        return tuple(standing)

    def changes_at(self, entry: Entry) -> float:
        path = self.state.ledger.quotas.path(entry.job.owner)
        return self.state.now + min([self._stays_level_for(self._until_now(each.name), each.weight) for each in path])

    def on_start(self, entry: Entry) -> None:
        self._hold(entry, 1)

    def on_leave(self, entry: Entry) -> None:
        self._hold(entry, -1)

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        if self._queues is not self.state.ledger.quotas.queues:
            self._recount()

    def save(self) -> dict[str, Any]:
        return {name: [usage.gpu_hours, usage.gpus, usage.as_of] for name, usage in self._usage.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        """The jobs that ran then are taken to have run until now."""
        self._usage = {name: _Usage(*usage) for name, usage in saved.items()}
        self._recount()

    def _recount(self) -> None:
        self._queues = self.state.ledger.quotas.queues
        for name in self._usage:
            self._until_now(name).gpus = 0.0
        for entry in self.state.entries.values():
            if entry.attempt:
                self._hold(entry, 1)

    def _hold(self, entry: Entry, sign: int) -> None:
        ledger, gpus = self.state.ledger, entry.job.request.gpus
        if weights := ledger.quotas.weights:
            gpus = round(gpus * weights.of(entry.allocation, ledger.nodes))
        for queue in ledger.quotas.path(entry.job.owner):
            usage = self._until_now(queue.name)
            usage.gpus = max(0, round(usage.gpus * GPU) + sign * gpus) / GPU

    def _until_now(self, name: str) -> _Usage:
        now = self.state.now
        usage = self._usage.get(name) or self._usage.setdefault(name, _Usage(as_of=now))
        if usage.as_of < now:
            kept = 0.5 ** ((now - usage.as_of) / self.half_life)
            usage.gpu_hours, usage.as_of = usage.gpu_hours * kept + self._steady(usage) * (1 - kept), now
        return usage

    def _level(self, usage: _Usage, weight: float) -> int:
        expected = (usage.gpu_hours + self._steady(usage)) / 2 / weight
        return math.floor(math.log1p(expected) / math.log(self.tolerance))

    def _stays_level_for(self, usage: _Usage, weight: float) -> float:
        """Seconds until its use, on the way to where it settles, reaches the edge of its level."""
        steady = self._steady(usage)
        edge = self._level(usage, weight) + (usage.gpu_hours < steady)
        gap_now, gap_at_edge = usage.gpu_hours - steady, 2 * (weight * (self.tolerance**edge - 1) - steady)
        if gap_now * gap_at_edge <= 0:
            return math.inf
        return self.half_life * math.log2(gap_now / gap_at_edge) - _ROUNDING

    def _steady(self, usage: _Usage) -> float:
        """Where its use settles if it holds as much for ever."""
        return usage.gpus * self.half_life / math.log(2) / HOUR

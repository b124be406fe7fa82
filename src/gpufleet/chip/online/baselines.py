"""The ways of sharing a GPU that MAX-SM is compared with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gpufleet.chip.model.bandwidth import striped_reach
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.model.placement import packed, striped
from gpufleet.chip.online.control import Counters, PartitionPlan
from gpufleet.chip.static.split import even_chiplets, even_split
from gpufleet.chip.static.steady import TURN_SECONDS
from gpufleet.model.arrays import Ints
from gpufleet.model.errors import InputError


@dataclass
class TimeSlicing:
    """The whole GPU to each in turn."""

    gpu: Gpu
    turn: int = -1

    def decide(self, counters: Mapping[str, Counters]) -> PartitionPlan:
        self.turn = (self.turn + 1) % len(counters)
        counts = [self.gpu.sms * (index == self.turn) for index in range(len(counters))]
        return _plan(counters, striped(self.gpu, counts), TURN_SECONDS)


@dataclass
class EvenSplit:
    """An equal part of every chiplet to each."""

    gpu: Gpu

    def decide(self, counters: Mapping[str, Counters]) -> PartitionPlan:
        return _plan(counters, striped(self.gpu, even_split(_floors(counters), self.gpu.sms, 1)))


@dataclass
class WholeChiplets:
    """Chiplets of its own to each, as evenly as they go."""

    gpu: Gpu

    def decide(self, counters: Mapping[str, Counters]) -> PartitionPlan:
        counts = even_chiplets(self.gpu, _floors(counters))
        if counts is None:
            raise InputError(f"{self.gpu.name} has too few chiplets for {len(counters)} workloads. Share SMs instead.")
        return _plan(counters, packed(self.gpu, counts))


@dataclass
class Fixed:
    """A split that was chosen beforehand, by workload and chiplet."""

    sms: Ints

    def decide(self, counters: Mapping[str, Counters]) -> PartitionPlan:
        return _plan(counters, self.sms)


@dataclass
class CdSearch:
    """After Zhao, Wang and Eeckhout (ICS 2018): classify on an even split, then search.

    Each memory-bound workload gives SMs to the compute-bound ones step by step, and takes the last step back once it
    has slowed. A mix of one class stays on the even split.
    """

    gpu: Gpu
    step: int
    memory_bound_above: float = 1.0
    """The share of the bandwidth that a workload would ask for if all the SMs ran it."""
    tolerance: float = 0.05
    window: float = 4e-3
    _sms: dict[str, int] = field(default_factory=dict)
    _first_rate: dict[str, float] = field(default_factory=dict)
    _takers: list[str] = field(default_factory=list)
    _last_taker: dict[str, str] = field(default_factory=dict)

    def decide(self, counters: Mapping[str, Counters]) -> PartitionPlan:
        if list(counters) != list(self._sms):
            self._sms = dict(zip(counters, even_split(_floors(counters), self.gpu.sms, 1).tolist(), strict=True))
            self._first_rate, self._takers, self._last_taker = {}, [], {}
            return self._current(self.window)
        if not self._takers:
            self._classify(counters)
        for name in list(self._first_rate):
            self._search(name, counters[name])
        return self._current(self.window if self._first_rate else math.inf)

    def _classify(self, counters: Mapping[str, Counters]) -> None:
        supply = self.memory_bound_above * striped_reach(self.gpu) / self.gpu.sms
        self._takers = [name for name, each in counters.items() if each.traffic <= supply * each.progress.sum()]
        if self._takers:
            self._first_rate = {name: _rate(each) for name, each in counters.items() if name not in self._takers}

    def _search(self, name: str, counters: Counters) -> None:
        slowed = name in self._last_taker and _rate(counters) < (1 - self.tolerance) * self._first_rate[name]
        if slowed:
            self._move(self._last_taker[name], name)
        if slowed or self._sms[name] - self.step < counters.floor:
            del self._first_rate[name]
        else:
            self._last_taker[name] = min(self._takers, key=self._sms.__getitem__)
            self._move(name, self._last_taker[name])

    def _move(self, giver: str, taker: str) -> None:
        self._sms[giver] -= self.step
        self._sms[taker] += self.step

    def _current(self, seconds: float) -> PartitionPlan:
        return _plan(self._sms, striped(self.gpu, list(self._sms.values())), seconds)


def _floors(counters: Mapping[str, Counters]) -> Ints:
    return np.array([each.floor for each in counters.values()])


def _rate(counters: Counters) -> float:
    return float(counters.progress.sum() / counters.seconds) if counters.seconds else 0.0


def _plan(names: Mapping[str, object], sms: Ints, seconds: float = math.inf) -> PartitionPlan:
    return PartitionPlan(dict(zip(names, sms, strict=True)), seconds)

"""How much of what a node has left is likely to go unused, in GPUs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.units import GPU, UNLIMITED
from gpufleet.policy.fragmentation import Fragmentation, FreeResources
from gpufleet.scheduler.jobs.shape import JobShape

# Chosen together by a search on Alibaba's four pod lists, with other seeds than the reported ones.
_NEXT_JOB = 0.5  # on what the very next job could not use, which is FGD's measure
_STRANDED = 2.5  # on GPUs that lack the CPUs or memory to be used
_LEAN = 0.78  # jobs that need this share of the mean CPUs and memory for a GPU are still easy to find
_SOFTNESS = 0.18
_GIVE_UP = 0.008  # the chance, for each job that arrives, that a part-used GPU is never filled further
_SPREAD = 0.04  # on the root of the GPUs left, which prefers one full and one empty node to two half-full
_SCARCITY = 0.25  # on GPUs of a type that some jobs insist on

_REMEMBERED = 50_000


class Waste:
    """A potential: placing a job where it rises least keeps the most GPU usable for the mix."""

    def __init__(self, mix: Mapping[JobShape, float], nodes: Iterable[NodeState]) -> None:
        total = sum(share for shape, share in mix.items() if shape.gpus)
        mix = {shape: share / total for shape, share in mix.items() if shape.gpus}
        gpus = sum(shape.gpus * share for shape, share in mix.items()) / GPU or 1.0
        self._unusable_next = Fragmentation(mix)
        self._unfilled = _unfilled_parts(mix)
        self._pressure = _type_pressure(mix, nodes, gpus)
        self._cpus = _LEAN * sum(shape.request.cpus * share for shape, share in mix.items()) / gpus
        self._memory = _LEAN * sum(shape.request.memory * share for shape, share in mix.items()) / gpus
        self._known: dict[FreeResources, float] = {}

    def __call__(self, left: FreeResources) -> float:
        waste = self._known.get(left)
        if waste is None:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            gpus = left.gpus / GPU
            unfilled = sum([self._unfilled[part] for part in left.parts])
            waste = self._known[left] = (
                unfilled
                + _NEXT_JOB * self._unusable_next(left)
                + _STRANDED * self._stranded(max(gpus - unfilled, 0.0), left)
                + _SPREAD * math.sqrt(gpus)
                - _SCARCITY * self._pressure.get(left.kind.gpu_type, 0.0) * gpus
            )
        return waste

    def _stranded(self, gpus: float, left: FreeResources) -> float:
        """The GPUs beyond those that the CPUs and memory can serve, with the corner rounded off."""
        served = left.cpus / self._cpus if self._cpus else UNLIMITED
        if self._memory:
            served = min(served, left.memory / self._memory)
        short = gpus - served
        return (short + math.sqrt(short * short + _SOFTNESS**2 * gpus)) / 2 if served < 1e6 else 0.0


def _unfilled_parts(mix: Mapping[JobShape, float]) -> list[float]:
    """For each amount left on a GPU, what stays unused in the end if only shares that improve it are accepted."""
    shares: dict[int, float] = {}
    for shape, chance in mix.items():
        if shape.largest.task and shape.largest.task.share < GPU:
            shares[shape.largest.task.share] = shares.get(shape.largest.task.share, 0.0) + chance
    unfilled = [part / GPU for part in range(GPU)]
    for part in range(min(shares, default=GPU), GPU):
        expected, rate = _GIVE_UP * part / GPU, _GIVE_UP
        for after, chance in sorted([(unfilled[part - share], p) for share, p in shares.items() if share <= part]):
            if after * rate >= expected:
                break
            expected, rate = expected + chance * after, rate + chance
        unfilled[part] = expected / rate
    return unfilled


def _type_pressure(mix: Mapping[JobShape, float], nodes: Iterable[NodeState], mean_gpus: float) -> dict[str, float]:
    """For each GPU type, how much of it the jobs that name it would take on a full fleet, up to all."""
    picky = {shape: share for shape, share in mix.items() if shape.request.gpu_types}
    supply: Counter[str] = Counter()
    for node in nodes if picky else ():
        supply[node.gpu_type] += node.size
    pressure: dict[str, float] = {}
    for shape, share in picky.items():
        wanted = {gpu_type_key(name) for name in shape.request.gpu_types}
        types = [name for name in supply if gpu_type_key(name) in wanted]
        demand = share * shape.gpus / GPU / mean_gpus * supply.total()
        for name in types:
            pressure[name] = min(1.0, pressure.get(name, 0.0) + demand / (sum(supply[each] for each in types) or 1))
    return pressure

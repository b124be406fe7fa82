"""How much of a node's free GPU the jobs of a mix could use."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from gpufleet.model.allocation import TaskRequest
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.shape import JobShape


class NodeType(NamedTuple):
    """What never changes about a node."""

    gpus: int
    gpu_type: str


class FreeResources(NamedTuple):
    """What a node has left. `parts` is what remains of each partly used GPU, in ascending order."""

    kind: NodeType
    idle: int
    parts: tuple[int, ...]
    cpus: int
    memory: int

    @property
    def gpus(self) -> int:
        return self.idle * GPU + sum(self.parts)

    def after(self, task: TaskRequest) -> list[tuple[int, "FreeResources"]]:
        """Each different way to take the task: how much was left on the GPU that it takes, and what remains."""
        kind, idle, parts, cpus, memory = self
        gpus, share = task.gpus, task.share
        cpus, memory = cpus - task.cpus, memory - task.memory
        if cpus < 0 or memory < 0:
            return []
        if share == GPU:
            return [(GPU, FreeResources(kind, idle - gpus, parts, cpus, memory))] if gpus <= idle else []
        ways = []
        for index, part in enumerate(parts):
            if part >= share and (not index or part != parts[index - 1]):
                others = parts[:index] + parts[index + 1 :]
                rest = tuple(sorted((*others, part - share))) if part > share else others
                ways.append((part, FreeResources(kind, idle, rest, cpus, memory)))
        if idle:
            ways.append((GPU, FreeResources(kind, idle - 1, tuple(sorted((*parts, GPU - share))), cpus, memory)))
        return ways


def task_on(shape: JobShape, kind: NodeType) -> TaskRequest | None:
    """The largest task that such a job would put on such a node. None if it needs no GPU, or cannot use these."""
    group = shape.largest
    if not shape.gpus or not kind.gpus:
        return None
    if group.gpu_types and group.gpu_types.isdisjoint(map(gpu_type_key, kind.gpu_type.split("|"))):
        return None
    return group.task or group.part(min(group.whole_gpus, kind.gpus))


class Fragmentation:
    """The free GPUs of a node that the next job, drawn from a mix, could not use.

    That is all of them if the job does not fit or needs none, and else the parts too small for it. FGD
    and MCG-Sched both use this measure: for whole GPUs it is r times the share of jobs larger than r.
    """

    def __init__(self, mix: Mapping[JobShape, float], counts_memory: bool = True) -> None:
        self._mix, self._counts_memory = mix, counts_memory
        self._fits: dict[NodeType, _Fits] = {}

    def __call__(self, left: FreeResources) -> float:
        kind, idle, parts, cpus, memory = left
        fits = self._fits.get(kind)
        if fits is None:
            fits = self._fits[kind] = _Fits(self._mix, kind, self._counts_memory)
        by_idle, by_share = fits.within(cpus, memory)
        unusable = idle * GPU * (1 - by_idle[idle])
        for part in parts:
            unusable += part * (1 - by_share[bisect_right(fits.shares, part)])
        return unusable / GPU


class _Fits:
    """For one kind of node, the share of the mix that fits, tabulated as it is asked for."""

    def __init__(self, mix: Mapping[JobShape, float], kind: NodeType, counts_memory: bool) -> None:
        self._size = kind.gpus
        self._tasks = [
            (task if counts_memory else replace(task, memory=0), weight)
            for shape, weight in mix.items()
            if (task := task_on(shape, kind)) and task.gpus <= kind.gpus
        ]
        self.shares = sorted({task.share for task, _ in self._tasks})
        self._share_index = {share: index + 1 for index, share in enumerate(self.shares)}
        self._cpus = sorted({task.cpus for task, _ in self._tasks})
        self._memory = sorted({task.memory for task, _ in self._tasks})
        self._tables: dict[tuple[int, int], tuple[list[float], list[float]]] = {}

    def within(self, cpus: int, memory: int) -> tuple[list[float], list[float]]:
        """The share that fits each number of idle GPUs, and that fits a part as large as each of `shares`."""
        key = bisect_right(self._cpus, cpus), bisect_right(self._memory, memory)
        if key not in self._tables:
            by_gpus, by_share = [0.0] * (self._size + 1), [0.0] * (len(self.shares) + 1)
            for task, weight in self._tasks:
                if task.cpus <= cpus and task.memory <= memory:
                    by_gpus[task.gpus] += weight
                    by_share[self._share_index[task.share]] += weight
            self._tables[key] = list(accumulate(by_gpus)), list(accumulate(by_share))
        return self._tables[key]

"""How loaded the owned GPUs are, and when they are expected to have room for a job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpufleet.ledger.nodes import ClusterState, NodeState
from gpufleet.model.units import GPU, HOUR, UNLIMITED
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.view import SchedulerView

_SOON = HOUR
_EARLY = 0.05  # the quantile of estimates: of many jobs, the first to end does so well before its median


@dataclass(frozen=True)
class Load:
    """Shares of all owned GPUs, but for `cpus`."""

    gpus: float
    cpus: float
    waiting: float
    ending_soon: float

    @property
    def level(self) -> float:
        """About 1 when the fleet is just full."""
        return max(self.gpus, self.cpus) + self.waiting - self.ending_soon


class LoadMonitor:
    """Keeps for each GPU the time at which it is expected to be free."""

    def __init__(self, state: SchedulerView) -> None:
        self._state = state
        self._free_at: dict[ClusterState, np.ndarray] = {}
        self._ends: dict[Entry, float] = {}
        self.follow(state.ledger.nodes)

    def follow(self, nodes: Sequence[NodeState]) -> None:
        """These nodes were added or removed. A GPU that is not there is never free."""
        for cluster in {node.cluster for node in nodes}:
            old = self._free_at.get(cluster, np.zeros((0, 0)))
            widest = max([old.shape[1], *[node.size for node in nodes if node.cluster is cluster]])
            self._free_at[cluster] = np.full((len(cluster.nodes), widest), math.inf)
            self._free_at[cluster][: old.shape[0], : old.shape[1]] = old
        for node in nodes:
            self._free_at[node.cluster][node.index, : node.size] = math.inf if node.removed else 0.0

    def note(self, entry: Entry) -> None:
        """The job has started on owned GPUs, or its estimate is out of date."""
        self._ends[entry] = end = self._state.now + self._state.time_left(entry, _EARLY)
        self._mark(entry, end)

    def drop(self, entry: Entry) -> None:
        if self._ends.pop(entry, None) is not None:
            self._mark(entry, 0.0)

    def read(self) -> Load:
        state = self._state
        for entry in [entry for entry, end in self._ends.items() if end <= state.now]:
            self.note(entry)
        gpus = (
            sum(cluster.gpus for cluster in state.ledger.clusters.values()) * GPU or 1
        )  # a live fleet may have none yet
        limited = [node for node in state.ledger.named.values() if node.spec.cpus < UNLIMITED]
        return Load(
            gpus=sum(cluster.held for cluster in state.ledger.clusters.values()) / gpus,
            cpus=1 - sum(node.cpus for node in limited) / sum(node.spec.cpus for node in limited) if limited else 0.0,
            waiting=sum(entry.job.request.gpus for entry in state.entries.values() if entry.state is WAITING) / gpus,
            ending_soon=sum(e.job.request.gpus for e, end in self._ends.items() if end < state.now + _SOON) / gpus,
        )

    def empty_in(self, node: NodeState) -> float:
        free_at = self._free_at[node.cluster][node.index, : node.size]
        return max(0.0, float(free_at.max(initial=0.0)) - self._state.now)

    def soonest_start(self, entry: Entry) -> float:
        """Seconds until enough GPUs may be free together, were no other job to take them. 0 if it cannot tell."""
        shape, soonest = entry.shape, math.inf
        for cluster in shape.options:
            free_at = self._free_at[cluster]
            gpus = min(shape.largest.task.gpus if shape.largest.task else shape.whole_gpus, free_at.shape[1])
            if not gpus:
                return 0.0
            # Each further `gpus` of a node make room for one more task.
            rooms = np.sort(free_at, axis=1)[:, gpus - 1 :: gpus].ravel()
            tasks = min(-(-shape.whole_gpus // gpus) or 1, len(rooms))
            soonest = min(soonest, np.partition(rooms, tasks - 1)[tasks - 1])
        return max(0.0, float(soonest) - self._state.now) if soonest < math.inf else 0.0

    def _mark(self, entry: Entry, time: float) -> None:
        for task in entry.allocation.tasks:
            node = self._state.ledger.nodes[task.node]
            gpus = self._free_at[node.cluster][node.index]
            for device in () if node.removed else task.devices:
                gpus[device] = time

"""When the GPUs that a waiting job could use come free."""

from collections.abc import Hashable, Sequence
from itertools import cycle

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.starts.backlog import Ahead
from gpufleet.scheduler.starts.scenarios import SCENARIOS, some_of, times_left
from gpufleet.scheduler.view import NodesByCluster, SchedulerView

_NODES_READ = _JOBS_TIMED = 32  # of a larger set, so many stand for the rest

_Held = tuple[list[float], int, int]
"""For how long in each scenario, on which node, and how many GPUs."""

Release = tuple[float, int, int]
"""In how many seconds, on which node, and how many GPUs. Amounts here are thousandths of a GPU."""


class Supply:
    """Some nodes, each of which stands for `weight` alike, and their releases in each scenario."""

    def __init__(
        self, sizes: list[int], held: list[_Held], weight: float = 1.0, nodes: Sequence[NodeState] = ()
    ) -> None:
        self._sizes, self._free, self._weight, self._nodes = sizes, sizes.copy(), weight, nodes
        for _, node, gpus in held:
            self._free[node] -= gpus
        self._releases = [
            sorted([(times[scenario], node, gpus) for times, node, gpus in held]) for scenario in range(SCENARIOS)
        ]

    def first_release(self, scenario: int) -> float:
        releases = self._releases[scenario]
        return releases[0][0] if releases else 0.0

    def time_to_fit(self, shape: JobShape) -> list[float]:
        """In each scenario, until enough nodes have room for the job's tasks, if nothing else starts."""
        if not (task := shape.largest.spec.gpus) or not self._sizes:
            return [0.0] * SCENARIOS
        pieces, parts = [min(task, size) or task for size in self._sizes], self._parts_for(shape)
        return [self._time_to_fit(shape.gpus, pieces, parts, releases) for releases in self._releases]

    def _time_to_fit(self, needed: int, pieces: list[int], parts: list[Hashable], releases: list[Release]) -> float:
        free, weight, time = self._free.copy(), self._weight, 0.0
        missing = dict.fromkeys(parts, float(needed))
        for gpus, piece, part in zip(free, pieces, parts, strict=True):
            missing[part] -= weight * (max(0, gpus) // piece) * piece
        if min(missing.values()) <= 0:
            return 0.0
        for after, node, gpus in releases:
            piece, before = pieces[node], max(0, free[node])
            free[node] += gpus
            if gained := weight * (max(0, free[node]) // piece - before // piece) * piece:
                # The nodes that this one stands for are taken to come free evenly since the last release.
                time = after if weight == 1 else time + (after - time) * min(1.0, missing[parts[node]] / gained)
                missing[parts[node]] -= gained
                if missing[parts[node]] <= 0:
                    break
        return time

    def _parts_for(self, shape: JobShape) -> list[Hashable]:
        """For each node, the cluster or domain within which the whole job must lie. A sample is too thin to tell."""
        spec, nodes = shape.largest.spec, self._nodes
        if not nodes or self._weight != 1:
            return [None] * len(self._sizes)
        if not spec.topology_required:
            return [node.cluster for node in nodes]
        domains = {cluster: cluster.domains(spec.topology) for cluster in shape.options}
        return [next((each for each in domains.get(node.cluster, ()) if each.nodes & node.bit), node) for node in nodes]

    def time_to_pass(self, gpus: int, ahead: Ahead, scenario: int) -> float:
        """Until the jobs ahead have started, and left room for so many GPUs.

        That is when either enough has been freed for them all, or what was freed has done their work.
        """
        free, time, work = self._weight * sum(self._free), 0.0, ahead.work[scenario]
        for after, _, freed in self._releases[scenario]:
            working = free if free * ahead.jobs >= ahead.gpus else 0.0  # too few GPUs for one of them stand idle
            if free >= ahead.gpus + gpus or (free >= gpus and working * (after - time) >= work):
                break
            work -= working * (after - time)
            free, time = free + self._weight * freed, after
        return time if free >= ahead.gpus + gpus else time + max(0.0, work) / max(free, 1.0)


def supply_of_nodes(state: SchedulerView, options: NodesByCluster, now: float) -> Supply:
    nodes: list[NodeState] = [node for cluster, some in options.items() for node in cluster.members(some) if node.up]
    read = some_of(nodes, _NODES_READ)
    jobs = list({task.job: None for node in read for task in node.tasks})
    timed = some_of(jobs, _JOBS_TIMED) if len(read) < len(nodes) else jobs
    times = dict(zip(jobs, cycle([times_left(state, state.entries[job], now) for job in timed])))
    held = [
        (times[task.job], index, task.share * len(task.devices))
        for index, node in enumerate(read)
        for task in node.tasks
    ]
    return Supply([node.size * GPU for node in read], held, len(nodes) / len(read) if read else 1.0, read)


def supply_of_jobs(state: SchedulerView, running: list[Entry], now: float) -> Supply:
    """For a job that waits for a limit, which these jobs fill, and not for nodes. All their GPUs are as one node."""
    read = some_of(running, _JOBS_TIMED)
    held = [(times_left(state, entry, now), 0, entry.shape.gpus * len(running) // len(read)) for entry in read]
    return Supply([sum([gpus for _, _, gpus in held])], held)

"""The one search for victims. It disturbs nobody unless the waiting job is then certain to fit."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Final

from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.model.allocation import Allocation, TaskAllocation
from gpufleet.scheduler.jobs.gpu_types import OnOneType
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.jobs.states import MOVING, RUNNING, STOPPING
from gpufleet.scheduler.placement.node_victims import nodes_of
from gpufleet.scheduler.placement.victim_sets import cheapest_victim_sets
from gpufleet.scheduler.preemption.clearable import ClearableNodes
from gpufleet.scheduler.preemption.rights import RIGHTS
from gpufleet.scheduler.view import NodesByCluster, SchedulerView

Harm = Callable[[Entry], float]
"""What stopping a running job would cost. Infinite if it must be left alone."""

Candidates = dict[ClusterState, list[Entry]]
"""All the jobs that might be victims, the likeliest first."""

_NODES_FOR_EACH_TASK: Final = 3
_NO_BOUND: Final = 2**30


@dataclass(slots=True)
class Eviction:
    """With `victims` gone, all from one cluster, the job fits at `allocation`."""

    victims: list[Entry]
    allocation: Allocation


def find_victims(
    state: SchedulerView,
    entry: Entry,
    harm: Harm,
    avoid: NodesByCluster,
    among: NodesByCluster | None = None,
    exact: bool = False,
    candidates: Candidates | None = None,
) -> Eviction | None:
    """The least harmful way found to start `entry`. See `may_stop` for who can be a victim.

    With `among`, only those nodes are looked at. With `exact`, every set of a node's few tasks is weighed. With
    `candidates`, only those jobs' nodes are looked at, and unless it is `exact` only the first few that would do.
    """
    prices = _Prices(state, entry, harm)
    if not entry.shape.by_type:
        return _find(state, entry, prices, avoid, among, exact, candidates)
    found: list[tuple[float, Eviction]] = []
    for shape in entry.shape.by_type.values():
        nodes = {cluster: each & shape.options.get(cluster, 0) for cluster, each in (among or {}).items()}
        with OnOneType(entry, shape):
            if eviction := _find(state, entry, prices, avoid, nodes, exact, candidates):
                found.append((sum(map(prices.of_job, eviction.victims)), eviction))
    return min(found, key=itemgetter(0))[1] if found else None


def _find(
    state: SchedulerView,
    entry: Entry,
    prices: "_Prices",
    avoid: NodesByCluster,
    among: NodesByCluster | None,
    exact: bool,
    candidates: Candidates | None,
) -> Eviction | None:
    ways: list[tuple[float, list[Entry], ClusterState, NodeSet]] = []
    for cluster, nodes in (among or entry.shape.options).items():
        nodes &= ~avoid.get(cluster, 0)
        if not among:
            jobs = state.preemptible[cluster] if candidates is None else candidates.get(cluster, ())
            enough = _NO_BOUND if candidates is None or exact else _enough_nodes(entry.shape, cluster)
            nodes = _worth_a_look(state, ClearableNodes(entry.shape, cluster, nodes), jobs, prices, enough)
        for domain in entry.shape.network_domains(cluster, nodes):
            if sets := cheapest_victim_sets(entry.shape, cluster, domain, prices.of_task, sum, exact):
                victims = [state.entries[job] for job in dict.fromkeys([t.job for each in sets for t in each.victims])]
                ways.append((sum(map(prices.of_job, victims)), victims, cluster, nodes_of(sets)))
    # The cheapest way fails only for want of links, or if a job's groups cannot be placed as they were counted.
    for _, victims, cluster, nodes in sorted(ways, key=itemgetter(0)):
        if eviction := _verify(state, entry, victims, cluster, nodes, prices, avoid):
            return eviction
    return None


def may_stop(state: SchedulerView, entry: Entry, victim: Entry) -> bool:
    """Only a right of priority or quota takes more work from a job than it agreed to lose."""
    if victim.state is not RUNNING or victim.since >= state.now:
        return False
    if victim.agrees_to_stop(state.now):
        return True
    job, other = entry.job, victim.job
    stoppable = other.checkpointable or job.preempts_by_class(other)
    return stoppable and state.ledger.quotas.right_to_stop(job, other) in RIGHTS


def guaranteed_among(state: SchedulerView, entry: Entry, victims: list[Entry]) -> list[Entry]:
    """The victims that are within their quotas once the others have been stopped."""
    jobs = state.ledger.quotas.guaranteed_among(entry.job, [victim.job for victim in victims])
    return [state.entries[job.id] for job in jobs]


def _worth_a_look(
    state: SchedulerView, clearable: ClearableNodes, jobs: Iterable[Entry], prices: "_Prices", enough: int
) -> NodeSet:
    nodes = state.ledger.nodes
    for other in jobs:
        if prices.of_job(other) < math.inf:
            for task in other.allocation.tasks:
                clearable.free(nodes[task.node], task)
            # What it costs to stop a periodic job depends on its last save, which the order does not show.
            if clearable.with_full_room >= enough and not other.job.periodic:
                break
    return clearable.nodes


def _enough_nodes(shape: JobShape, cluster: ClusterState) -> int:
    """To choose well among. With CPUs, memory, mixed GPUs or links to find, GPUs alone do not say that one will do."""
    request = shape.request
    if request.cpus or request.memory or cluster.mixed or (request.network and cluster.links):
        return _NO_BOUND
    return _NODES_FOR_EACH_TASK * (shape.tasks_in(cluster) + 1)


def _verify(
    state: SchedulerView,
    entry: Entry,
    victims: list[Entry],
    cluster: ClusterState,
    nodes: NodeSet,
    prices: "_Prices",
    avoid: NodesByCluster,
) -> Eviction | None:
    """Place the job for real with the victims gone, then spare each one that it can do without."""
    ledger, fit = state.ledger, state.placer.fit
    with ledger.trial():
        for victim in victims:
            ledger.release(victim.allocation)
        allocation = fit(entry, cluster, nodes)
        if allocation is None:
            return None
        needed = victims.copy()
        for victim in sorted(victims, key=prices.of_job, reverse=True) if len(victims) > 1 else ():
            ledger.book(victim.allocation)
            if elsewhere := fit(entry, cluster, entry.shape.options[cluster] & ~avoid.get(cluster, 0)):
                allocation = elsewhere
                needed.remove(victim)
            else:
                ledger.release(victim.allocation)
    return Eviction(needed, allocation)


class _Prices:
    def __init__(self, state: SchedulerView, entry: Entry, harm: Harm) -> None:
        self._state, self._entry, self._harm = state, entry, harm
        self._wanted = max(entry.shape.whole_gpus, 1)
        self._known: dict[Entry, float] = {}

    def of_job(self, victim: Entry) -> float:
        price = self._known.get(victim)
        if price is None:
            if may_stop(self._state, self._entry, victim):
                price = self._harm(victim)
            else:
                price = 0.0 if victim.state is STOPPING or victim.state is MOVING else math.inf
            self._known[victim] = price
        return price

    def of_task(self, task: TaskAllocation) -> float:
        """A gang's harm is spread over as many of its nodes as the waiting job could use."""
        victim = self._state.entries[task.job]
        if victim.nomination and (not victim.attempt or task in victim.nomination.tasks):
            return math.inf
        price, tasks = self.of_job(victim), len(victim.allocation.tasks)
        if tasks > 1 and task.devices:
            price /= max(1.0, min(tasks, self._wanted / len(task.devices)))
        return price

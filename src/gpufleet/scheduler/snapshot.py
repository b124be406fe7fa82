"""A second scheduler in the state of the first, on which a job can be tried.

Taking a `Snapshot` copies little more than references, so the pass is hardly held up. All the rest may
run on another thread.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from gpufleet.model.allocation import Allocation, Tasks
from gpufleet.model.events import (
    Adopted,
    CloudChanged,
    Event,
    HostsChanged,
    LinkChanged,
    NodeChanged,
    OverheadChanged,
)
from gpufleet.model.job import Request
from gpufleet.scheduler.features.sharing import GpuSharing
from gpufleet.scheduler.jobs.states import RUNNING
from gpufleet.scheduler.scheduler import Scheduler


class Snapshot:
    """A scheduler's jobs and what it has learned. Plans that are under way are taken to have been carried out."""

    def __init__(self, scheduler: Scheduler, now: float) -> None:
        state, ledger = scheduler.state, scheduler.state.ledger
        self.now = now = max(now, state.now)
        state.estimator.advance(now)  # no pass may have run for hours
        self._fleet, self._learned, self._estimator = ledger.fleet(), scheduler.save(), state.estimator.copy()
        self._stages, self._options, self._profiles = scheduler.stages, scheduler.options, scheduler.profiles
        self._demand, self._bills = state.demand.counts.copy(), ledger.accounts.bills.copy()
        self._speeds = state.speeds
        self._clouds_down = [*ledger.accounts.down]
        self._hosts = {name: cluster.occupancy.hosts for name, cluster in ledger.clusters.items()}
        self._links_down = {name: cluster.links.down for name, cluster in ledger.clusters.items() if cluster.links}
        self._nodes = [
            (node.number, node.up, node.overhead)
            for cluster in ledger.clusters.values()
            for node in cluster.nodes
            if not node.removed
        ]
        sharing = state.find(GpuSharing)
        self._shares = sharing.shares() if sharing else {}
        # Tuples, since this is the one part that grows with the queue.
        self._jobs = []
        for entry in state.entries.values():
            if entry.state is RUNNING:
                assert entry.attempt
                held, attempt = entry.allocation, entry.attempt
                rental = held.rental and replace(held.rental)
                # The second scheduler begins every attempt at full speed, so what was lost to less is taken off.
                progress = attempt.resumed_from - attempt.lost_to_contention(now)
                since = entry.since
                if entry.job.reports_saves and attempt.saved_at > since:  # its saves go on from the last one
                    since = attempt.saved_at - (state.restart_cost if attempt.number else 0.0)
                    progress = entry.ran(now) - (now - attempt.saved_at) * attempt.type_speed
                self._jobs.append((entry.job, held.tasks, held.wiring, rental, since, attempt.number, progress))
            elif held_for := entry.nomination:
                self._jobs.append(
                    (entry.job, held_for.tasks, held_for.wiring, None, now, entry.attempts, entry.ran(now))
                )
            else:
                since = now if entry.attempt else entry.since
                self._jobs.append((entry.job, (), None, None, since, entry.attempts, entry.ran(now)))

    def scheduler(self) -> Scheduler:
        """A new scheduler in this state, which has not run a pass yet and learns nothing."""
        stages = self._stages.fresh(self._estimator.copy())
        scheduler = Scheduler(self._fleet, stages, replace(self._options, learns=False), self._profiles, self._speeds)
        scheduler.state.ledger.accounts.reset(self._fleet.spending_cap, self._bills, (), self.now)
        demand = Counter[Request]()
        for shape, count in self._demand.items():
            demand[shape.request] += count
        if demand:
            scheduler.fix_demand(demand)
        scheduler.apply(self.now, self._events())
        scheduler.restore(self._learned)
        return scheduler

    def _events(self) -> Iterable[Event]:
        numbers = {old: new for new, (old, _, _) in enumerate(self._nodes)}
        for old, up, overhead in self._nodes:
            if not up:
                yield NodeChanged(numbers[old], up)
            if any(overhead):
                yield OverheadChanged(numbers[old], *overhead)
        yield from (HostsChanged(cluster, hosts) for cluster, hosts in self._hosts.items() if hosts)
        yield from (LinkChanged(cluster, part, False) for cluster, down in self._links_down.items() for part in down)
        yield from (CloudChanged(cloud, False) for cloud in self._clouds_down)
        for job, tasks, wiring, rental, since, attempts, progress in self._jobs:
            kept: Tasks = tuple(task._replace(node=numbers[task.node]) for task in tasks if task.node in numbers)
            if kept or not tasks:
                allocation = Allocation(kept, wiring if len(kept) == len(tasks) else None, rental and replace(rental))
                punctual = replace(job, reports_saves=False) if job.reports_saves else job
                yield Adopted(punctual, allocation, since, attempts, progress, self._shares.get(job.id))

"""Starts a job wholly or not at all, and stops it."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpufleet.backends.base import Launch
from gpufleet.backends.errors import RefusedError
from gpufleet.backends.kubernetes.actions import Actions
from gpufleet.backends.kubernetes.api import Api
from gpufleet.backends.kubernetes.asking import Asker, resource_of, workers_among
from gpufleet.backends.kubernetes.deadlines import set_deadline, take_back_retries
from gpufleet.backends.kubernetes.disruption import check_budgets
from gpufleet.backends.kubernetes.group import WANTS_MACHINES, Group
from gpufleet.backends.kubernetes.host import Host, host_name
from gpufleet.backends.kubernetes.inventory import Inventory
from gpufleet.backends.kubernetes.pod import JOB_NAME, Pod
from gpufleet.model.job import ONE_LEAF

UNSCHEDULABLE, QUEUED = "Unschedulable", "Queued"
"""Reasons of the condition PodScheduled. Autoscalers start machines for the first."""


class _Bind(NamedTuple):
    pod: Pod
    host: Host
    rank: int | None = None


class Launcher:
    def __init__(self, api: Api, inventory: Inventory, actions: Actions) -> None:
        self._api, self._inventory, self._actions = api, inventory, actions
        self._claiming, self._evicting = threading.Lock(), threading.Lock()

    def start(self, group: Group, launch: Launch, asker: Asker) -> None:
        """Take the next step. A submitted Job has no pods until it is resumed, and a cloud has no machines.

        A refusal undoes the start, unless some of the job's pods were already running: those are left alone.
        """
        if group.job and group.suspended:
            self._actions.suspend(group.job, False)
        elif group.unbound and not group.leaving and not (group.missing and (group.job or group.seated)):
            bound: list[Pod] = []
            try:
                self._bind_all(group, launch, asker, bound)
            except RefusedError as refusal:
                if not group.seated:
                    with suppress(RefusedError):  # the driver finds what is left, and tries again
                        self.stop(group, f"its gang could not start: {refusal}", bound)
                raise

    def stop(self, group: Group, why: str, just_bound: Sequence[Pod] = ()) -> None:
        if group.job:
            self._actions.suspend(group.job, True)
            take_back_retries(self._actions, group.job, [*group.seated, *group.unbound])
            return
        self.evict([*group.seated, *just_bound], why)
        for pod in group.unbound if group.wants_machines else ():
            self._actions.explain(pod, QUEUED, why)

    def evict(self, pods: Sequence[Pod], why: str) -> None:
        """All or none. One set goes at a time, so that two do not count on the same part of a budget."""
        with self._evicting:
            check_budgets(self._api, pods)
            for dry_run in (True, False) if len(pods) > 1 else (False,):
                for pod in pods:
                    self._actions.evict(pod, why, dry_run)

    def _bind_all(self, group: Group, launch: Launch, asker: Asker, bound: list[Pod]) -> None:
        if group.hold:
            raise RefusedError(group.hold)
        with self._claiming:
            binds = (
                self._in_a_cloud(group, launch.cloud, asker) if launch.cloud else self._on_seats(group, launch, asker)
            )
        if not binds:
            for pod in group.unbound:
                self._actions.explain(pod, UNSCHEDULABLE, WANTS_MACHINES + launch.cloud)
        marks = {JOB_NAME: group.name.partition("/")[2] or group.name}
        if len(launch.tasks) > 1:
            moved = {bind.rank: bind.host.name for bind in binds}
            nodes = (moved.get(rank) or host_name(seat.node) for rank, seat in enumerate(launch.tasks))
            marks["gpufleet/rank-order"] = ",".join(nodes)
        # A bound pod can only be evicted, and a deadline cannot be taken back, so binds are first tried with no effect.
        rented = launch.deadline < math.inf
        for dry_run in (True, False) if len(binds) > 1 or rented else (False,):
            if binds and rented and not dry_run:
                set_deadline(self._actions, group, [bind.pod for bind in binds], launch.deadline)
            for pod, host, rank in binds:
                ranked = {"gpufleet/rank": str(rank)} if rank is not None and len(launch.tasks) > 1 else {}
                self._actions.bind(pod, host.name, marks | ranked, dry_run)
                if not dry_run:
                    bound.append(pod)

    def _on_seats(self, group: Group, launch: Launch, asker: Asker) -> list[_Bind]:
        """A pod that joins a running gang goes to another node if it cannot have its seat."""
        binds: list[_Bind] = []
        for pod, seat, rank in _seating(group, launch):
            host = self._inventory.hosts.get(host_name(seat))
            refusal = self._refusal(pod, host, asker) if host else f"node {seat} is gone"
            if refusal and group.seated:
                host = self._other_host(pod, group, launch, asker)
                refusal = "" if host else f"{refusal}, and no other node has room for it"
            if refusal or not host:
                for bind in binds:
                    self._inventory.unclaim(bind.pod, bind.host)
                raise RefusedError(refusal, seat)
            self._inventory.claim(pod, host)
            binds.append(_Bind(pod, host, rank))
        return binds

    def _refusal(self, pod: Pod, host: Host, asker: Asker) -> str:
        unsuited = "" if asker.suits(pod, host) else f"node {host.name} does not suit pod {pod.name}"
        return self._inventory.refusal(pod, host) or unsuited

    def _other_host(self, pod: Pod, group: Group, launch: Launch, asker: Asker) -> Host | None:
        peer, drained = workers_among(group.seated)[0], set(map(host_name, launch.drained))
        hosts = self._inventory.hosts_like(peer, same_leaf=pod.marks.get("gpufleet/network", "").casefold() == ONE_LEAF)
        return next((host for host in hosts if host.name not in drained and not self._refusal(pod, host, asker)), None)

    def _in_a_cloud(self, group: Group, cloud: str, asker: Asker) -> list[_Bind]:
        """The first machines with room, or none until there is room for all."""
        inventory, binds = self._inventory, list[_Bind]()
        for pod in sorted(group.unbound, key=lambda pod: -sum(pod.accelerators.values())):
            suitable = (host for host in inventory.rented[cloud] if asker.suits(pod, host))
            if (host := next((host for host in suitable if not inventory.refusal(pod, host)), None)) is None:
                for bind in binds:
                    inventory.unclaim(bind.pod, bind.host)
                return []
            inventory.claim(pod, host)
            binds.append(_Bind(pod, host))
        return binds


def _seating(group: Group, launch: Launch) -> Iterator[tuple[Pod, str, int | None]]:
    """Workers take the free seats in the order of their names, so that their indexes are their ranks."""
    free = dict(enumerate(seat.node for seat in launch.tasks))
    resource = resource_of([*group.seated, *group.unbound])
    for pod in group.seated:
        if pod.accelerators or not resource:
            here = [rank for rank, seat in free.items() if host_name(seat) == pod.node]
            own = [rank for rank in here if str(rank) == pod.marks.get("gpufleet/rank")]
            free.pop(next(iter(own + here), -1), None)
    riders = sum(bool(resource) and not pod.accelerators for pod in group.seated)
    for pod in group.unbound:
        if resource and not pod.accelerators and launch.tasks:
            yield pod, launch.tasks[riders % len(launch.tasks)].node, None
            riders += 1
        elif free:
            rank = min(free)
            yield pod, free.pop(rank), rank
        else:
            raise RefusedError("it has more pods than it was given room for")

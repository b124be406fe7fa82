"""What a job's pods ask of the pass: equal workers, and the nodes and clouds that suit them all."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpufleet.backends.base import JobSpec
from gpufleet.backends.kubernetes.host import Host, Pool
from gpufleet.backends.kubernetes.inventory import Inventory
from gpufleet.backends.kubernetes.pod import Pod
from gpufleet.backends.kubernetes.selectors import meets_a_term
from gpufleet.backends.kubernetes.volumes import Volumes
from gpufleet.formats.backends.base import PoolSection
from gpufleet.formats.kubernetes import (
    GPU_PRODUCT,
    GPU_RESOURCES,
    Object,
    gpu_types_of,
    is_accelerator,
    team_of,
    time_limit_of,
)
from gpufleet.model.job import COLLECTIVES, ISOLATED, ONE_LEAF, Job, Request
from gpufleet.model.units import GPU

_ANY_MACHINE = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}


def workers_among(pods: Sequence[Pod]) -> list[Pod]:
    """The others, such as a launcher with no GPU, go along with them."""
    return [pod for pod in pods if pod.accelerators] or list(pods)


def resource_of(pods: Sequence[Pod]) -> str:
    return next((resource for pod in pods for resource in pod.accelerators), "")


def bare_ask(name: str, pods: Sequence[Pod], gpus: int | None = None) -> JobSpec:
    """For a job that is only counted, or cannot be placed."""
    if gpus is None:
        gpus = GPU * sum(sum(pod.accelerators.values()) for pod in pods)
    first = pods[0]
    request = Request.simple(gpus, sum(pod.cpus for pod in pods), sum(pod.memory for pod in pods))
    job = Job(
        name,
        min(pod.created for pod in pods),
        request,
        user=first.marks.get("gpufleet/user", ""),
        team=team_of(first.thing),
        name=first.controller.get("name") or first.name,
        priority=max(pod.spec.get("priority") or 0 for pod in pods),
    )
    return JobSpec(job)


class Asker:
    """It is made anew when nodes change, and may then be read by any thread."""

    def __init__(
        self, inventory: Inventory, volumes: Volumes, clouds: Mapping[str, PoolSection], before: "Asker | None" = None
    ) -> None:
        self._owned, self._volumes, self._clouds = list(inventory.owned.values()), volumes, clouds
        # A pool that has shrunk to nothing is judged by the nodes that it had.
        self._samples: dict[str, list[Host]] = {
            cloud: hosts or (before._samples[cloud] if before else []) for cloud, hosts in inventory.rented.items()
        }
        self._known: dict[tuple[object, ...], tuple[frozenset[str] | None, int]] = {}

    def ask(self, name: str, pods: Sequence[Pod]) -> JobSpec:
        """Each worker is booked as the largest. `ValueError` says why the job cannot be placed."""
        if len({resource for pod in pods for resource in pod.accelerators}) > 1:
            raise ValueError("gpufleet does not implement several kinds of GPU in one job")
        workers, resource = workers_among(pods), resource_of(pods)
        riders = [pod for pod in pods if resource and not pod.accelerators]
        wanted, each = max(pod.accelerators.get(resource, 0) for pod in workers), -(-len(riders) // len(workers))
        kinds = list({(pod.constraints, *pod.claims): pod for pod in pods}.values())
        selectors = [terms for pod in kinds for terms in self._volumes.selectors_of(pod)]
        key = resource, wanted, json.dumps(selectors), *(pod.constraints for pod in kinds)
        if key not in self._known:
            self._known[key] = self._places(kinds, selectors, resource, wanted)
        nodes, gpus = self._known[key]
        whole = resource in GPU_RESOURCES and gpus == wanted * GPU
        cpus = max(pod.cpus for pod in workers) + each * max((pod.cpus for pod in riders), default=0)
        memory = max(pod.memory for pod in workers) + each * max((pod.memory for pod in riders), default=0)
        count, first = len(workers), workers[0]
        request = Request.simple(
            gpus * count,
            cpus * count,
            memory * count,
            count,
            gpu_types_of(first.thing) if whole else (),
            network=_choice(first, "network", ("", ONE_LEAF, ISOLATED)),
            collective=_choice(first, "collective", COLLECTIVES),
        )
        job = replace(
            bare_ask(name, [first, *pods]).job,
            request=request,
            time_limit=time_limit_of(first.thing),
            # Nothing would make a pod with no controller again.
            checkpointable=all(_flag(pod, "checkpointable", False) and (pod.controller or not pod.uid) for pod in pods),
            comm_share=_share(first),
            may_burst=all(_flag(pod, "may-burst", True) for pod in pods),
            may_preempt=all(pod.spec.get("preemptionPolicy") != "Never" for pod in pods),
            grace=max(pod.grace for pod in pods),
            extendable=False,
        )
        clouds = (cloud for cloud in self._clouds if whole and self._may_rent(cloud, kinds, selectors))
        return JobSpec(job, (nodes,), frozenset(clouds))

    def suits(self, pod: Pod, host: Host) -> bool:
        try:
            return _suits(host, [pod], self._volumes.selectors_of(pod))
        except ValueError:
            return False

    def _places(
        self, pods: list[Pod], selectors: list[list[Object]], resource: str, wanted: int
    ) -> tuple[frozenset[str] | None, int]:
        """The nodes, and a worker's GPUs there. Of whole cards and replicas, it gets the best that any node has."""
        hosts = [host for host in self._owned if _suits(host, pods, selectors)]
        pools = [pool for host in hosts if (pool := host.pool_of(resource)).resource == resource or not resource]
        pools = pools if resource else [host.pools[0] for host in hosts]
        large = [pool for pool in pools if pool.devices >= wanted] or pools
        best = min(large, key=lambda pool: pool.replicas, default=Pool(""))
        nodes = frozenset(pool.name for pool in pools if pool.replicas == best.replicas or not resource)
        everywhere = all(p.name in nodes for host in self._owned for p in host.pools if p.devices or not resource)
        return None if everywhere else nodes, best.amount(wanted)

    def _may_rent(self, cloud: str, pods: list[Pod], selectors: list[list[Object]]) -> bool:
        if samples := self._samples[cloud]:
            return any(_suits(host, pods, selectors) for host in samples)
        products = {GPU_PRODUCT: types[0]} if (types := gpu_types_of(pods[0].thing)) else {}  # the cloud's to match
        unseen = Host("", _ANY_MACHINE | products | self._clouds[cloud].selector)
        return all(map(unseen.suits, pods)) and all(meets_a_term(terms, "", unseen.labels) for terms in selectors)


def _suits(host: Host, pods: Sequence[Pod], selectors: list[list[Object]]) -> bool:
    """CPUs, memory and GPUs are left to the pass, which says more about them."""
    return all(meets_a_term(terms, host.name, host.labels) for terms in selectors) and all(
        host.suits(pod)
        and all(
            amount <= host.room_for(name) or name in ("cpu", "memory") or is_accelerator(name)
            for name, amount in pod.needs.items()
        )
        for pod in pods
    )


def _choice(pod: Pod, key: str, choices: Sequence[str]) -> str:
    """The first choice is the default."""
    value = pod.marks.get(f"gpufleet/{key}", choices[0]).casefold()
    if value not in choices:
        raise ValueError(f"gpufleet/{key} is '{value:.40}'. Write {' or '.join(filter(None, choices))}")
    return value


def _flag(pod: Pod, key: str, default: bool) -> bool:
    return _choice(pod, key, ("true", "false") if default else ("false", "true")) == "true"


def _share(pod: Pod) -> float:
    text = pod.marks.get("gpufleet/comm-share", "0")
    if not (text.isascii() and text.replace(".", "", 1).isdecimal() and float(text) <= 1):
        raise ValueError(f"gpufleet/comm-share is '{text:.40}'. Write a number from 0 to 1")
    return float(text)

"""Turns Slurm's terms into the pass's: a request, and the nodes and clouds that it may use."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from gpufleet.backends.base import JobSpec
from gpufleet.backends.slurm.constraints import is_about_each_node, meets
from gpufleet.backends.slurm.marks import Wishes
from gpufleet.backends.slurm.needs import ALL_MEMORY, Needs
from gpufleet.backends.slurm.site import Machine, Partition, Site
from gpufleet.formats.hosts import expand_hosts
from gpufleet.model.fleet import Node
from gpufleet.model.job import COLLECTIVES, ISOLATED, ONE_LEAF, Job, Request
from gpufleet.model.units import CPU, GPU, UNLIMITED


class Demand(NamedTuple):
    """`unsupported` names what we cannot honour. The request is then only a rough one, to show."""

    request: Request
    nodes: frozenset[str]
    clouds: frozenset[str]
    unsupported: str = ""


def demand_of(needs: Needs, wishes: Wishes, site: Site) -> Demand:
    names = needs.partitions.split(",") if needs.partitions else [partition_for(needs, site)]
    machines = [each for each in _suitable(needs, site, names) if each.node.name in site.owned_nodes]
    nodes = [each.node for each in machines or _rented(needs, site)]
    count, unsupported = _node_count(needs, nodes)
    if count > 1 and len(names) > 1:  # a job cannot span partitions
        return demand_of(needs._replace(partitions=names[0]), wishes, site)
    if not is_about_each_node(needs.constraint):
        unsupported = "a --constraint with counts or brackets"
    if needs.required and len(expand_hosts(needs.required)) < count:
        unsupported = "a --nodelist that names only some of its nodes"
    if exclusive := needs.exclusive or site.partition(names[0]).exclusive:
        # Whole nodes are asked for by size, so those of other sizes cannot be used.
        nodes = _smallest_alike(nodes, ceil(needs.all_gpus(count) / count))
        alike = set(nodes)
        machines = [each for each in machines if each.node in alike]
    request = _request(needs, count, nodes, exclusive, site.partition(names[0]), site.layout.counts_memory)._replace(
        network=wishes.choice(ONE_LEAF, ISOLATED) or (ONE_LEAF if needs.one_leaf else ""),
        collective=wishes.choice(*COLLECTIVES) or COLLECTIVES[0],
    )
    usable = frozenset(each.node.name for each in machines)
    return Demand(request, usable, _clouds(needs, site, count), needs.unsupported or unsupported)


def ask_of(demand: Demand, wishes: Wishes, job: Job, site: Site, requeue: bool, lead: int) -> JobSpec:
    """`job` lacks only what its comment says, and how it stops. `lead` is that of `deadlines.lead_of`.

    Only its time limit ends a rented job that cannot be requeued, so it needs one that Slurm enforces.
    """
    partitions = {cloud: site.partition(site.clouds[cloud]) for cloud in demand.clouds}
    may_burst = "no-cloud" not in wishes.words and (requeue or job.time_limit is not None)
    clouds = frozenset(cloud for cloud, each in partitions.items() if may_burst and (requeue or each.enforces_limits))
    job = replace(
        job,
        checkpointable=requeue and "checkpointable" in wishes.words,
        may_burst=may_burst,
        restartable=requeue,
        grace=lead + max((each.overrun for each in partitions.values()), default=0),
    )
    return JobSpec(job, (demand.nodes,), clouds)


def partition_for(needs: Needs, site: Site) -> str:
    """For a script that names none: the default one if that has such GPUs, or else the first of ours that has."""
    ours = [*site.owned, *site.clouds.values()]
    return next((name for name in ours if _could_hold(needs, _suitable(needs, site, [name]))), ours[0] if ours else "")


def _suitable(needs: Needs, site: Site, partitions: Sequence[str]) -> list[Machine]:
    required, excluded = set(expand_hosts(needs.required)), set(expand_hosts(needs.excluded))
    return [
        machine
        for machine in {each.node.name: each for name in partitions for each in site.members(name)}.values()
        if machine.node.name not in excluded and (not required or machine.node.name in required)
        if not needs.gpu_types or machine.node.gpu_type in needs.gpu_types
        if meets(machine.features, needs.constraint)
    ]


def _rented(needs: Needs, site: Site) -> list[Machine]:
    return _suitable(needs, site, list(site.clouds.values()))


def _could_hold(needs: Needs, machines: list[Machine]) -> bool:
    sizes = [machine.node.gpus for machine in machines if machine.node.gpus >= needs.gpus_per_node]
    return len(sizes) >= needs.least_nodes and sum(sizes) >= needs.all_gpus(needs.least_nodes)


def _clouds(needs: Needs, site: Site, count: int) -> frozenset[str]:
    """A job that names a cloud's partition is kept to it. Nodes that Slurm hides are given the benefit of the doubt."""
    named = {cloud for cloud, partition in site.clouds.items() if partition in needs.partitions.split(",")}
    return frozenset(
        cloud
        for cloud in named or site.clouds
        if (partition := site.partition(site.clouds[cloud])).open and len(partition.nodes) >= count
        if _could_hold(needs, _suitable(needs, site, [partition.name]))
        or (len(site.members(partition.name)) < len(partition.nodes) and not needs.required)
    )


def _node_count(needs: Needs, nodes: list[Node]) -> tuple[int, str]:
    """The fewest nodes that can hold the job, and what is wrong if they cannot be loaded as the pass loads them."""
    most_gpus = max((node.gpus for node in nodes), default=0) or UNLIMITED
    most_cpus = max((node.cpus // CPU for node in nodes), default=UNLIMITED)
    gpus = 0 if needs.gpus_per_node else needs.all_gpus(needs.least_nodes)
    if needs.gpus_per_task:  # a task lies within one node
        most_gpus = max(most_gpus - most_gpus % needs.gpus_per_task, needs.gpus_per_task)
    least = max(needs.least_nodes, needs.gpus // needs.gpus_per_node if needs.gpus_per_node else 0)
    count = min(max(least, ceil(gpus / most_gpus), ceil(needs.cpus / most_cpus)), needs.most_nodes or UNLIMITED)
    if gpus % count and count != ceil(gpus / most_gpus):
        return count, f"{gpus} GPUs over {count} nodes, which is not the same number on each"
    return count, ""


def _smallest_alike(nodes: list[Node], gpus: int) -> list[Node]:
    size = min(((node.gpus, node.cpus) for node in nodes if node.gpus >= gpus), default=None)
    return [node for node in nodes if (node.gpus, node.cpus) == size]


def _request(
    needs: Needs, count: int, nodes: list[Node], exclusive: bool, defaults: Partition, counts_memory: bool
) -> Request:
    gpus = needs.all_gpus(count)
    cpus_per_gpu = needs.cpus_per_gpu or (defaults.cpus_per_gpu if needs.cpus <= max(needs.tasks, count) else 0)
    cpus = max(needs.cpus, needs.cpus_per_node * count, cpus_per_gpu * gpus, count)
    if exclusive and nodes:
        gpus, cpus = nodes[0].gpus * count, nodes[0].cpus // CPU * count
    amounts = needs if needs.memory_per_node or needs.memory_per_cpu or needs.memory_per_gpu else defaults
    memory = amounts.memory_per_gpu * gpus or amounts.memory_per_cpu * cpus or amounts.memory_per_node * count
    if amounts.memory_per_node == ALL_MEMORY or not memory:
        memory = min((node.memory for node in nodes if node.memory < UNLIMITED), default=0) * count
    # Slurm fills one node before the next, as the pass does with a job that has no workers.
    largest = max((node.gpus for node in nodes), default=0)
    fills_nodes = count > 1 and not needs.gpus_per_node and largest * (count - 1) < gpus < largest * count
    if needs.gpus_per_task and largest % needs.gpus_per_task:
        fills_nodes = False
    workers = 0 if fills_nodes or gpus % count else count
    return Request.simple(gpus * GPU, cpus * CPU, memory * counts_memory, workers, needs.gpu_types, spread=workers > 1)

"""Tells an Indexed Job that is a gang from a sweep, which could never fit whole and so runs pod by pod."""

import math
from collections.abc import Iterable

from gpufleet.backends.base import JobSpec, NodeReport
from gpufleet.model.fleet import Fleet, Queue
from gpufleet.model.job import TaskGroup
from gpufleet.model.units import GPU


def could_fit(size: int, one_pod: JobSpec, team: str, nodes: Iterable[NodeReport], fleet: Fleet) -> bool:
    """Whether so many such pods fit on the nodes when those are empty, within their team's limit, or in a cloud."""
    job, (task,), allowed = one_pod.job, one_pod.job.request.groups, one_pod.nodes_of(0)
    for cloud in fleet.clouds if job.may_burst else ():
        if cloud.name in (one_pod.clouds or ()) and (
            cloud.capacity is None or size * task.gpus <= cloud.capacity * GPU
        ):
            return True
    queues = _with_parents(team, fleet)
    if any(queue.limit is not None and size * task.gpus > queue.limit for queue in queues):
        return False
    labels = {label for queue in queues for label in queue.node_selector}
    usable = (
        each for each in nodes if (allowed is None or each.node.name in allowed) and labels <= {*each.node.labels}
    )
    return sum(_places(task, each) for each in usable) >= size


def _with_parents(team: str, fleet: Fleet) -> list[Queue]:
    queue = next((queue for queue in fleet.queues if queue.name == team), None)
    return [queue, *_with_parents(queue.parent, fleet)] if queue else []


def _places(task: TaskGroup, report: NodeReport) -> float:
    node = report.node
    by_gpus = math.inf if not task.gpus else node.gpus * GPU // task.gpus
    by_cpus = math.inf if not task.cpus else (node.cpus - report.overhead_cpus) // task.cpus
    by_memory = math.inf if not task.memory else (node.memory - report.overhead_memory) // task.memory
    return max(min(by_gpus, by_cpus, by_memory), 0)

"""Tells an Indexed Job that is a gang from a sweep, which could never fit whole and so runs pod by pod."""

from collections import Counter
from collections.abc import Iterable

from gpufleet.backends.base import JobSpec, NodeReport
from gpufleet.model.fleet import Fleet, Queue
from gpufleet.model.job import TaskGroup
from gpufleet.model.rules import EACH_HOST, WHOLE_CLUSTER, Hosts, Rule, RuleKind, TaskRules
from gpufleet.model.units import GPU


def could_fit(size: int, one_pod: JobSpec, team: str, nodes: Iterable[NodeReport], hosts: Hosts, fleet: Fleet) -> bool:
    """Whether so many such pods fit on the nodes when those are empty, within their team's limit, or in a cloud."""
    (task,), allowed = one_pod.job.request.groups, one_pod.nodes_of(0)
    rentable = (cloud for cloud in fleet.clouds if one_pod.job.may_burst and cloud.name in (one_pod.clouds or ()))
    if any(cloud.capacity is None or size * task.gpus <= cloud.capacity * GPU for cloud in rentable):
        return True
    queues = _with_parents(team, fleet)
    if any(queue.limit is not None and size * task.gpus > queue.limit for queue in queues):
        return False
    labels = {label for queue in queues for label in queue.node_selector}
    places = {
        each.node.name: _places(task, each, size)
        for each in nodes
        if (allowed is None or each.node.name in allowed) and labels <= set(each.node.labels)
    }
    rules = one_pod.rules_of(0) or TaskRules()
    by_rules = (_most_under(rule, rules, places, hosts) for rule in rules.required)
    return all(most >= size for most in (sum(places.values()), *by_rules))


def _with_parents(team: str, fleet: Fleet) -> list[Queue]:
    queue = next((queue for queue in fleet.queues if queue.name == team), None)
    return [queue, *_with_parents(queue.parent, fleet)] if queue else []


def _places(task: TaskGroup, report: NodeReport, most: int) -> int:
    node = report.node
    room = node.gpus * GPU, node.cpus - report.overhead_cpus, node.memory - report.overhead_memory
    fitting = (has // needs for has, needs in zip(room, (task.gpus, task.cpus, task.memory), strict=True) if needs)
    return max(min(fitting, default=most), 0)


def _most_under(rule: Rule, rules: TaskRules, places: dict[str, int], hosts: Hosts) -> int:
    """How many of the pods one rule lets run together, if it is about each other."""
    own = next((tag for tag in rules.tags if tag.name == rule.tag and not tag.shared), None)
    if own is None or rule.kind is RuleKind.SPREAD:
        return sum(places.values())
    on_host = {name: sum(places.get(node, 0) for node in host.nodes) for name, host in hosts.items()}
    if rule.kind is RuleKind.LIMIT:
        limits = {name: host.limits[rule.tag] // own.amount for name, host in hosts.items() if rule.tag in host.limits}
        return sum(min(count, limits.get(name, count)) for name, count in on_host.items())
    in_domain: Counter[str | None] = Counter()
    for name, count in on_host.items():
        in_domain[{EACH_HOST: name, WHOLE_CLUSTER: ""}.get(rule.key, hosts[name].labels.get(rule.key))] += count
    in_none = in_domain.pop(None, 0)
    if rule.kind is RuleKind.AFFINITY:
        return max(in_domain.values(), default=0)
    return in_none + sum(map(bool, in_domain.values()))

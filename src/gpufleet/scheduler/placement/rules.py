"""Applies the rules of `model/rules.py` to a job: to the choice of nodes, and to the reason why it waits."""

from collections.abc import Iterator
from contextlib import ExitStack

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.ledger.rules import allowed_nodes, by_preference, is_first, nodes_meeting
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.rules import Rule, RuleKind, TaskRules
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import GroupShape, JobShape
from gpufleet.scheduler.placement.stages import Place
from gpufleet.scheduler.view import NodeChoice

GroupNodes = dict[GroupShape, NodeSet]
"""For some of a job's groups, the only nodes to try."""

_CAUSES = {
    RuleKind.AFFINITY: Cause.AFFINITY,
    RuleKind.ANTI_AFFINITY: Cause.ANTI_AFFINITY,
    RuleKind.SPREAD: Cause.SPREAD,
    RuleKind.EXCLUSIVE: Cause.IN_USE,
    RuleKind.LIMIT: Cause.NODE_LIMIT,
    RuleKind.OWN_LIMIT: Cause.NODE_LIMIT,
}


def pick_by_rules(
    entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest, rules: TaskRules, place: Place
) -> NodeChoice | None:
    """The stage chooses among the nodes with room that the task likes best."""
    nodes = allowed_nodes(cluster.occupancy, rules, nodes & cluster.candidates(task))
    for alike in by_preference(cluster.occupancy, rules, nodes) if nodes else ():
        if choice := place.pick(entry, cluster, alike, task):
            return choice
    return None


def may_move_to(source: NodeState, target: NodeState, rules: TaskRules | None) -> bool:
    """Whether a task that is booked on `source` is allowed on `target`, and likes it no less."""
    if rules is None:
        return True
    occupancy = source.cluster.occupancy
    with occupancy.supposing(source.spec.name, rules.tags, -1):
        best = by_preference(occupancy, rules, source.bit | target.bit)[0]
        return bool(allowed_nodes(occupancy, rules, target.bit & best))


def affinity_domains(
    shape: JobShape, cluster: ClusterState, nodes: NodeSet, idle_only: bool = True
) -> Iterator[GroupNodes]:
    """No restriction, and then each domain in which a gang with an affinity to itself could be, the fullest first.

    Its first task draws the others after it, perhaps to a domain that has no room for them.
    """
    yield {}
    if shape.has_rules and shape.count > 1 and (rule := _affinity_to_itself(shape, cluster)):
        groups = [group for group in shape.groups if _is_about(rule, group.spec.rules)]
        gpus = sum(group.whole_gpus for group in groups)
        domains = (each & nodes for each in cluster.occupancy.topology(rule.key).nodes_of.values())
        for domain in sorted(filter(None, domains), key=cluster.idle_among):
            if not idle_only or cluster.idle_among(domain) >= gpus:
                yield dict.fromkeys(groups, domain)


def waits_for_others(group: GroupShape) -> bool:
    """Whether it has an affinity to a tag that it does not carry, and that another group of its job may."""
    rules = group.spec.rules or TaskRules()
    own = {tag.name for tag in rules.tags}
    return any(rule.kind is RuleKind.AFFINITY and rule.tag not in own for rule in rules.required)


def unmet_rule(shape: JobShape, with_room: bool) -> Reason | None:
    """A rule that leaves one of the job's tasks no node in any cluster. `with_room` counts only nodes that it fits."""
    rules = [_unmet_in(shape, cluster, with_room) for cluster in shape.options]
    return reason_for(rules[0]) if rules and rules[0] and all(rules) else None


def reason_for(rule: Rule) -> Reason:
    about_a_thing = rule.kind in (RuleKind.EXCLUSIVE, RuleKind.LIMIT, RuleKind.OWN_LIMIT)
    return Reason(_CAUSES[rule.kind], other=rule.tag if about_a_thing else rule.key)


def _unmet_in(shape: JobShape, cluster: ClusterState, with_room: bool) -> Rule | None:
    """Each task's tags go to the first node that is left to it, so that the job's later tasks see them."""
    occupancy = cluster.occupancy
    with ExitStack() as undo:
        for group in sorted(shape.groups, key=waits_for_others):
            rules, task, usable = group.spec.rules, group.task, group.nodes[cluster] & sum(cluster.by_idle)
            if not rules or not task:
                continue
            if with_room:
                usable = sum(node.bit for node in cluster.members(usable & cluster.candidates(task)) if node.fits(task))
            for _ in range(group.count if usable else 0):
                nodes = usable
                for rule in rules.required:
                    if not (nodes := nodes & nodes_meeting(occupancy, rules, rule)):
                        return rule
                undo.enter_context(occupancy.supposing(next(cluster.members(nodes)).spec.name, rules.tags, 1))
    return None


def _affinity_to_itself(shape: JobShape, cluster: ClusterState) -> Rule | None:
    """One that a task of the job is the first to meet."""
    every = [group.spec.rules for group in shape.groups if group.spec.rules]
    tags = tuple(tag for rules in every for tag in rules.tags)
    for rules in every:
        for rule in rules.required:
            if rule.kind is RuleKind.AFFINITY and is_first(cluster.occupancy, rules._replace(tags=tags), rule):
                return rule
    return None


def _is_about(rule: Rule, rules: TaskRules | None) -> bool:
    return rules is not None and (rule in rules.required or any(tag.name == rule.tag for tag in rules.tags))

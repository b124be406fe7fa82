"""Which nodes a task's rules allow, and which they prefer, given what is on the nodes now."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpufleet.ledger.nodes import NodeSet
from gpufleet.ledger.occupancy import Occupancy
from gpufleet.model.rules import Rule, RuleKind, TaskRules

_RULE_WEIGHT = 2.0

_Scores = Iterable[tuple[float, NodeSet]]
"""Sets that have no node in common, each with its score."""


def allowed_nodes(occupancy: Occupancy, rules: TaskRules, nodes: NodeSet) -> NodeSet:
    """A nominated job may not come after all, so the rules must hold both with and without it."""
    for rule in rules.required:
        nodes &= nodes_meeting(occupancy, rules, rule)
    if nodes and occupancy.nominated and any(map(needs_others, rules.required)):
        _book_nominated(occupancy, -1)
        for rule in filter(needs_others, rules.required):
            nodes &= nodes_meeting(occupancy, rules, rule)
        _book_nominated(occupancy, 1)
    return nodes


def needs_others(rule: Rule) -> bool:
    """Whether the start of another task can make it hold where it did not."""
    return rule.kind is RuleKind.AFFINITY or rule.kind is RuleKind.SPREAD


def nodes_meeting(occupancy: Occupancy, rules: TaskRules, rule: Rule) -> NodeSet:
    """For one of `rules.required`. The set may be a complement, which is a negative number."""
    counts = occupancy.counts(rule)
    if rule.kind is RuleKind.AFFINITY:
        return counts.topology.nodes if is_first(occupancy, rules, rule) else counts.above(0)
    if rule.kind is RuleKind.SPREAD:
        least = counts.least() if len(counts.topology.nodes_of) >= rule.min_domains else 0
        return counts.topology.nodes & ~counts.above(least + rule.max_skew - _carries(rules, rule.tag))
    if rule.kind is RuleKind.LIMIT:
        return ~sum([nodes & counts.above(-needed) for needed, nodes in _needs(occupancy, rules, rule) if needed])
    if rule.kind is RuleKind.OWN_LIMIT:
        return ~sum([occupancy.nodes_named(names) & counts.above(limit - 1) for limit, names in rule.limits])
    return ~counts.above(0)


def is_first(occupancy: Occupancy, rules: TaskRules, rule: Rule) -> bool:
    """Whether the task has an affinity to its own tag, which nothing in any of its domains carries yet."""
    alike = (each for each in rules.required if each.kind is RuleKind.AFFINITY and each.tag == rule.tag)
    return _carries(rules, rule.tag) and not any(occupancy.counts(each).counts for each in alike)


def by_preference(occupancy: Occupancy, rules: TaskRules, nodes: NodeSet) -> list[NodeSet]:
    """These nodes in sets that the task likes equally, the best first."""
    scores = {0.0: nodes}
    if rules.preferred_nodes:
        scores = _added(scores, [(score, occupancy.nodes_named(names)) for score, names in rules.preferred_nodes])
    for spread in (False, True):
        sums = {0.0: nodes}
        for rule in rules.preferred:
            if (rule.kind is RuleKind.SPREAD) == spread:
                sums = _added(sums, _scores_of(occupancy, rule))
        if len(sums) > 1:
            low, high = min(sums), max(sums)
            scores = _added(scores, [(_RULE_WEIGHT * (each - low) / (high - low), sums[each]) for each in sums])
    return [scores[score] for score in sorted(scores, reverse=True)]


def _scores_of(occupancy: Occupancy, rule: Rule) -> Iterator[tuple[float, NodeSet]]:
    counts = occupancy.counts(rule)
    levels, weight = counts.levels(), rule.weight if rule.kind is RuleKind.AFFINITY else -rule.weight
    yield from ((weight * count, nodes) for count, nodes in levels)
    if rule.kind is RuleKind.SPREAD:  # a node that is in no domain comes last
        yield weight * (max(levels)[0] + 1), ~counts.topology.nodes


def _needs(occupancy: Occupancy, rules: TaskRules, rule: Rule) -> _Scores:
    """How much of a limit the task would take on each node. What it shares with a task that is there costs nothing."""
    needs = {0.0: -1}
    for tag in rules.tags:
        if tag.name == rule.tag:
            present = occupancy.counts(Rule(RuleKind.AFFINITY, tag.shared)).above(0) if tag.shared else 0
            needs = _added(needs, [(tag.amount, ~present)])
    return needs.items()


def _added(scores: dict[float, NodeSet], more: _Scores) -> dict[float, NodeSet]:
    """A node that is in none of `more` keeps its score."""
    sums: defaultdict[float, NodeSet] = defaultdict(int)
    parts = list(more)
    for extra, part in (*parts, (0, ~sum([part for _, part in parts]))):
        for score, nodes in scores.items():
            if nodes & part:
                sums[score + extra] |= nodes & part
    return sums


def _carries(rules: TaskRules, name: str) -> bool:
    return any(tag.name == name for tag in rules.tags)


def _book_nominated(occupancy: Occupancy, sign: int) -> None:
    for tasks in occupancy.nominated.values():
        for node, task in tasks:
            occupancy.book(node, occupancy.tags_of(task), sign)

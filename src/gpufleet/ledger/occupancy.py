"""How many tasks with each tag are in each topology domain of one cluster.

Sets of nodes are integers, as in `nodes.py`. A tag's counts by domain are built when a rule first asks for them, and
are kept up to date from then on.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.rules import EACH_HOST, WHOLE_CLUSTER, Host, Hosts, Rule, RuleKind, Tag

Tags = tuple[Tag, ...]

JobTags = dict[str, tuple[Tags, ...]]
"""By job and task group, for the jobs that have any."""

_Partition = tuple[str, frozenset[str] | None]
"""A topology key, and the only hosts that count."""

_MOST_SETS = 1024  # that are remembered


class Topology(NamedTuple):
    """The domains of one key."""

    domain_of: dict[str, str]  # by host
    nodes_of: dict[str, int]  # by domain
    nodes: int  # of all domains


class DomainCounts:
    """The domains of a topology by their count of one tag. Those with a count of 0 are left out."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.counts: dict[str, int] = {}
        self._nodes: defaultdict[int, int] = defaultdict(int)  # by count, as is the next
        self._domains: Counter[int] = Counter()

    def add(self, host: str, change: int) -> None:
        if (domain := self.topology.domain_of.get(host)) is None:
            return
        nodes, before = self.topology.nodes_of[domain], self.counts.pop(domain, 0)
        if before:
            self._nodes[before] ^= nodes
            self._domains[before] -= 1
            if not self._domains[before]:
                del self._nodes[before], self._domains[before]
        if after := before + change:
            self.counts[domain] = after
            self._nodes[after] ^= nodes
            self._domains[after] += 1

    def least(self) -> int:
        return min(self._domains, default=0) if len(self.counts) == len(self.topology.nodes_of) else 0

    def above(self, count: float) -> int:
        """The nodes whose domains have more than this."""
        return sum([nodes for level, nodes in self.levels() if level > count])

    def levels(self) -> list[tuple[int, int]]:
        """Each count, and the nodes whose domains have it."""
        return [(0, self.topology.nodes ^ sum(self._nodes.values())), *self._nodes.items()]


class Occupancy:
    def __init__(self, job_tags: JobTags) -> None:
        self.hosts: Hosts = {}
        self.nominated: dict[str, list[tuple[str, TaskAllocation]]] = {}  # by job: its nodes' names and its tasks
        self._job_tags = job_tags
        self._bits: Mapping[str, int] = {}  # by node, as is the next
        self._host_of: dict[str, str] = {}
        self._booked: Counter[tuple[str, Tag]] = Counter()  # by node
        self._on_hosts: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by tag, and then by host
        self._topologies: dict[_Partition, Topology] = {}
        self._in_domains: dict[str, dict[_Partition, DomainCounts]] = {}  # by tag
        self._sets: dict[frozenset[str], int] = {}

    def tags_of(self, task: TaskAllocation) -> Tags:
        by_group = self._job_tags.get(task.job, ())
        return by_group[task.group] if task.group < len(by_group) else ()

    def book(self, node: str, tags: Sequence[Tag], sign: int) -> None:
        host = self._host_of.get(node)
        for tag in tags:
            self._booked[node, tag] += sign
            if not self._booked[node, tag]:
                del self._booked[node, tag]
            if host is not None:
                self._count(host, tag, sign)

    @contextmanager
    def supposing(self, node: str, tags: Sequence[Tag], sign: int) -> Iterator[None]:
        """They are booked for the length of the `with` block."""
        self.book(node, tags, sign)
        try:
            yield
        finally:
            self.book(node, tags, -sign)

    def set_hosts(self, hosts: Hosts) -> None:
        before, self.hosts = self.hosts, hosts
        changed = [(name, before.get(name), host) for name, host in hosts.items() if before.get(name) is not host]
        if len(before) != len(hosts) or not all(old and _alike(old, new) for _, old, new in changed):
            self._count_again()
            return
        for name, old, new in changed:
            for sign, tags in ((1, new.tags), (-1, old.tags if old else ())):
                for tag in tags:
                    self._count(name, tag, sign)

    def set_nodes(self, bits: Mapping[str, int]) -> None:
        """Each node's name, and its bit in a set."""
        self._bits = bits
        self._count_again()

    def nodes_named(self, names: frozenset[str]) -> int:
        if names not in self._sets:
            if len(self._sets) >= _MOST_SETS:
                self._sets.clear()
            self._sets[names] = self._set_of(names)
        return self._sets[names]

    def topology(self, key: str, among: frozenset[str] | None = None) -> Topology:
        if (key, among) not in self._topologies:
            domain_of = {
                name: domain
                for name, host in self.hosts.items()
                if (among is None or name in among) and (domain := _domain(name, host, key)) is not None
            }
            self._topologies[key, among] = self._topology(domain_of)
        return self._topologies[key, among]

    def counts(self, rule: Rule) -> DomainCounts:
        """For a limit, the count is what is used less the limit. A host that has no limit is in no domain."""
        partition = rule.key, rule.hosts
        if found := self._in_domains.get(rule.tag, {}).get(partition):
            return found
        found = self._limits(rule.tag) if rule.kind is RuleKind.LIMIT else DomainCounts(self.topology(*partition))
        if rule.tag in self._on_hosts:
            for host, count in self._on_hosts[rule.tag].items():
                found.add(host, count)
            self._in_domains.setdefault(rule.tag, {})[partition] = found
        return found

    def _limits(self, tag: str) -> DomainCounts:
        domain_of = {name: host.labels.get(tag, name) for name, host in self.hosts.items() if tag in host.limits}
        counts = DomainCounts(self._topology(domain_of))
        for name in {domain: name for name, domain in domain_of.items()}.values():
            counts.add(name, -self.hosts[name].limits[tag])
        return counts

    def _topology(self, domain_of: dict[str, str]) -> Topology:
        nodes_of: dict[str, int] = {}
        for name, domain in domain_of.items():
            nodes_of[domain] = nodes_of.get(domain, 0) | self._set_of(self.hosts[name].nodes)
        return Topology(domain_of, nodes_of, sum(nodes_of.values()))

    def _set_of(self, nodes: Iterable[str]) -> int:
        return sum([self._bits.get(node, 0) for node in nodes])

    def _count(self, host: str, tag: Tag, times: int) -> None:
        if tag.shared:
            users = self._add(tag.shared, host, times)
            times = (users > 0) - (users - times > 0)
        self._add(tag.name, host, times * tag.amount)

    def _add(self, tag: str, host: str, change: int) -> int:
        on_hosts = self._on_hosts[tag]
        count = on_hosts[host] = on_hosts[host] + change
        for counts in self._in_domains.get(tag, {}).values():
            counts.add(host, change)
        if not count:
            del on_hosts[host]
            if not on_hosts:
                del self._on_hosts[tag]
                self._in_domains.pop(tag, None)
        return count

    def _count_again(self) -> None:
        self._host_of = {node: name for name, host in self.hosts.items() for node in host.nodes}
        self._on_hosts, self._topologies, self._in_domains, self._sets = defaultdict(Counter), {}, {}, {}
        for name, host in self.hosts.items():
            for tag in host.tags:
                self._count(name, tag, 1)
        for (node, tag), times in self._booked.items():
            if node in self._host_of:
                self._count(self._host_of[node], tag, times)


def _alike(old: Host, new: Host) -> bool:
    return (old.nodes, old.labels, old.limits) == (new.nodes, new.labels, new.limits)


def _domain(name: str, host: Host, key: str) -> str | None:
    return name if key == EACH_HOST else "" if key == WHOLE_CLUSTER else host.labels.get(key)

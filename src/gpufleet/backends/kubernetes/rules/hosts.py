"""The tags of the pods on each node: all of them for the binder, and for the scheduler those that are no job's."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from gpufleet.backends.kubernetes.rules.reader import Machine
from gpufleet.backends.kubernetes.rules.volumes import VolumeState
from gpufleet.ledger.occupancy import Occupancy, Tags
from gpufleet.model.rules import Host, Hosts, Tag


class HostTags:
    def __init__(self) -> None:
        self.occupancy = Occupancy({})  # each host is one node of it
        self.bits: dict[str, int] = {}
        self.is_needed = False  # by the scheduler
        self._hosts: dict[str, Host] = {}  # without any pod
        self._reported: Hosts = {}
        self._node_of: dict[str, str] = {}  # by uid
        self._on_node: defaultdict[str, dict[str, Tags]] = defaultdict(dict)  # by node and uid
        self._in_ledger: dict[str, Tags] = {}  # by uid
        self._assumed: dict[str, tuple[str, Tags]] = {}  # binds since the last poll
        self._dirty: set[str] = set()

    def describe(self, machines: Mapping[str, Machine], volumes: VolumeState) -> None:
        before, self._hosts = self._hosts, {}
        for name, machine in machines.items():
            limits, labels = volumes.limits_of(name)
            labels, attached = {**machine.labels, **labels}, tuple(volumes.attached.get(name, ()))
            self._hosts[name] = Host(machine.pools, labels, {**machine.limits, **limits}, attached)
        if changed := {name for name in before.keys() | machines if before.get(name) != self._hosts.get(name)}:
            self._dirty |= changed
            self.bits = {name: 1 << index for index, name in enumerate(machines)}
            self.occupancy.set_hosts({name: host._replace(nodes=(name,)) for name, host in self._hosts.items()})
            self.occupancy.set_nodes(self.bits)

    def place(self, uid: str, node: str, tags: Tags) -> None:
        """A pod that has rules is on this node, or on none yet."""
        self._take_off(uid)
        if node:
            self._node_of[uid], self._on_node[node][uid] = node, tags
            self.occupancy.book(node, tags, 1)
            self._dirty.add(node)

    def remove(self, uid: str) -> None:
        self._take_off(uid)
        self._in_ledger.pop(uid, None)

    def set_in_ledger(self, uid: str, tags: Tags) -> None:
        """The tags that the scheduler counts for this pod, as a task of its job."""
        if (node := self._node_of.get(uid)) and self._in_ledger.get(uid, ()) != tags:
            self._in_ledger[uid] = tags
            self._dirty.add(node)

    def assume(self, uid: str, node: str, tags: Tags) -> None:
        self.unassume(uid)
        self._assumed[uid] = node, tags
        self.occupancy.book(node, tags, 1)

    def unassume(self, uid: str) -> None:
        if assumed := self._assumed.pop(uid, None):
            self.occupancy.book(*assumed, -1)

    def forget_assumed(self) -> None:
        for uid in list(self._assumed):
            self.unassume(uid)

    def report(self) -> Hosts:
        """Empty until it `is_needed`. It is the same object for as long as nothing changes."""
        if self.is_needed:
            now = {name: self._with_pods(name) for name in self._dirty}
            if changed := {name: host for name, host in now.items() if host != self._reported.get(name)}:
                self._reported = {name: host for name, host in {**self._reported, **changed}.items() if host}
            self._dirty.clear()
        return self._reported

    def _take_off(self, uid: str) -> None:
        if node := self._node_of.pop(uid, ""):
            self.occupancy.book(node, self._on_node[node].pop(uid), -1)
            self._dirty.add(node)
            if not self._on_node[node]:
                del self._on_node[node]

    def _with_pods(self, name: str) -> Host | None:
        """A task's tag that its pod lacks, as when the pod is leaving, is taken off again."""
        if not (host := self._hosts.get(name)):
            return None
        counts: Counter[Tag] = Counter()
        for uid, tags in self._on_node.get(name, {}).items():
            if tags != (in_ledger := self._in_ledger.get(uid, ()) if host.nodes else ()):
                counts.update(tags)
                counts.subtract(tag for tag in in_ledger if not tag.shared)
        others = (
            tag if tag.shared else tag._replace(amount=tag.amount * times) for tag, times in counts.items() if times
        )
        return host._replace(tags=(*host.tags, *sorted(others)))

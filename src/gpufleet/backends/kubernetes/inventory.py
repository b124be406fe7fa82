"""The cluster's nodes and the pods on them. The API server checks a bind against nothing, so this does."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from gpufleet.backends.base import NodeReport, PlacedTask
from gpufleet.backends.kubernetes.host import Host, Pool
from gpufleet.backends.kubernetes.mirror import Change
from gpufleet.backends.kubernetes.pod import ONE, Pod
from gpufleet.backends.kubernetes.selectors import has_all, selects
from gpufleet.formats.backends.base import PoolSection
from gpufleet.formats.topology.labels import leaves_from_labels
from gpufleet.model.errors import InputError

log = logging.getLogger("gpufleet.live")


class Inventory:
    """`is_ours` says whether a pod with no GPU is a job. Any other such pod is overhead."""

    def __init__(
        self, clouds: Mapping[str, PoolSection], levels: Sequence[str], is_ours: Callable[[Pod], bool]
    ) -> None:
        self.hosts: dict[str, Host] = {}
        self.owned: dict[str, Host] = {}
        self.rented: dict[str, list[Host]] = {cloud: [] for cloud in clouds}
        self._clouds, self._levels, self._is_ours = clouds, levels, is_ours
        self._residents: defaultdict[str, dict[str, Pod]] = defaultdict(dict)  # by node and uid, as is the next
        self._arriving: defaultdict[str, dict[str, Pod]] = defaultdict(dict)  # binds since the last look
        self._repelling: dict[str, Pod] = {}
        self._leaves: dict[str, str] = {}
        self._reports: dict[str, list[NodeReport]] = {}
        self._touched: set[str] = set()

    def take_nodes(self, changes: Iterable[Change]) -> bool:
        """Returns whether they may now suit other pods."""
        changed = False
        for thing, gone in sorted(changes, key=lambda change: not change.gone):  # a name can come back
            host, before = Host.of(thing), self.hosts.pop(thing["metadata"]["name"], None)
            if not gone:
                self.hosts[host.name] = host
            if gone or before is None or host != before or host.closed != before.closed:
                self._touched.add(host.name)
                changed |= gone or host != before
        if self._touched:
            self._sort_hosts(changed)
        return changed

    def take_pod(self, pod: Pod, gone: bool) -> None:
        if not pod.node:
            return
        residents = self._residents[pod.node]
        before = residents.pop(pod.uid, None)
        self._repelling.pop(pod.uid, None)
        if holds := not gone and not pod.finished:
            residents[pod.uid] = pod
            if pod.repels:
                self._repelling[pod.uid] = pod
        if not residents:
            del self._residents[pod.node]
        if (before and before.needs) != (pod.needs if holds else None):
            self._touched.add(pod.node)

    def reports(self) -> tuple[NodeReport, ...]:
        self._arriving.clear()
        for name in self._touched:
            self._reports.pop(name, None)
            if host := self.owned.get(name):
                self._reports[name] = [self._report(host, pool) for pool in host.pools]
        self._touched.clear()
        return tuple(report for name in self.owned for report in self._reports[name])

    def seats_of(self, pod: Pod, beside: str = "") -> list[PlacedTask]:
        """A pod with no GPU sits in the pool of the resource `beside`."""
        host, seats = self.hosts.get(pod.node), list[PlacedTask]()
        for resource, wanted in pod.accelerators.items() or [(beside, 0)]:
            pool = host.pool_of(resource) if host else Pool(pod.node)
            seats.append(PlacedTask(pool.name, pool.amount(wanted), *(() if seats else (pod.cpus, pod.memory))))
        return seats

    def refusal(self, pod: Pod, host: Host) -> str:
        """Why the pod cannot be on this node now, counting the binds that are under way."""
        if host.closed:
            return f"node {host.name} is closed: {host.closed}"
        if not host.suits(pod):
            return f"node {host.name} does not meet the constraints of pod {pod.name}"
        others = {**self._residents.get(host.name, {}), **self._arriving.get(host.name, {}), pod.uid: pod}.values()
        for resource in pod.needs:
            if sum(each.needs.get(resource, 0) for each in others) > host.room_for(resource):
                return f"node {host.name} has no more {resource} free"
        enemy = next((each for each in self._repelling.values() if self._repels(each, pod, host)), None)
        return f"the anti-affinity of a pod in {enemy.namespace} rules out node {host.name}" if enemy else ""

    def hosts_like(self, peer: Pod, same_leaf: bool) -> list[Host]:
        """The owned nodes with the kind of GPU that this bound pod has: those on its leaf, and the fullest, first."""
        resource, leaf = next(iter(peer.accelerators), ""), self._leaves.get(peer.node)

        def kind(host: Host) -> object:
            pool = host.pool_of(resource)
            return resource and (pool.resource, pool.replicas, pool.gpu_type)

        def order(host: Host) -> tuple[bool, int]:
            used = sum(pod.needs.get(resource, 0) for pod in self._residents.get(host.name, {}).values())
            return self._leaves.get(host.name) != leaf, host.room_for(resource) - used

        if (own := self.hosts.get(peer.node)) is None:
            return []
        alike = (host for host in self.owned.values() if kind(host) == kind(own))
        return sorted((host for host in alike if not same_leaf or self._leaves.get(host.name) == leaf), key=order)

    def claim(self, pod: Pod, host: Host) -> None:
        self._arriving[host.name][pod.uid] = pod

    def unclaim(self, pod: Pod, host: Host) -> None:
        del self._arriving[host.name][pod.uid]

    def _sort_hosts(self, changed: bool) -> None:
        self.owned, self.rented = {}, {cloud: [] for cloud in self._clouds}
        for name, host in sorted(self.hosts.items()):
            cloud = next((cloud for cloud, pool in self._clouds.items() if has_all(pool.selector, host.labels)), None)
            if cloud is None:
                self.owned[name] = host
            else:
                self.rented[cloud].append(host)
        if changed and (leaves := self._find_leaves()) != self._leaves:
            self._leaves = leaves
            self._touched |= self.owned.keys()

    def _find_leaves(self) -> dict[str, str]:
        try:
            leaves = leaves_from_labels({name: host.labels for name, host in self.owned.items()}, self._levels)
        except InputError as error:
            if self._levels:
                log.warning("the topology is left out: %s", error)
            return {}
        return {node: leaf for leaf, nodes in leaves.items() for node in nodes}

    def _report(self, host: Host, pool: Pool) -> NodeReport:
        residents = self._residents.get(host.name, {}).values()
        others = [
            pod
            for pod in residents
            if not (pod.accelerators or self._is_ours(pod)) or host.pool_of(next(iter(pod.accelerators), "")) != pool
        ]
        full = "it has as many pods as it may" if (len(residents) + 1) * ONE > host.room_for("pods") else ""
        return NodeReport(
            host.node_of(pool),
            host.closed or full,
            self._leaves.get(host.name, ""),
            sum(pod.cpus for pod in others),
            sum(pod.memory for pod in others),
        )

    def _repels(self, resident: Pod, pod: Pod, host: Host) -> bool:
        """A selector of namespaces is taken to select all, since their labels are not read."""
        theirs = self.hosts[resident.node].labels if resident.node in self.hosts else {}
        return any(
            term["topologyKey"] in theirs
            and theirs[term["topologyKey"]] == host.labels.get(term["topologyKey"])
            and ("namespaceSelector" in term or pod.namespace in (term.get("namespaces") or [resident.namespace]))
            and selects(term.get("labelSelector"), pod.labels)
            for term in resident.repels
        )

"""Who holds each GPU, CPU, byte and link, each queue's quota and budget, and what is rented.

The ledger records and does not judge: it accepts usage above capacity, because real clusters report
that, and because a job is nominated to nodes that its victims have not yet left. Whether something fits
is asked beforehand, with `NodeState.fits`.
"""

from bisect import insort
from collections.abc import Iterable
from typing import Final

from gpufleet.ledger.accounts import CloudAccounts
from gpufleet.ledger.budgets import Budgets
from gpufleet.ledger.nodes import ClusterState, NodeState
from gpufleet.ledger.occupancy import JobTags, Tags
from gpufleet.ledger.quotas import Quotas
from gpufleet.ledger.slurm.sites import SlurmSites
from gpufleet.ledger.transaction import Transaction
from gpufleet.model.allocation import Allocation, Tasks
from gpufleet.model.fleet import Cluster, Fleet, Node
from gpufleet.model.job import NodeName
from gpufleet.model.units import GPU

_MANY_TASKS: Final = 16


class Ledger:
    """The nodes of `fleet` are numbered in its order. A node keeps its number for as long as it is in the ledger."""

    def __init__(self, fleet: Fleet, is_empty_copy: bool = False) -> None:
        self.job_tags: JobTags = {}
        self.clusters = {cluster.name: ClusterState(cluster.name, self.job_tags) for cluster in fleet.clusters}
        self.nodes: list[NodeState] = []
        self.named: dict[NodeName, NodeState] = {}
        self._transaction = Transaction()
        self.quotas = Quotas(fleet.queues, self._transaction, fleet.gpu_weights)
        self.accounts = CloudAccounts(fleet.clouds, fleet.spending_cap, self._transaction)
        self.budgets = Budgets(self.quotas, fleet.gpu_prices, self._transaction)
        self.sites = SlurmSites(self.clusters)
        self._removed: list[NodeState] = []
        for cluster in fleet.clusters:
            for node in cluster.nodes:
                self._add(cluster.name, node)
            self.clusters[cluster.name].set_fabric(cluster)
            self.sites.set_rules(cluster.name, cluster.slurm)
        self.empty: Ledger = self if is_empty_copy else Ledger(fleet, is_empty_copy=True)
        """The same nodes with nothing running and none down, for asking whether a job could ever fit."""

    def trial(self) -> Transaction:
        """Leaving the `with` block undoes all that was booked, released or charged in it. Trials nest."""
        return self._transaction

    def book(self, allocation: Allocation, sign: int = 1) -> None:
        """Its nodes and links. A `sign` of -1 releases them."""
        for task in allocation.tasks:
            _, number, devices, share, cpus, memory, _ = task
            node = self.nodes[number]
            cluster, on_node, bit, before = node.cluster, node.tasks, node.bit, node.idle
            if sign < 0:
                on_node.remove(task)
                if len(on_node) == 1:
                    cluster.crowded ^= bit
                if cluster.gangs:
                    cluster.gangs.pop(task.job, None)
            elif on_node:
                insort(on_node, task)
                if len(on_node) == 2:
                    cluster.crowded ^= bit
            else:
                on_node.append(task)
            if not on_node:
                idle = node.size
                node.used = [0] * idle
            elif before == len(devices) == node.size:
                idle = 0
                node.used = [share] * before
            else:
                used, idle = node.used, before
                for device in devices:
                    held = used[device]
                    used[device] = now_held = held + _signed(share, sign)
                    idle += (now_held == 0) - (held == 0)
            node.idle = idle
            cluster.held += _signed(share * len(devices), sign)
            if cpus or memory:
                node.cpus -= _signed(cpus, sign)
                node.memory -= _signed(memory, sign)
            if node.up and idle != before:
                by_idle = cluster.by_idle
                by_idle[before] ^= bit
                by_idle[idle] ^= bit
                cluster.idle += idle - before
                if node.leaf:
                    node.leaf.idle += idle - before
            cluster.touched |= bit
            if share < GPU:
                _index_shares(node)
        if sign > 0 and len(allocation.tasks) >= _MANY_TASKS:
            self._index_gang(allocation.tasks)
        if self.job_tags:
            self._book_tags(allocation.tasks, sign)
        undo = self._transaction.undo
        if allocation.wiring and cluster.links:
            cluster.links.post(allocation.wiring, sign, for_real=undo is None)
        if undo is not None:
            undo.append((self.book, allocation, -sign))

    def release(self, allocation: Allocation) -> None:
        self.book(allocation, -1)

    def cluster_of(self, allocation: Allocation) -> ClusterState:
        return self.nodes[allocation.tasks[0].node].cluster

    def set_tags(self, job: str, tags: tuple[Tags, ...], booked: Tasks) -> bool:
        """For each of the job's groups, outside any trial. `booked` are all its tasks. Returns whether they changed."""
        if self.job_tags.get(job, ()) == tags:
            return False
        self._book_tags(booked, -1)
        self.job_tags[job] = tags
        self._book_tags(booked, 1)
        if not tags:
            del self.job_tags[job]
        return True

    def _index_gang(self, tasks: Tasks) -> None:
        job, cluster, whole = tasks[0].job, self.nodes[tasks[0].node].cluster, 0
        for task in tasks:
            node = self.nodes[task.node]
            if task.job == job and len(task.devices) == node.size > 0:
                whole |= node.bit
        cluster.gangs[job] = whole

    def _book_tags(self, tasks: Tasks, sign: int) -> None:
        for task in tasks:
            node = self.nodes[task.node]
            occupancy = node.cluster.occupancy
            occupancy.book(node.spec.name, occupancy.tags_of(task), sign)

    # Changes to the hardware, which are never part of a trial.

    def set_up(self, node: NodeState, up: bool) -> None:
        """Take a node out of use or bring it back. What is booked on it stays booked."""
        if node.up != up and not node.removed:
            node.up, change = up, node.idle if up else -node.idle
            node.cluster.by_idle[node.idle] ^= node.bit
            node.cluster.touched |= node.bit
            node.cluster.idle += change
            if node.leaf:
                node.leaf.idle += change
            _index_shares(node)

    def set_overhead(self, node: NodeState, cpus: int, memory: int) -> None:
        node.cpus -= cpus - node.overhead[0]
        node.memory -= memory - node.overhead[1]
        node.overhead = cpus, memory
        node.cluster.touched |= node.bit

    def add_node(self, cluster: str, spec: Node) -> NodeState:
        """It takes the position of a removed node if it can, so that sets of nodes do not grow under autoscaling."""
        if old := next((node for node in self._removed if node.cluster.name == cluster and not node.tasks), None):
            self._removed.remove(old)
        self.empty._add(cluster, spec, old)
        return self._add(cluster, spec, old)

    def remove_node(self, name: NodeName) -> NodeState:
        self.empty._remove(name)
        self._removed.append(self._remove(name))
        return self._removed[-1]

    def set_fabric(self, spec: Cluster, booked: Iterable[Allocation]) -> None:
        """`booked` are all the allocations in the ledger. Each keeps its links if their cables are still there."""
        cluster = self.clusters[spec.name]
        old = cluster.links
        self.empty.clusters[spec.name].set_fabric(spec)
        cluster.set_fabric(spec)
        for allocation in booked:
            if old and allocation.wiring and self.cluster_of(allocation) is cluster:
                wiring = cluster.links.renumbered(allocation.wiring, old.fabric) if cluster.links else None
                allocation.wiring = wiring if wiring and self._lies_on(allocation.tasks, wiring.leaves) else None
                if allocation.wiring and cluster.links:
                    cluster.links.post(allocation.wiring, 1, for_real=True)

    def fleet(self) -> Fleet:
        """As it is now."""
        clusters = []
        for cluster in self.clusters.values():
            nodes = [node for node in cluster.nodes if not node.removed]
            fabric = None
            if links := cluster.links:
                fabric = links.fabric.of_nodes([links.cabling.hosts[node.spec.name].position for node in nodes])
            specs = tuple([node.spec for node in nodes])
            clusters.append(Cluster(cluster.name, specs, fabric, self.sites.rules_of(cluster.name)))
        queues, weights = tuple(self.quotas.queues.values()), self.quotas.weights.given
        clouds, cap, prices = self.accounts.clouds, self.accounts.cap, self.budgets.prices.given
        return Fleet(tuple(clusters), queues, clouds, cap, gpu_weights=weights, gpu_prices=prices)

    def _lies_on(self, tasks: Tasks, leaves: tuple[int, ...]) -> bool:
        links = self.nodes[tasks[0].node].cluster.links
        if not links or any(self.nodes[task.node].removed for task in tasks if task.devices):
            return False
        return set(links.cabling.ranks(tasks, lambda node: self.nodes[node].spec.name).leaves) == set(leaves)

    def _add(self, name: str, spec: Node, replaced: NodeState | None = None) -> NodeState:
        cluster = self.clusters.get(name) or self.clusters.setdefault(name, ClusterState(name, self.job_tags))
        if replaced:
            node = NodeState(spec, replaced.number, cluster, replaced.index)
            self.nodes[node.number] = cluster.nodes[node.index] = node
        else:
            node = NodeState(spec, len(self.nodes), cluster, len(cluster.nodes))
            self.nodes.append(node)
            cluster.nodes.append(node)
        self.named[name, spec.name] = node
        cluster.toggle(node)
        self.set_up(node, True)
        return node

    def _remove(self, name: NodeName) -> NodeState:
        node = self.named.pop(name)
        self.set_up(node, False)
        node.removed = True
        node.cluster.toggle(node)
        if node.leaf:
            node.leaf.nodes ^= node.bit
            node.leaf.gpus -= node.size
            if node.leaf.parent:
                node.leaf.parent.nodes ^= node.bit
        return node


def _signed(amount: int, sign: int) -> int:
    """Compiled code is slow to multiply by a negative number."""
    return amount if sign > 0 else -amount


def _index_shares(node: NodeState) -> None:
    if node.up and node.tasks and any(task.share < GPU for task in node.tasks):
        node.cluster.shared |= node.bit
    elif node.cluster.shared:
        node.cluster.shared &= ~node.bit

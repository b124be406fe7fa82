"""Keeps every pod's `rules` up to date, since other pods, nodes, namespaces and volumes all change them."""

from collections.abc import Iterable, Mapping

from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.rules.hosts import HostTags
from gpufleet.backends.kubernetes.rules.labels import LabelIndex
from gpufleet.backends.kubernetes.rules.reader import Machine, RuleReader
from gpufleet.backends.kubernetes.rules.terms import TermIndex
from gpufleet.backends.kubernetes.rules.volumes import Volumes
from gpufleet.backends.kubernetes.state.manifest import SCHEDULER, template_of
from gpufleet.backends.kubernetes.state.node_cache import NodeCache
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.ledger.rules import allowed_nodes, by_preference, needs_others, nodes_meeting
from gpufleet.model.rules import TaskRules
from gpufleet.scheduler.placement.rules import reason_for
from gpufleet.translate.kubernetes.affinity import Term, terms_of
from gpufleet.translate.kubernetes.gpus import is_counted_apart
from gpufleet.translate.kubernetes.jobs import job_ending
from gpufleet.translate.kubernetes.nodes import NodeInfo
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.selectors import Labels


class PodRules:
    def __init__(self, nodes: NodeCache, volumes: Volumes) -> None:
        self._nodes, self._volumes = nodes, volumes
        self._pods: dict[str, Pod] = {}  # by uid, as is the next; a submitted Job's template by the Job's
        self._own_terms: dict[str, tuple[Term, ...]] = {}
        self._terms, self._labels = TermIndex(), LabelIndex({})
        self._namespaces: dict[str, Labels] = {}
        self._taints: dict[str, list[Object]] = {}
        self._reader = RuleReader({}, self._terms, volumes, nodes.devices.limits)
        self.hosts = HostTags()

    def update(self, changes: Mapping[str, list[Change]], pods: list[tuple[Pod, bool]]) -> set[str]:
        """After the node cache. Returns the uids of other pods, whose rules or whose choice of volumes have changed."""
        self.hosts.forget_assumed()
        new_limits = self._nodes.counts_pods != self._reader.counts_pods
        any_node = new_limits or bool(changes["resourceslices"] or changes["deviceclasses"])
        new_nodes = self._update_nodes(changes["nodes"], any_node)
        new_volumes = self._volumes.update(changes, self._labels)
        if new_nodes or new_volumes:
            self.hosts.describe(self._reader.machines, self._volumes.now)
        fresh = given = {pod.uid: None if gone or pod.finished else pod for pod, gone in pods} | _templates(
            changes["jobs"]
        )
        if self._update_namespaces(changes["namespaces"]):
            fresh = {uid: self._pods[uid] for uid in self._own_terms} | given
        came_or_went = TermIndex({term for uid, pod in fresh.items() for term in self._update_pod(uid, pod)})
        changed = set[str]()
        new_claims = self._nodes.devices.limits and (changes["resourceclaims"] or changes["resourceclaimtemplates"])
        for uid, pod in self._pods.items() if new_nodes or new_volumes or new_claims or came_or_went else ():
            is_stale = new_nodes or (new_volumes and pod.claims) or any(came_or_went.selecting(pod))
            is_stale = is_stale or bool(new_claims and pod.resource_claims)
            if is_stale and uid not in fresh and (self._read(uid) or (pod.claims and not pod.node)):
                changed.add(uid)
        return changed | {uid for uid in fresh if self._read(uid) and uid not in given}

    def template_of(self, job: Object) -> list[Pod]:
        """The pods that a Job will create. Those of a submitted one have their rules."""
        pods, known = template_of(job), self._pods.get(job["metadata"]["uid"])
        for pod in pods:
            pod.rules = known.rules if known else None
        return pods

    def refusal(self, pod: Pod, host: NodeInfo, any_order: bool = False) -> str:
        """Which rule keeps the pod off this node now, counting the binds that are under way.

        With `any_order` the scheduler chose the node, and the pods that it placed earlier may not be bound yet. So
        only the rules are checked that no further pod could make hold.
        """
        rules, bit = pod.rules or TaskRules(), self.hosts.bits.get(host.name, 0)
        for rule in rules.required:
            if not (any_order and needs_others(rule)) and not nodes_meeting(self.hosts.occupancy, rules, rule) & bit:
                return f"pod {pod.name} cannot be on node {host.name}: {reason_for(rule)}"
        return ""

    def best_first(self, pod: Pod, hosts: list[NodeInfo]) -> list[NodeInfo]:
        """Those of the nodes that its rules allow. Of two that it likes equally, the earlier stays first."""
        preferred = self._reader.preferred_among(pod, (host.name for host in hosts))
        rules = (pod.rules or TaskRules())._replace(preferred_nodes=preferred)
        if rules == TaskRules():
            return hosts
        occupancy, bits = self.hosts.occupancy, self.hosts.bits
        allowed = allowed_nodes(occupancy, rules, sum(bits[host.name] for host in hosts))
        return [host for alike in by_preference(occupancy, rules, allowed) for host in hosts if bits[host.name] & alike]

    def assume(self, pod: Pod, host: NodeInfo) -> None:
        if pod.rules:
            self.hosts.assume(pod.uid, host.name, pod.rules.tags)

    def unassume(self, pod: Pod) -> None:
        self.hosts.unassume(pod.uid)

    def _read(self, uid: str) -> bool:
        """Returns whether the pod's rules have changed."""
        if not (pod := self._pods.get(uid)):
            self.hosts.remove(uid)
            return False
        before, pod.rules = pod.rules, self._reader.rules_of(pod, self._own_terms.get(uid, ()))
        self.hosts.is_needed |= bool(pod.rules) or pod.chooses_devices  # its job may get limits for the devices
        if pod.rules:
            self.hosts.place(uid, pod.node, self._reader.counted_tags(pod, pod.rules))
        else:
            self.hosts.remove(uid)
        return pod.rules != before

    def _update_pod(self, uid: str, pod: Pod | None) -> list[Term]:
        """Returns the terms that it is the first or the last to have."""
        self._pods.pop(uid, None)
        before, terms = self._own_terms.pop(uid, ()), terms_of(pod, self._namespaces) if pod else ()
        if pod:
            self._pods[uid] = pod
        if terms:
            self._own_terms[uid] = terms
        if terms == before:
            return []
        return [term for change, each in ((1, terms), (-1, before)) for term in each if self._terms.count(term, change)]

    def _update_namespaces(self, changes: Iterable[Change]) -> bool:
        ordered = sorted(changes, key=lambda change: not change.gone)
        for raw, gone in ordered:
            self._namespaces.pop(name := raw["metadata"]["name"], None)
            if not gone:
                self._namespaces[name] = raw["metadata"].get("labels") or {}
        return bool(ordered)

    def _update_nodes(self, changes: list[Change], any_node: bool) -> bool:
        """With `any_node`, any node may have other limits or pools of GPUs now."""
        machines, nodes = self._reader.machines, self._nodes
        self._taints |= {raw["metadata"]["name"]: raw["spec"].get("taints") or [] for raw, gone in changes if not gone}
        names = {raw["metadata"]["name"] for raw, _ in changes}.union(machines if any_node else ())
        if all(machines.get(name) == self._machine(name) for name in names):
            return False
        self._taints = {name: self._taints[name] for name in nodes.hosts}
        machines = {name: machine for name in sorted(nodes.hosts) if (machine := self._machine(name))}
        self._reader = RuleReader(machines, self._terms, self._volumes, nodes.devices.limits)
        self._labels = LabelIndex({name: machine.labels for name, machine in machines.items()})
        return True

    def _machine(self, name: str) -> Machine | None:
        if not (host := self._nodes.hosts.get(name)):
            return None
        limits = {resource: amount for resource, amount in host.allocatable.items() if not is_counted_apart(resource)}
        if self._nodes.counts_pods:
            limits["pods"] = host.allocatable_of("pods")
        limits |= self._nodes.devices.limits.of_node(name)
        pools = tuple(pool.name for pool in host.pools) if name in self._nodes.owned else ()
        return Machine(host.labels, self._taints[name], limits, pools)


def _templates(jobs: Iterable[Change]) -> dict[str, Pod | None]:
    """A submitted Job is placed before it has pods, so its template's terms must be counted."""
    return {
        raw["metadata"]["uid"]: None if gone or job_ending(raw) else template_of(raw)[0]
        for raw, gone in jobs
        if SCHEDULER in (raw["metadata"].get("labels") or {})
    }

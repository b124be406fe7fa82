"""Turns one pod into its `TaskRules`, given the other pods' terms, the nodes and the volumes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpufleet.backends.kubernetes.rules.terms import TermIndex
from gpufleet.backends.kubernetes.rules.volumes import Volumes
from gpufleet.backends.kubernetes.state.devices.limits import DeviceLimits
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.model.rules import Rule, RuleKind, Tag, TaskRules
from gpufleet.translate.kubernetes.affinity import Term, host_ports
from gpufleet.translate.kubernetes.gpus import is_counted_apart
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.preferences import PREFER_NO_SCHEDULE, node_scores, preferred_terms
from gpufleet.translate.kubernetes.selectors import Labels, has_all, meets_a_term, tolerates

_Preferred = tuple[tuple[float, frozenset[str]], ...]


class Machine(NamedTuple):
    """A node, with all its taints. `pools` are its names in the scheduler, so a rented one has none."""

    labels: Labels
    taints: Sequence[Object]
    limits: Mapping[str, int]
    pools: tuple[str, ...]


class RuleReader:
    """For one state of the nodes."""

    def __init__(
        self, machines: Mapping[str, Machine], terms: TermIndex, volumes: Volumes, devices: DeviceLimits
    ) -> None:
        self.machines, self._terms, self._volumes, self._devices = machines, terms, volumes, devices
        self.counts_pods = any("pods" in machine.limits for machine in machines.values())
        self._owned = [name for name, machine in machines.items() if machine.pools]
        self._any_avoided = any(
            t["effect"] == PREFER_NO_SCHEDULE for name in self._owned for t in machines[name].taints
        )
        self._preferred: dict[str, _Preferred] = {}
        self._counted: dict[tuple[object, ...], frozenset[str] | None] = {}

    def rules_of(self, pod: Pod, own: Sequence[Term]) -> TaskRules | None:
        """`own` are the pod's terms. None if it has no rule and no rule is about it."""
        tags, rules = set[Tag](), set[Rule]()
        for term in own:
            rules.add(self._with_counted_nodes(pod, term, own) if term.rule.kind is RuleKind.SPREAD else term.rule)
            if reverse := term.reverse:
                tags.add(Tag(reverse.tag))
        for term in self._terms.selecting(pod):
            tags.add(Tag(term.rule.tag))
            if reverse := term.reverse:
                rules.add(reverse)
        for tag, rule in self._uses_of(pod):
            tags.add(tag)
            rules.add(rule)
        nodes = self._preferred_nodes(pod) if self._any_avoided or preferred_terms(pod) else ()
        if not (tags or rules or nodes):
            return None
        ordered = sorted(rules, key=lambda rule: (rule.kind.value, rule.tag, rule.key, rule.weight, rule.max_skew))
        required, preferred = (tuple(rule for rule in ordered if bool(rule.weight) == soft) for soft in (False, True))
        return TaskRules(tuple(sorted(tags)), required, preferred, nodes)

    def counted_tags(self, pod: Pod, rules: TaskRules) -> tuple[Tag, ...]:
        """A spread ignores a pod that is leaving, and an affinity one that may never come."""
        if not (kind := RuleKind.SPREAD if pod.terminating else RuleKind.AFFINITY if pod.is_nominated else None):
            return rules.tags
        ignored = {term.rule.tag for term in self._terms.selecting(pod) if term.rule.kind is kind}
        return tuple(tag for tag in rules.tags if tag.name not in ignored)

    def preferred_among(self, pod: Pod, names: Iterable[str]) -> _Preferred:
        """Those that it likes least are left out."""
        by_score = defaultdict[float, set[str]](set)
        for name, score in node_scores(pod, {name: self.machines[name][:2] for name in names}).items():
            by_score[score].update((name, *self.machines[name].pools))
        scores = sorted(by_score)
        return tuple((score - scores[0], frozenset(by_score[score])) for score in scores[1:])

    def _preferred_nodes(self, pod: Pod) -> _Preferred:
        if (key := json.dumps([preferred_terms(pod), pod.spec.get("tolerations")])) not in self._preferred:
            self._preferred[key] = self.preferred_among(pod, self._owned)
        return self._preferred[key]

    def _uses_of(self, pod: Pod) -> Iterator[tuple[Tag, Rule]]:
        yield from host_ports(pod)
        for name, amount in pod.requests.items():
            if not is_counted_apart(name) or (name == "pods" and self.counts_pods):
                yield Tag(name, amount), Rule(RuleKind.LIMIT, name)
        for tag in self._devices.tags_of(pod) if pod.resource_claims else ():
            yield tag, Rule(RuleKind.LIMIT, tag.name)
        if pod.claims:
            yield from self._volumes.now.uses_of(pod)

    def _with_counted_nodes(self, pod: Pod, term: Term, own: Sequence[Term]) -> Rule:
        """A spread counts only nodes that have the keys of all the pod's spreads of its sort, required or preferred."""
        keys = frozenset(
            t.rule.key for t in own if t.rule.kind is RuleKind.SPREAD and t.rule.weight == term.rule.weight
        )
        policies = term.honours_affinity, term.honours_taints
        if (key := (keys, policies, pod.constraints)) not in self._counted:
            names = frozenset(
                name
                for name, machine in self.machines.items()
                if keys <= machine.labels.keys() and _is_counted(name, machine, pod, *policies)
            )
            self._counted[key] = None if len(names) == len(self.machines) else names
        return term.rule._replace(hosts=self._counted[key])


def _is_counted(name: str, machine: Machine, pod: Pod, by_affinity: bool, by_taints: bool) -> bool:
    terms, tolerations = pod.node_terms, pod.spec.get("tolerations") or ()
    if by_affinity and not has_all(pod.spec.get("nodeSelector") or {}, machine.labels):
        return False
    if by_affinity and terms is not None and not meets_a_term(terms, name, machine.labels):
        return False
    return not by_taints or all(t["effect"] == PREFER_NO_SCHEDULE or tolerates(tolerations, t) for t in machine.taints)

"""A pod's affinity, anti-affinity, topology spread and host ports, read as kube-scheduler reads them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpufleet.model.rules import Rule, RuleKind, Tag
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.selectors import Labels, Requirement, holds, requirements_of, selects

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

_KINDS = {"podAffinity": RuleKind.AFFINITY, "podAntiAffinity": RuleKind.ANTI_AFFINITY}
_ANY_ADDRESS = "0.0.0.0"

Namespaces = Mapping[str, Labels]


class PodSelector(NamedTuple):
    namespaces: frozenset[str] | None  # None means all
    requirements: frozenset[Requirement] = frozenset()

    def selects(self, namespace: str, labels: Labels) -> bool:
        in_scope = self.namespaces is None or namespace in self.namespaces
        return in_scope and all(holds(operator, labels.get(key), values) for key, operator, values in self.requirements)

    def __str__(self) -> str:
        return f"{self.namespaces if self.namespaces is None else sorted(self.namespaces)} {sorted(self.requirements)}"


_NO_POD = PodSelector(frozenset())


class Term(NamedTuple):
    """The pods that it selects carry the tag of its `rule`. A spread may count only the nodes that suit its pod."""

    pods: PodSelector
    rule: Rule
    honours_affinity: bool = False
    honours_taints: bool = False

    @property
    def reverse(self) -> Rule | None:
        """What it asks of the pods that it selects. The pods that have the term carry this rule's tag."""
        rule = self.rule
        if rule.kind is RuleKind.SPREAD:
            return None
        weight = rule.weight or int(rule.kind is RuleKind.AFFINITY)  # required affinity only draws others
        return rule._replace(tag=f"has {rule.tag} {rule.key} {weight}", weight=weight)


def terms_of(pod: PodRequest, namespaces: Namespaces) -> tuple[Term, ...]:
    if "affinity" not in pod.spec and "topologySpreadConstraints" not in pod.spec:
        return ()
    return tuple(dict.fromkeys([*_affinity_terms(pod, namespaces), *_spread_terms(pod)]))


def host_ports(pod: PodRequest) -> Iterator[tuple[Tag, Rule]]:
    """A port on every address is in the way of any other use of it. One on a single address is not."""
    sidecars = [each for each in pod.spec.get("initContainers") or () if each.get("restartPolicy") == "Always"]
    for container in (*(pod.spec.get("containers") or ()), *sidecars):
        for port in container.get("ports") or ():
            if number := port.get("hostPort") or (pod.spec.get("hostNetwork") and port.get("containerPort")):
                name, address = (
                    f"host port {number}/{port.get('protocol') or 'TCP'}",
                    port.get("hostIP") or _ANY_ADDRESS,
                )
                own = f"{name} on {address}"
                avoided = (name, name) if address == _ANY_ADDRESS else (own, f"{name} on {_ANY_ADDRESS}")
                yield from zip((Tag(name), Tag(own)), (Rule(RuleKind.EXCLUSIVE, tag) for tag in avoided), strict=True)


def _affinity_terms(pod: PodRequest, namespaces: Namespaces) -> Iterator[Term]:
    for field, kind in _KINDS.items():
        required = pod.required_affinity(field) or ()
        selectors = [_selector(term, pod, namespaces) for term in required]
        if selectors and kind is RuleKind.AFFINITY:  # only a pod that every term selects counts for any
            selectors = [_all_of(selectors)] * len(selectors)
        for term, pods in zip(required, selectors, strict=True):
            yield Term(pods, Rule(kind, f"{kind.name} {pods}", term["topologyKey"]))
        for each in ((pod.spec.get("affinity") or {}).get(field) or {}).get(PREFERRED) or ():
            pods = _selector(term := each["podAffinityTerm"], pod, namespaces)
            yield Term(pods, Rule(kind, f"{kind.name} {pods}", term["topologyKey"], each["weight"]))


def _spread_terms(pod: PodRequest) -> Iterator[Term]:
    for each in pod.spec.get("topologySpreadConstraints") or ():
        pods, preferred = _selector(each, pod, {}), each["whenUnsatisfiable"] != "DoNotSchedule"
        pods = pods if pods.requirements else _NO_POD  # here an empty selector counts nothing
        limits = each["maxSkew"], each.get("minDomains") or 1
        rule = Rule(RuleKind.SPREAD, f"SPREAD {pods}", each["topologyKey"], int(preferred), *limits)
        yield Term(pods, rule, each.get("nodeAffinityPolicy") != "Ignore", each.get("nodeTaintsPolicy") == "Honor")


def _selector(term: Object, pod: PodRequest, namespaces: Namespaces) -> PodSelector:
    if (selector := term.get("labelSelector")) is None:
        return _NO_POD
    requirements, labels = set(requirements_of(selector)), pod.metadata.get("labels") or {}
    # The API server has merged these into a pod's selector, unless it is old. It does not for a template.
    merged = {key for key, _, _ in requirements}
    for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")):
        keys = (key for key in term.get(field) or () if key in labels and key not in merged)
        requirements |= {(key, operator, (labels[key],)) for key in keys}
    return PodSelector(_namespaces(term, pod.namespace, namespaces), frozenset(requirements))


def _namespaces(term: Object, own: str, namespaces: Namespaces) -> frozenset[str] | None:
    listed, selector = term.get("namespaces") or (), term.get("namespaceSelector")
    if selector is None:
        return frozenset(listed or (own,))
    if not requirements_of(selector):
        return None
    return frozenset([*listed, *(name for name, labels in namespaces.items() if selects(selector, labels))])


def _all_of(selectors: list[PodSelector]) -> PodSelector:
    scopes = [each.namespaces for each in selectors if each.namespaces is not None]
    requirements = frozenset(requirement for each in selectors for requirement in each.requirements)
    return PodSelector(frozenset.intersection(*scopes) if scopes else None, requirements)

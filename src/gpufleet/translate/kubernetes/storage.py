"""Which volume suits a claim, and which nodes reach a volume or can have one made, as kube-scheduler decides it."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

from gpufleet.translate.kubernetes.objects import Object, parse_quantity
from gpufleet.translate.kubernetes.selectors import requirements_of, selects

SELECTED_NODE = "volume.kubernetes.io/selected-node"
"""An annotation of a claim, which asks its provisioner for a volume. The provisioner removes it if it fails."""

Terms = list[Object]
"""Of a node selector. A node must meet one of them."""

ANY_NODE: Terms = [{"matchFields": [{"key": "metadata.name", "operator": "Exists"}]}]

NO_PROVISIONER = "kubernetes.io/no-provisioner"
_PLACES = {  # each label, and the one that has replaced it
    f"{prefix}.kubernetes.io/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology", "failure-domain.beta")
    for level in ("zone", "region")
}


def annotation(raw: Object, key: str) -> str:
    return str((raw["metadata"].get("annotations") or {}).get(key, ""))


def class_of(raw: Object) -> str:
    """Of a claim or a volume."""
    return annotation(raw, "volume.beta.kubernetes.io/storage-class") or raw["spec"].get("storageClassName") or ""


def is_bound(claim: Object) -> bool:
    complete = annotation(claim, "pv.kubernetes.io/bind-completed") or phase_of(claim) == "Bound"
    return bool(claim["spec"].get("volumeName") and complete)


def phase_of(raw: Object) -> str:
    return str((raw.get("status") or {}).get("phase", ""))


def size_of(raw: Object) -> Fraction:
    """What a claim requests or a volume has."""
    spec = raw["spec"]
    return parse_quantity(
        (spec.get("capacity") or (spec.get("resources") or {}).get("requests") or {}).get("storage", 0)
    )


def is_available(volume: Object) -> bool:
    taken = volume["spec"].get("claimRef") or "deletionTimestamp" in volume["metadata"]
    return phase_of(volume) == "Available" and not taken


def is_reserved_for(volume: Object, claim: Object) -> bool:
    """For a volume whose `claimRef` has the claim's name."""
    return volume["spec"]["claimRef"].get("uid") in (None, "", claim["metadata"]["uid"]) and _holds(volume, claim)


def suits(volume: Object, claim: Object) -> bool:
    """For an available volume of the claim's class."""
    spec = claim["spec"]
    return (
        _holds(volume, claim)
        and set(spec.get("accessModes") or ()) <= set(volume["spec"].get("accessModes") or ())
        and selects(spec.get("selector") or {}, volume["metadata"].get("labels") or {})
    )


def wants_of(claim: Object) -> str:
    """In words, all that `suits` looks at."""
    return ", ".join([claim["spec"]["resources"]["requests"]["storage"], *_other_wants(claim)])


def asks_at_least(claim: Object, other: Object) -> bool:
    """Whether the two differ only in size, and any volume that suits the first suits the other."""
    alike = class_of(claim) == class_of(other) and _other_wants(claim) == _other_wants(other)
    return alike and size_of(claim) >= size_of(other)


def node_terms(volume: Object) -> Terms:
    required = (volume["spec"].get("nodeAffinity") or {}).get("required")
    return required["nodeSelectorTerms"] if required else ANY_NODE


def zone_selectors(volume: Object) -> Iterator[Terms]:
    """By its labels, which restrict only the nodes that have a zone or a region."""
    labels = volume["metadata"].get("labels") or {}
    for key in sorted(labels.keys() & _PLACES):
        values = labels[key].split("__")
        yield [
            _term((each, "DoesNotExist", ()) for each in _PLACES),
            _term([(key, "In", values)]),
            _term([(key, "DoesNotExist", ()), (_PLACES[key], "In", values)]),
        ]


def provisioning_selectors(claim: Object, storage_class: Object, capacities: list[Object] | None) -> list[Terms]:
    """Where the class can make the claim a volume. `capacities` are None unless its driver publishes them."""
    if storage_class["provisioner"] == NO_PROVISIONER:
        return [[]]
    selectors = []
    if topologies := storage_class.get("allowedTopologies"):
        rules = (each.get("matchLabelExpressions") or () for each in topologies)
        selectors.append([_term((rule["key"], "In", rule["values"]) for rule in each) for each in rules])
    if capacities is not None:
        limits = ((each, each.get("maximumVolumeSize") or each.get("capacity")) for each in capacities)
        roomy = [
            each.get("nodeTopology") for each, limit in limits if limit and parse_quantity(limit) >= size_of(claim)
        ]
        if all(each is None or requirements_of(each) for each in roomy):
            selectors.append([_term(requirements_of(each)) for each in roomy if each is not None])
    return selectors


def nodes_named(names: Iterable[str]) -> Object:
    """A term."""
    return {"matchFields": [{"key": "metadata.name", "operator": "In", "values": sorted(names)}]}


def _other_wants(claim: Object) -> list[str]:
    spec = claim["spec"]
    labels = (" ".join([key, how, *values]) for key, how, values in requirements_of(spec.get("selector") or {}))
    kinds = (spec.get("volumeMode"), spec.get("volumeAttributesClassName"))
    return [*sorted(spec.get("accessModes") or ()), *filter(None, kinds), *sorted(labels)]


def _holds(volume: Object, claim: Object) -> bool:
    defaults = {"volumeMode": "Filesystem", "volumeAttributesClassName": ""}
    alike = all(
        (volume["spec"].get(key) or usual) == (claim["spec"].get(key) or usual) for key, usual in defaults.items()
    )
    return alike and size_of(volume) >= size_of(claim) and "deletionTimestamp" not in volume["metadata"]


def _term(requirements: Iterable[tuple[str, str, Iterable[str]]]) -> Object:
    rules = [{"key": key, "operator": operator, "values": list(values)} for key, operator, values in requirements]
    return {"matchExpressions": rules}

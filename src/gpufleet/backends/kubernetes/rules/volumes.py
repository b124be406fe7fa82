"""The cluster's claims and volumes: the nodes that they allow a pod, and what they take of a node."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.rules.labels import LabelIndex
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.model.rules import WHOLE_CLUSTER, Rule, RuleKind, Tag
from gpufleet.translate.kubernetes import storage
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.storage import SELECTED_NODE, Terms, annotation, class_of

CLAIMS, VOLUMES = "persistentvolumeclaims", "persistentvolumes"
_OF_STORAGE = ("storageclasses", "csinodes", "csidrivers", "csistoragecapacities", "volumeattachments")
STORAGE_PATHS = {kind: f"/api/v1/{kind}" for kind in (CLAIMS, VOLUMES)} | {
    kind: f"/apis/storage.k8s.io/v1/{kind}" for kind in _OF_STORAGE
}


class ClaimBinding(NamedTuple):
    """A claim that waits for its first pod, and the volume for it. With none, one is to be made."""

    claim: Object
    volume: Object | None


def key_of(metadata: Object) -> str:
    return f"{metadata['namespace']}/{metadata['name']}" if "namespace" in metadata else str(metadata["name"])


class Volumes:
    """Each change makes a new `now`, so any thread may read that."""

    def __init__(self) -> None:
        self.now = VolumeState({kind: {} for kind in STORAGE_PATHS}, LabelIndex({}))

    def update(self, changes: Mapping[str, Iterable[Change]], nodes: LabelIndex) -> bool:
        """Returns whether any object has changed."""
        objects, changed = dict(self.now.objects), False
        for kind in STORAGE_PATHS:
            if ordered := sorted(changes[kind], key=lambda change: not change.gone):
                objects[kind] = named = dict(objects[kind])
                changed = True
                for raw, gone in ordered:
                    named.pop(key := key_of(raw["metadata"]), None)
                    if not gone:
                        named[key] = raw
        if changed or nodes is not self.now.nodes:
            self.now = VolumeState(objects, nodes)
        return changed

    def selectors_of(self, pod: Pod) -> list[Terms]:
        """Node selectors, of each of which a node must meet a term. `ValueError` says why no node will do."""
        return self.now.selectors_of(pod) if pod.claims else []


class VolumeState:
    """The objects by kind and by `key_of`, at one moment."""

    def __init__(self, objects: Mapping[str, Mapping[str, Object]], nodes: LabelIndex) -> None:
        self.objects, self.nodes = objects, nodes
        self._nodes_for: dict[str, list[str]] = {}

    def selectors_of(self, pod: Pod) -> list[Terms]:
        selectors, claims = list[Terms](), self._usable_claims(pod)
        for claim in filter(storage.is_bound, claims):
            if not (volume := self.objects[VOLUMES].get(claim["spec"]["volumeName"])):
                raise ValueError(f"the volume of the claim {claim['metadata']['name']} does not exist")
            selectors += [storage.node_terms(volume), *storage.zone_selectors(volume)]
        if unbound := [claim for claim in claims if not storage.is_bound(claim)]:
            # The nodes that there are, or any other on which every one of the volumes can be made.
            anywhere = [terms for claim in unbound for terms in self._provisioning(claim)]
            known = [storage.nodes_named(self._nodes_that_serve(unbound))] if anywhere else []
            selectors += [known + terms for terms in anywhere]
        return [terms for terms in selectors if terms is not storage.ANY_NODE]

    def unbound_claims(self, pod: Pod) -> list[Object]:
        return [claim for claim in self._claims_of(pod) if not storage.is_bound(claim)]

    def bindings(self, claims: list[Object], node: str, taken: Collection[str] = ()) -> list[ClaimBinding] | None:
        """How these unbound claims can be served on the node, without the volumes that are `taken`."""
        found, taken = list[ClaimBinding](), set(taken)
        for claim in sorted(claims, key=storage.size_of):
            volumes = (each for each in self._volumes_for(claim, node) if each["metadata"]["name"] not in taken)
            if volume := next(volumes, None):
                taken.add(volume["metadata"]["name"])
            elif not all(node in self.nodes.meeting(terms) for terms in self._provisioning(claim)):
                return None
            found.append(ClaimBinding(claim, volume))
        return found

    def is_under_way(self, claim: Object) -> bool:
        """Whether this unbound claim has been given a volume or a node."""
        return bool(annotation(claim, SELECTED_NODE) or self._reserved_volume(claim))

    def uses_of(self, pod: Pod) -> Iterator[tuple[Tag, Rule]]:
        """What other pods compete with it for: claims for one pod, attachments, and volumes that are made by hand."""
        for claim in self._claims_of(pod):
            key = key_of(claim["metadata"])
            if "ReadWriteOncePod" in (claim["spec"].get("accessModes") or ()):
                yield Tag(name := f"volume claim {key}"), Rule(RuleKind.EXCLUSIVE, name, WHOLE_CLUSTER)
            if (name := _attachments(self._driver_of(claim))) in self._limited:
                yield Tag(name, shared=f"attached {key}"), Rule(RuleKind.LIMIT, name)
            if self._needs_a_free_volume(claim):
                yield Tag(name := _free_volumes(class_of(claim)), shared=f"unbound {key}"), Rule(RuleKind.LIMIT, name)
                for name, other in self._choosy_claims.items():
                    if storage.asks_at_least(claim, other):
                        yield Tag(name, shared=f"{name}: {key}"), Rule(RuleKind.LIMIT, name)

    def limits_of(self, node: str) -> tuple[dict[str, int], dict[str, str]]:
        """By tag. Nodes that reach the same free volumes share their limit, through the labels that come with it."""
        drivers = (self.objects["csinodes"].get(node, {}).get("spec") or {}).get("drivers") or ()
        counts = {each["name"]: (each.get("allocatable") or {}).get("count") for each in drivers}
        limits, labels = {_attachments(name): count for name, count in counts.items() if count is not None}, {}
        static = filter(self._is_static, self.objects["storageclasses"])
        free = {_free_volumes(name): self._available.get((name, node), []) for name in static}
        free |= {name: list(self._volumes_for(claim, node)) for name, claim in self._choosy_claims.items()}
        for name, volumes in free.items():
            limits[name], labels[name] = len(volumes), str(hash(tuple(each["metadata"]["name"] for each in volumes)))
        return limits, labels

    @cached_property
    def attached(self) -> Mapping[str, list[Tag]]:
        """By node. A volume stays attached for a while after its pod has gone."""
        found = defaultdict(list)
        for spec in (each["spec"] for each in self.objects["volumeattachments"].values()):
            volume = self.objects[VOLUMES].get(spec["source"].get("persistentVolumeName", ""))
            if volume and (name := _attachments(spec["attacher"])) in self._limited:
                key = key_of(volume["spec"].get("claimRef") or volume["metadata"])
                found[spec["nodeName"]].append(Tag(name, shared=f"attached {key}"))
        return found

    def _claims_of(self, pod: Pod) -> list[Object]:
        found = (self.objects[CLAIMS].get(f"{pod.namespace}/{name}") for name in pod.claims)
        return [claim for claim in found if claim]

    def _usable_claims(self, pod: Pod) -> list[Object]:
        claims = []
        for name, is_ephemeral in pod.claims.items():
            if is_ephemeral and not pod.uid:  # a template's are made along with its pods
                continue
            claim = self.objects[CLAIMS].get(f"{pod.namespace}/{name}")
            if claim is None or "deletionTimestamp" in claim["metadata"]:
                raise ValueError(f"there is no volume claim {name}")
            if is_ephemeral and all(each["uid"] != pod.uid for each in claim["metadata"].get("ownerReferences") or ()):
                raise ValueError(f"the claim {name} was not made for its ephemeral volume")
            if storage.phase_of(claim) == "Lost":
                raise ValueError(f"the claim {name} has lost its volume")
            mode = self.objects["storageclasses"].get(class_of(claim), {}).get("volumeBindingMode")
            if not storage.is_bound(claim) and (mode != "WaitForFirstConsumer" or claim["spec"].get("volumeName")):
                raise ValueError(f"the claim {name} has no volume yet")
            claims.append(claim)
        return claims

    def _nodes_that_serve(self, claims: list[Object]) -> list[str]:
        key = json.dumps(
            [(each["spec"], class_of(each), self.is_under_way(each) and each["metadata"]) for each in claims]
        )
        if key not in self._nodes_for:
            self._nodes_for[key] = [node for node in self.nodes.nodes if self.bindings(claims, node)]
        if not self._nodes_for[key] and any(self._is_static(class_of(claim)) for claim in claims):
            names = ", ".join(claim["metadata"]["name"] for claim in claims)
            raise ValueError(f"no node has a free volume for the {'claims' if len(claims) > 1 else 'claim'} {names}")
        return self._nodes_for[key]

    def _volumes_for(self, claim: Object, node: str) -> Iterable[Object]:
        """The smallest first."""
        if annotation(claim, SELECTED_NODE):
            return ()
        if reserved := self._reserved_volume(claim):
            return [reserved] if node in self.nodes.meeting(storage.node_terms(reserved)) else ()
        return (each for each in self._available.get((class_of(claim), node), ()) if storage.suits(each, claim))

    def _provisioning(self, claim: Object) -> list[Terms]:
        storage_class = self.objects["storageclasses"].get(class_of(claim))
        if not storage_class or self._reserved_volume(claim):
            return [[]]
        capacities = None
        if self.objects["csidrivers"].get(storage_class["provisioner"], {}).get("spec", {}).get("storageCapacity"):
            every = self.objects["csistoragecapacities"].values()
            capacities = [each for each in every if each["storageClassName"] == class_of(claim)]
        selectors = storage.provisioning_selectors(claim, storage_class, capacities)
        selected = annotation(claim, SELECTED_NODE)
        return [*selectors, [storage.nodes_named([selected])]] if selected else selectors

    def _reserved_volume(self, claim: Object) -> Object | None:
        named = self._reserved.get(key_of(claim["metadata"]), ())
        return next((volume for volume in named if storage.is_reserved_for(volume, claim)), None)

    def _driver_of(self, claim: Object) -> str:
        if volume := self.objects[VOLUMES].get(claim["spec"].get("volumeName", "")):
            return str(volume["spec"].get("csi", {}).get("driver", ""))
        return str(self.objects["storageclasses"].get(class_of(claim), {}).get("provisioner", ""))

    def _is_static(self, name: str) -> bool:
        return self.objects["storageclasses"].get(name, {}).get("provisioner") == storage.NO_PROVISIONER

    def _needs_a_free_volume(self, claim: Object) -> bool:
        return not storage.is_bound(claim) and self._is_static(class_of(claim)) and not self.is_under_way(claim)

    @cached_property
    def _choosy_claims(self) -> Mapping[str, Object]:
        """One of each sort that some free volume of its class does not suit, by the tag for those that do."""
        waiting = filter(self._needs_a_free_volume, self.objects[CLAIMS].values())
        sorts = {f"{_free_volumes(class_of(claim))} with {storage.wants_of(claim)}": claim for claim in waiting}
        free = list(filter(storage.is_available, self.objects[VOLUMES].values())) if sorts else []
        return {
            name: claim
            for name, claim in sorts.items()
            if any(class_of(volume) == class_of(claim) and not storage.suits(volume, claim) for volume in free)
        }

    @cached_property
    def _available(self) -> Mapping[tuple[str, str], list[Object]]:
        """By class and node."""
        found = defaultdict(list)
        for volume in sorted(filter(storage.is_available, self.objects[VOLUMES].values()), key=storage.size_of):
            for node in self.nodes.meeting(storage.node_terms(volume)):
                found[class_of(volume), node].append(volume)
        return found

    @cached_property
    def _reserved(self) -> Mapping[str, list[Object]]:
        """By the claim that they name."""
        found = defaultdict(list)
        for volume in self.objects[VOLUMES].values():
            if "name" in (claim := volume["spec"].get("claimRef") or {}):
                found[key_of(claim)].append(volume)
        return found

    @cached_property
    def _limited(self) -> set[str]:
        drivers = (each for node in self.objects["csinodes"].values() for each in node["spec"].get("drivers") or ())
        return {_attachments(each["name"]) for each in drivers if "count" in (each.get("allocatable") or {})}


def _attachments(driver: str) -> str:
    return f"attachments of {driver}"


def _free_volumes(storage_class: str) -> str:
    return f"free volumes of the class {storage_class}"

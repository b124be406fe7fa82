"""The cluster's ResourceClaims, their templates, and its DeviceClasses and ResourceSlices."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.devices.claims import claim_of
from gpufleet.translate.kubernetes.devices.model import Claim, Device, DeviceId
from gpufleet.translate.kubernetes.devices.slices import devices_in, pool_of
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.selectors import meets_a_term

DRA_API = "/apis/resource.k8s.io/v1"
DRA_KINDS = ("resourceslices", "deviceclasses", "resourceclaimtemplates", "resourceclaims")


def allocation_in(claim: Object) -> Object | None:
    allocation: Object | None = (claim.get("status") or {}).get("allocation")
    return allocation


def consumers_of(claim: Object) -> list[Object]:
    return list((claim.get("status") or {}).get("reservedFor") or ())


def reaches(allocation: Object, node: str, labels: Object) -> bool:
    selector = allocation.get("nodeSelector")
    return not selector or meets_a_term(selector["nodeSelectorTerms"], node, labels)


class ClaimCache:
    def __init__(self) -> None:
        self.classes: dict[str, Object] = {}
        self.claims: dict[tuple[str, str], Object] = {}  # by namespace and name, as is the next
        self._templates: dict[tuple[str, str], Object] = {}
        self._parsed: dict[str, Claim] = {}

    def update(self, changes: Mapping[str, Iterable[Change]]) -> None:
        _update(self._templates, changes["resourceclaimtemplates"])
        _update(self.claims, changes["resourceclaims"])
        for raw, gone in _gone_first(changes["deviceclasses"]):
            self._parsed.clear()
            self.classes.pop(raw["metadata"]["name"], None)
            if not gone:
                self.classes[raw["metadata"]["name"]] = raw.get("spec") or {}

    def existing(self, pod: Pod) -> list[Object]:
        """Those of the pod's claims that exist."""
        keys = dict.fromkeys((pod.namespace, name) for _, name in pod.resource_claims)
        return [self.claims[key] for key in keys if key in self.claims]

    def expected(self, pod: Pod) -> list[Object]:
        """Its claims. One that has yet to be made from a template has no uid. `ValueError` says what is missing."""
        claims: list[Object] = []
        for entry, name in pod.resource_claims:
            source = entry.get("resourceClaimTemplateName")
            if claim := self.claims.get((pod.namespace, name)):
                claims += [claim] * (claim not in claims)
            elif source and (template := self._templates.get((pod.namespace, source))):
                claims.append({"metadata": {"uid": ""}, "spec": template["spec"]["spec"]})
            else:
                missing = f"ResourceClaimTemplate {source}" if source else f"ResourceClaim {name or entry['name']}"
                raise ValueError(f"there is no {missing}")
        return claims

    def why_not_ready(self, pods: Iterable[Pod]) -> str:
        """Why a claim cannot be reserved for its pod yet. A pod that is only expected has no status."""
        entries = [(pod, *each) for pod in pods if "status" in pod.raw for each in pod.resource_claims]
        for pod, entry, name in entries:
            if (claim := self.claims.get((pod.namespace, name))) is None:
                return f"its ResourceClaim {name or entry['name']} has not been made"
            if "deletionTimestamp" in claim["metadata"]:
                return f"its ResourceClaim {name} is being deleted"
            owners = [owner["uid"] for owner in claim["metadata"].get("ownerReferences") or ()]
            if "resourceClaimTemplateName" in entry and pod.uid not in owners:
                return f"the ResourceClaim {name} was made for another pod"
        return ""

    def parsed(self, claim: Object) -> Claim:
        if (key := json.dumps(claim["spec"])) not in self._parsed:
            self._parsed[key] = claim_of(claim["spec"], self.classes)
        return self._parsed[key]


class SliceCache:
    def __init__(self) -> None:
        self.devices: dict[DeviceId, Device] = {}
        self.by_node: dict[str, list[Device]] = {}  # those that several nodes reach are under a blank name
        self._slices: defaultdict[tuple[str, str], dict[str, Object]] = defaultdict(dict)  # by pool and uid
        self._by_pool: dict[tuple[str, str], list[Device]] = {}

    def update(self, changes: Iterable[Change]) -> set[str]:
        """Returns the keys of `by_node` that may have changed."""
        pools, nodes = set(), set[str]()
        for raw, gone in changes:
            pools.add(pool := pool_of(raw))
            self._slices[pool].pop(raw["metadata"]["uid"], None)
            if not gone:
                self._slices[pool][raw["metadata"]["uid"]] = raw
        for pool in pools:
            before, self._by_pool[pool] = self._by_pool.get(pool, []), devices_in(list(self._slices[pool].values()))
            nodes |= {device.node for device in (*before, *self._by_pool[pool])}
            if not self._slices[pool]:
                del self._slices[pool], self._by_pool[pool]
        if nodes:
            self.devices = {each.id: each for pool in sorted(self._by_pool) for each in self._by_pool[pool]}
            self.by_node = {}
            for device in self.devices.values():
                self.by_node.setdefault(device.node, []).append(device)
        return nodes


def _gone_first(changes: Iterable[Change]) -> list[Change]:
    """A deleted object's name can be used again."""
    return sorted(changes, key=lambda change: not change.gone)


def _update(objects: dict[tuple[str, str], Object], changes: Iterable[Change]) -> None:
    for raw, gone in _gone_first(changes):
        key = raw["metadata"]["namespace"], raw["metadata"]["name"]
        objects.pop(key, None)
        if not gone:
            objects[key] = raw

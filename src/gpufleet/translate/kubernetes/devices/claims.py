"""ResourceClaims: what their specs request, and the allocations in their status."""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from gpufleet.translate.kubernetes.devices.model import (
    Amounts,
    Claim,
    Constraint,
    Device,
    DeviceId,
    DeviceRequest,
    Grant,
)
from gpufleet.translate.kubernetes.devices.search import applies_to
from gpufleet.translate.kubernetes.objects import Object, parse_quantity
from gpufleet.translate.kubernetes.selectors import tolerates

_KNOWN_FIELDS = {
    *("name", "deviceClassName", "selectors", "allocationMode", "count", "adminAccess", "tolerations", "capacity"),
    *("requests", "matchAttribute", "distinctAttribute", "cel"),
}

Classes = Mapping[str, Object]
"""The specs of the DeviceClasses, by name."""


def claim_of(spec: Object, classes: Classes) -> Claim:
    """`ValueError` says why it cannot be allocated anywhere."""
    constraints = []
    for each in (spec.get("devices") or {}).get("constraints") or ():
        _check_fields(each)
        attribute = each.get("matchAttribute") or each["distinctAttribute"]
        constraints.append(Constraint(attribute, each.get("requests") or (), "distinctAttribute" in each))
    return Claim([[_request(*each, classes) for each in named.items()] for named in _alternatives(spec)], constraints)


def in_class(device_class: Object, device: Device) -> bool:
    return _selects_all(device_class.get("selectors") or (), device)


def allocation_of(claim: Object, grants: Sequence[Grant], classes: Classes, node: str) -> Object:
    """The `status.allocation` that gives a claim these devices. The classes' configuration comes before its own."""
    requests = {name: request for named in _alternatives(claim["spec"]) for name, request in named.items()}
    used = list(dict.fromkeys(grant.request for grant in grants))
    config = [
        {"source": "FromClass", "requests": [name], **each}
        for name in used
        for each in classes[requests[name]["deviceClassName"]].get("config") or ()
    ]
    config += [
        {"source": "FromClaim", **each}
        for each in (claim["spec"].get("devices") or {}).get("config") or ()
        if any(applies_to(each.get("requests") or (), name) for name in used)
    ]
    results = [_result(grant, requests[grant.request], claim["metadata"]["uid"]) for grant in grants]
    allocation: dict[str, Any] = {"devices": {"results": results, "config": config}}
    if term := _node_term([grant.device for grant in grants], node):
        allocation["nodeSelector"] = {"nodeSelectorTerms": [term]}
    return allocation


def grants_in(allocation: Object, devices: Mapping[DeviceId, Device]) -> list[Grant]:
    """A device that is no longer published is left out."""
    grants = []
    for result in (allocation.get("devices") or {}).get("results") or ():
        if device := devices.get(DeviceId(result["driver"], result["pool"], result["device"])):
            consumed = _amounts(result.get("consumedCapacity")) if "shareID" in result else None
            grants.append(Grant(result["request"], device, consumed, bool(result.get("adminAccess"))))
    return grants


def _alternatives(spec: Object) -> Iterator[dict[str, Object]]:
    """For each request its alternatives, by the names that they have in an allocation."""
    for request in (spec.get("devices") or {}).get("requests") or ():
        if "exactly" in request:
            yield {request["name"]: request["exactly"]}
        elif "firstAvailable" in request:
            yield {f"{request['name']}/{each['name']}": each for each in request["firstAvailable"]}
        else:
            raise ValueError(f"gpufleet does not implement the kind of the device request {request['name']}")


def _check_fields(part: Object) -> None:
    if unknown := sorted(part.keys() - _KNOWN_FIELDS):
        raise ValueError(f"gpufleet does not implement {unknown[0]} in a ResourceClaim")


def _request(name: str, request: Object, classes: Classes) -> DeviceRequest:
    if (device_class := classes.get(request["deviceClassName"])) is None:
        raise ValueError(f"there is no DeviceClass {request['deviceClassName']}")
    if (mode := request.get("allocationMode") or "ExactCount") not in ("ExactCount", "All"):
        raise ValueError(f"gpufleet does not implement the allocationMode {mode}")
    selectors = [*(device_class.get("selectors") or ()), *(request.get("selectors") or ())]
    for part in (request, *selectors):
        _check_fields(part)
    wanted = _amounts((request.get("capacity") or {}).get("requests"))

    def accepts(device: Device) -> bool:
        return (
            _selects_all(selectors, device)
            and all(tolerates(request.get("tolerations") or (), taint) for taint in device.taints)
            and all(key in device.capacity and amount <= device.capacity_of(key) for key, amount in wanted.items())
            and not (device.shareable and len(_consumed(wanted, device)) < len(device.capacity))
        )

    count = None if mode == "All" else request.get("count", 1)
    return DeviceRequest(name, accepts, count, partial(_consumed, wanted), bool(request.get("adminAccess")))


def _selects_all(selectors: Sequence[Object], device: Device) -> bool:
    from gpufleet.translate.kubernetes.devices.cel import selects

    return all("cel" in selector and selects(selector["cel"]["expression"], device) for selector in selectors)


def _consumed(wanted: Amounts, device: Device) -> Amounts:
    """A capacity whose policy forbids the wanted amount is left out."""
    amounts = {name: _by_policy(wanted.get(name), capacity) for name, capacity in device.capacity.items()}
    return {name: amount for name, amount in amounts.items() if amount is not None}


def _by_policy(wanted: Fraction | None, capacity: Object) -> Fraction | None:
    """A request is rounded up to a valid amount. With none it gets the default, or else everything."""
    policy = capacity.get("requestPolicy") or {}
    if wanted is None:
        return parse_quantity(policy.get("default", capacity["value"]))
    if values := policy.get("validValues"):
        return min((value for value in map(parse_quantity, values) if value >= wanted), default=None)
    bounds = _amounts(policy.get("validRange"))
    least = bounds.get("min", Fraction(0))
    amount = max(wanted, least)
    if step := bounds.get("step"):
        amount = least + math.ceil((amount - least) / step) * step
    return amount if amount <= bounds.get("max", amount) else None


def _result(grant: Grant, request: Object, claim_uid: str) -> Object:
    driver, pool, name = grant.device.id
    result: dict[str, Any] = {"request": grant.request, "driver": driver, "pool": pool, "device": name}
    result |= {key: request[key] for key in ("adminAccess", "tolerations") if request.get(key)}
    if grant.consumed is not None:
        result["shareID"] = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{claim_uid}/{grant.request}/{driver}/{pool}/{name}"))
        result["consumedCapacity"] = {key: _quantity(amount) for key, amount in grant.consumed.items()}
    return result


def _node_term(devices: Sequence[Device], node: str) -> Object:
    """The nodes that can reach all the devices. A slice's node selector has exactly one term."""
    if any(device.node or device.binds_to_node for device in devices):
        return {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    merged: dict[str, list[Object]] = {}
    for term in (term for device in devices for term in device.node_terms or ()):
        for kind, rules in term.items():
            merged[kind] = [*merged.get(kind, ()), *(rule for rule in rules if rule not in merged.get(kind, ()))]
    return merged


def _amounts(quantities: Object | None) -> dict[str, Fraction]:
    return {name: parse_quantity(value) for name, value in (quantities or {}).items()}


def _quantity(amount: Fraction) -> str:
    if amount.denominator != 1:
        return f"{math.ceil(amount * 10**9)}n"
    return f"{amount // 2**20}Mi" if amount and not amount % 2**20 else str(amount)

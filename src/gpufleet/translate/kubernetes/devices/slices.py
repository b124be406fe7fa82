"""The devices that DRA drivers publish in ResourceSlices, and which of them are GPUs or parts of one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction

from gpufleet.model.units import GPU
from gpufleet.translate.kubernetes.devices.mig import share_of_profile
from gpufleet.translate.kubernetes.devices.model import Device, DeviceId, SharedCounter
from gpufleet.translate.kubernetes.objects import Object, parse_quantity

_GPU_DRIVER = re.compile(r"\bv?gpus?\b")  # gpu.nvidia.com and gpu.amd.com, but not compute-domain.nvidia.com

_Limits = dict[tuple[str, str], Fraction]
"""By counter set and counter."""


def pool_of(resource_slice: Object) -> tuple[str, str]:
    return resource_slice["spec"]["driver"], resource_slice["spec"]["pool"]["name"]


def devices_by_node(slices: Iterable[Object]) -> dict[str, list[Device]]:
    pools, by_node = defaultdict(list), defaultdict(list)
    for each in slices:
        pools[pool_of(each)].append(each)
    for device in (device for pool in pools.values() for device in devices_in(pool)):
        by_node[device.node].append(device)
    return by_node


def devices_in(slices: Sequence[Object]) -> list[Device]:
    """From all the slices of one pool. Only its newest generation counts, and none if that names a device twice."""
    newest = max((each["spec"]["pool"].get("generation", 0) for each in slices), default=0)
    in_order = sorted(slices, key=lambda each: each["metadata"]["name"])
    specs = [each["spec"] for each in in_order if each["spec"]["pool"].get("generation", 0) == newest]
    limits = {
        (counter_set["name"], name): parse_quantity(counter["value"])
        for spec in specs
        for counter_set in spec.get("sharedCounters") or ()
        for name, counter in counter_set["counters"].items()
    }
    devices = [
        _device(spec, raw, limits, complete=len(specs) == spec["pool"].get("resourceSliceCount"))
        for spec in specs
        for raw in spec.get("devices") or ()
        if not raw.get("bindingConditions")  # its pod could be bound only once something else had prepared it
    ]
    return _with_cards(devices) if len({device.id for device in devices}) == len(devices) else []


def _device(spec: Object, raw: Object, limits: _Limits, complete: bool) -> Device:
    driver, pool = spec["driver"], spec["pool"]["name"]
    place = raw if spec.get("perDeviceNodeSelection") else spec
    counters = tuple(
        SharedCounter(
            ("counter", driver, pool, use["counterSet"], name),
            limits.get((use["counterSet"], name), Fraction(0)),
            parse_quantity(counter["value"]),
        )
        for use in raw.get("consumesCounters") or ()
        for name, counter in use["counters"].items()
    )
    return Device(
        DeviceId(driver, pool, raw["name"]),
        place.get("nodeName") or "",
        (place.get("nodeSelector") or {}).get("nodeSelectorTerms"),
        raw.get("attributes") or {},
        raw.get("capacity") or {},
        bool(raw.get("allowMultipleAllocations")),
        counters,
        tuple(taint for taint in raw.get("taints") or () if taint["effect"] in ("NoSchedule", "NoExecute")),
        bool(raw.get("bindsToNode")),
        complete,
    )


def _with_cards(devices: list[Device]) -> list[Device]:
    """Devices that draw on one set of counters for memory, or that name one parent, are parts of one card."""
    on_card = defaultdict(list)
    for device in devices:
        if device.node and _GPU_DRIVER.search(device.id.driver):
            memory = next((each.name[-2] for each in device.counters if "memory" in each.name[-1].lower()), "")
            card = memory or _text(device, "parentUUID") or device.id.name
            on_card[f"{device.id.driver}/{device.id.pool}/{card}"].append(device)
    gpus = {}
    for card, parts in on_card.items():
        common = set.intersection(*({each.name for each in part.counters if each.amount} for part in parts))
        for part in parts:
            gpus[part.id] = replace(part, card=card, share=_share(part, common), gpu_type=_text(part, "productName"))
    return [gpus.get(device.id, device) for device in devices]


def _share(part: Device, common: set[tuple[str, ...]]) -> int:
    """By the counters that all parts of the card draw on, so that parts which fit together never exceed one GPU."""
    if fractions := [each.amount / each.limit for each in part.counters if each.name in common and each.limit]:
        return max(min(int(GPU * min(fractions)), GPU), 1)
    return share_of_profile(_text(part, "profile"), _text(part, "productName"))


def _text(device: Device, attribute: str) -> str:
    return str((device.attribute(attribute) or {}).get("string", ""))

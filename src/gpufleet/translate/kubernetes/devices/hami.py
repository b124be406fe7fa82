"""Shares of a GPU through the device plugins of HAMi and of Volcano, which has a variant of HAMi's.

The plugin lists a node's cards in an annotation of the node. The scheduler names a card, its memory and its cores for
each container in an annotation of the pod, and the plugin sets the container up from that.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from gpufleet.translate.kubernetes.devices.model import (
    SLOTS,
    Amounts,
    Claim,
    Constraint,
    Device,
    DeviceId,
    DeviceRequest,
    Grant,
)
from gpufleet.translate.kubernetes.objects import QUANTITY, Object, parse_quantity

KAI_FRACTION, KAI_MEMORY = "gpu-fraction", "gpu-memory"
"""A pod's annotations: a fraction of a GPU's memory, or that many MiB."""

_CHOOSERS = {"type": "nvidia.com/{}use-gputype", "uuid": "nvidia.com/{}use-gpuuuid"}
_NUMA_BIND = "nvidia.com/numa-bind"


@dataclass(frozen=True)
class Plugin:
    """The names that one of the plugins uses: four resources of a container, and then annotations."""

    name: str
    count: str
    memory: str
    memory_percentage: str
    cores: str
    prefix: str
    register: str
    to_allocate: str
    allocated: str
    node_lock: str = ""


HAMI = Plugin(
    "HAMi",
    count="nvidia.com/gpu",
    memory="nvidia.com/gpumem",
    memory_percentage="nvidia.com/gpumem-percentage",
    cores="nvidia.com/gpucores",
    prefix="hami.io",
    register="hami.io/node-nvidia-register",
    to_allocate="hami.io/vgpu-devices-to-allocate",
    allocated="hami.io/vgpu-devices-allocated",
    node_lock="hami.io/mutex.lock",
)
VOLCANO_VGPU = Plugin(
    "Volcano",
    count="volcano.sh/vgpu-number",
    memory="volcano.sh/vgpu-memory",
    memory_percentage="volcano.sh/vgpu-memory-percentage",
    cores="volcano.sh/vgpu-cores",
    prefix="volcano.sh",
    register="volcano.sh/node-vgpu-register",
    to_allocate="volcano.sh/devices-to-allocate",
    allocated="volcano.sh/vgpu-ids-new",
)
PLUGINS = (HAMI, VOLCANO_VGPU)

SHARE_RESOURCES = frozenset(
    {"nvidia.com/priority", *(name for each in PLUGINS for name in (each.memory, each.memory_percentage, each.cores))}
)
"""They are counted for each card, and need not be among a node's allocatable resources."""

SHARE_ANNOTATIONS = (
    *(KAI_FRACTION, KAI_MEMORY, _NUMA_BIND, VOLCANO_VGPU.memory, VOLCANO_VGPU.memory_percentage, VOLCANO_VGPU.cores),
    *(key.format(negation) for key in _CHOOSERS.values() for negation in ("", "no")),
)
"""Those of a pod that size its shares or choose their cards."""


class ContainerShare(NamedTuple):
    """Of each of `cards`: `memory` in MiB or else a `fraction` of it, and a percentage of its `cores`."""

    cards: int
    memory: int
    fraction: Fraction
    cores: int

    def consumes(self, card: Device) -> Amounts:
        """Whoever has all of a card's cores has it alone."""
        memory = self.memory or max(int(self.fraction * card.capacity_of("memory")), 1)
        alone = self.cores >= 100
        slots = card.capacity_of(SLOTS) if alone else Fraction(1)
        return {"memory": Fraction(memory), "cores": Fraction(self.cores), SLOTS: slots}


def registered_cards(plugin: Plugin, node: str, register: str) -> list[Device]:
    """A card that is unhealthy, or is not shared in software, has no `card`. What cannot be read offers none."""
    try:
        cards = json.loads(register) if register.lstrip().startswith("[") else list(_listed_cards(plugin, register))
        return [_device(plugin, node, card) for card in cards]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def container_shares(plugin: Plugin, spec: Object, annotations: Mapping[str, str]) -> list[ContainerShare]:
    """One for each container, in the order in which the plugin numbers them. `ValueError` names a bad annotation.

    KAI's and Volcano's annotations size the share of a container that asks only for a number of cards.
    """
    shares = []
    for container in (*((spec.get("initContainers") or ()) if plugin is HAMI else ()), *spec["containers"]):
        resources = container.get("resources") or {}
        own = {**(resources.get("requests") or {}), **(resources.get("limits") or {})}
        stated, cards = {**annotations, **own}, int(_number(own, plugin.count))
        memory = int(_number(stated, plugin.memory) or _number(stated, KAI_MEMORY))
        fraction = _number(stated, plugin.memory_percentage) / 100 or _number(stated, KAI_FRACTION) or Fraction(1)
        whole = not memory and fraction == 1 and plugin is HAMI  # as HAMi's webhook completes such a container
        cores = min(int(_number(stated, plugin.cores)), 100) if plugin.cores in stated else 100 * whole
        shares.append(ContainerShare(cards, memory, fraction, cores))
    return shares


def share_claim(plugin: Plugin, shares: Sequence[ContainerShare], annotations: Mapping[str, str]) -> Claim:
    """Its requests are named by the numbers of their containers."""

    def accepts(card: Device) -> bool:
        return card.id.driver == plugin.prefix and bool(card.card) and _is_chosen(card, annotations)

    asking = {str(number): share for number, share in enumerate(shares) if share.cards}
    one_numa_node = annotations.get(_NUMA_BIND, "").casefold() == "true"
    return Claim(
        [[DeviceRequest(name, accepts, share.cards, share.consumes)] for name, share in asking.items()],
        [Constraint("numa", [name]) for name in asking if one_numa_node],
    )


def handshake(plugin: Plugin, node: str, containers: int, grants: Sequence[Grant], now: float) -> dict[str, str]:
    """The annotations from which the plugin learns what a pod has been given."""
    lists = [""] * containers
    for request, card, consumed, _ in grants:
        assert consumed is not None
        lists[int(request)] += f"{card.id.name},NVIDIA,{consumed['memory']},{consumed['cores']}:"
    devices = ";".join(lists) + ";" * (plugin is HAMI)
    own = {"vgpu-node": node, "vgpu-time": str(int(now)), "bind-time": str(int(now)), "bind-phase": "allocating"}
    own_keys = {f"{plugin.prefix}/{key}": value for key, value in own.items()}
    return own_keys | {plugin.to_allocate: devices, plugin.allocated: devices}


def granted_shares(allocated: str, cards: Sequence[Device]) -> list[Grant]:
    """From the annotation that any scheduler left on a bound pod."""
    by_id, grants = {card.id.name: card for card in cards}, []
    for number, container in enumerate(allocated.split(";")):
        for fields in (entry.split(",") for entry in container.split(":")):
            if len(fields) >= 4 and fields[0] in by_id and fields[2].isdecimal() and fields[3].isdecimal():
                share = ContainerShare(1, int(fields[2]), Fraction(1), int(fields[3]))
                grants.append(Grant(str(number), by_id[fields[0]], share.consumes(by_id[fields[0]])))
    return grants


def _listed_cards(plugin: Plugin, register: str) -> Iterator[Object]:
    columns = (
        "id count devmem devcore type numa health index mode" if plugin is HAMI else "id count devmem type health mode"
    )
    for entry in filter(None, register.strip().split(":")):
        card = dict(zip(columns.split(), entry.split(","), strict=False))
        yield card | {"health": card["health"] == "true"}


def _device(plugin: Plugin, node: str, card: Object) -> Device:
    usable = card.get("health") and card.get("mode", "") in ("", "hami-core", "mps")
    amounts = {"memory": card.get("devmem", 0), "cores": card.get("devcore", 100), SLOTS: card["count"]}
    return Device(
        DeviceId(plugin.prefix, node, card["id"]),
        node,
        attributes={"numa": {"int": int(card.get("numa", 0))}},
        capacity={name: {"value": str(int(amount))} for name, amount in amounts.items()},
        shareable=True,
        card=card["id"] if usable else "",
        gpu_type=card.get("type", "").replace("NVIDIA-NVIDIA", "NVIDIA").replace(" ", "-"),
    )


def _is_chosen(card: Device, annotations: Mapping[str, str]) -> bool:
    """By the pod's lists of the types and the UUIDs to use, and not to use. A part of a type's name will do."""
    for kind, key in _CHOOSERS.items():
        for negation in ("", "no"):
            words = [word.strip().upper() for word in annotations.get(key.format(negation), "").split(",")]
            named = any(
                word.replace(" ", "-") in card.gpu_type.upper() if kind == "type" else word == card.card.upper()
                for word in filter(None, words)
            )
            if any(words) and named == bool(negation):
                return False
    return True


def _number(stated: Object, key: str) -> Fraction:
    text = str(stated.get(key, 0))
    if not QUANTITY.fullmatch(text) or parse_quantity(text) < 0:
        raise ValueError(f"{key} is '{text:.40}'. Write a number")
    return parse_quantity(text)

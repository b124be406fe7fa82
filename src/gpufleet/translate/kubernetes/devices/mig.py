"""MIG slices that a device plugin hands out, as parts of the cards that they are cut from."""

import re
from collections.abc import Mapping

from gpufleet.model.units import GPU
from gpufleet.translate.amounts import MOST_GPUS_IN_A_NODE
from gpufleet.translate.kubernetes.devices.model import Claim, Device, DeviceId, DeviceRequest

MIG = "nvidia.com/mig"
"""Stands for the resources of all sizes of slice, such as `nvidia.com/mig-3g.40gb`."""

_PROFILE = re.compile(r"(?:(\d)c\.)?([1-7])g\.(\d+)gb")
_CARD_MEMORY = re.compile(r"(\d+)GB")
_FOUR_SLICES = re.compile(r"\bA30\b|RTX.PRO.6000", re.IGNORECASE)


def is_mig(resource: str) -> bool:
    return resource.startswith(f"{MIG}-")


def share_of_profile(profile: str, product: str = "") -> int:
    """In thousandths of a card. What is no MIG profile is a whole one."""
    match = _PROFILE.search(profile)
    return min(GPU * int(match[1] or match[2]) // _slices_in(product), GPU) if match else GPU


def slices_per_card(profile: str, product: str) -> int:
    """Under the single strategy, where a card has as many slices of one profile as its SMs and its memory allow."""
    if not (match := _PROFILE.search(profile)):
        return 1
    memory = _CARD_MEMORY.search(product)
    by_memory = round(int(memory[1]) / max(int(match[3]), 1)) if memory else GPU
    return max(min(_slices_in(product) // int(match[2]), by_memory), 1) * (int(match[2]) // int(match[1] or match[2]))


def mig_devices(node: str, counts: Mapping[str, int], labels: Mapping[str, str], cards: int) -> list[Device]:
    """Under the mixed strategy. A node does not say which card a slice is on, so they are spread evenly.

    That is over the stated number of `cards`, or else over the fewest that hold them.
    """
    product = labels.get("nvidia.com/gpu.product", "")
    slices: list[tuple[int, str, int]] = []  # the share, the resource, and the number of its time-sliced replicas
    for resource, count in counts.items():
        stated = labels.get(f"{resource.removesuffix('.shared')}.replicas", "")
        replicas = max(int(stated), 1) if stated.isdecimal() else 1
        if count > 7 * MOST_GPUS_IN_A_NODE:
            raise ValueError(f"A node cannot have {count:,} of {resource}.")
        slices += [(share_of_profile(resource, product), resource, replicas)] * max(count // replicas, 1)
    slices.sort(reverse=True)
    used = [0] * max(min(cards, len(slices)), -(-sum(share for share, _, _ in slices) // GPU))
    devices: list[Device] = []
    for share, resource, replicas in slices:
        if min(used) + share > GPU:
            used.append(0)
        used[card := used.index(min(used))] += share
        for _ in range(replicas):
            identity = DeviceId(resource, node, str(len(devices)))
            devices.append(Device(identity, node, card=f"mig-{card}", share=share // replicas or 1, gpu_type=product))
    return devices


def mig_claim(resource: str, count: int) -> Claim:
    return Claim([[DeviceRequest(resource, lambda device: device.id.driver == resource, count)]])


def _slices_in(product: str) -> int:
    return 4 if _FOUR_SLICES.search(product) else 7

"""Devices that are no GPUs, as a count for each node and class, so that the pass can place and preempt by them."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from gpufleet.backends.kubernetes.state.devices.claims import ClaimCache
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.model.rules import Tag
from gpufleet.translate.kubernetes.devices.claims import in_class
from gpufleet.translate.kubernetes.devices.model import Device


class DeviceLimits:
    """A class is counted if each of its devices is on one node and has one user. A request's selectors are not read."""

    def __init__(self, claims: ClaimCache) -> None:
        self._claims = claims
        self._counts: dict[str, Counter[str]] = {}  # by class and node

    def __bool__(self) -> bool:
        return bool(self._counts)

    def update(self, devices: Iterable[Device]) -> None:
        """The slices or the classes have changed."""
        gpus, others, counts = list[Device](), list[Device](), {}
        for device in devices:
            (gpus if device.card else others).append(device)
        for name, spec in self._claims.classes.items():
            with suppress(ValueError):
                members = [device for device in others if in_class(spec, device)]
                are_plain = members and all(device.node and not device.shareable for device in members)
                if are_plain and not any(in_class(spec, device) for device in gpus):
                    counts[name] = Counter(device.node for device in members)
        self._counts = counts

    def of_node(self, node: str) -> dict[str, int]:
        return {_tag_name(name): counts[node] for name, counts in self._counts.items()}

    def tags_of(self, pod: Pod) -> list[Tag]:
        amounts = Counter[tuple[str, str]]()
        with suppress(ValueError):  # it then waits, for that reason
            for claim in self._claims.expected(pod) if self and pod.resource_claims else ():
                metadata = claim["metadata"]
                is_own = not metadata["uid"] or any(o["uid"] == pod.uid for o in metadata.get("ownerReferences") or ())
                for request in (claim["spec"].get("devices") or {}).get("requests") or ():
                    exact = request.get("exactly") or {}
                    if exact.get("deviceClassName") in self._counts and not exact.get("adminAccess"):
                        key = _tag_name(exact["deviceClassName"]), "" if is_own else metadata["uid"]
                        amounts[key] += exact.get("count", 1)
        return [Tag(name, amount, shared) for (name, shared), amount in amounts.items()]

    def are_exceeded(self, node: str, pods: Iterable[Pod]) -> bool:
        tags = [tag for pod in pods for tag in self.tags_of(pod)]
        used = Counter[str]()
        for tag in (*(tag for tag in tags if not tag.shared), *{tag for tag in tags if tag.shared}):
            used[tag.name] += tag.amount
        return any(used[name] > limit for name, limit in self.of_node(node).items())


def _tag_name(device_class: str) -> str:
    return f"devices of the class {device_class}"

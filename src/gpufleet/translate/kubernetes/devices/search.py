"""Finds devices for all of a pod's claims on one node, by a depth-first search as kube-scheduler does."""

from collections.abc import Sequence

from gpufleet.translate.kubernetes.devices.model import Claim, Constraint, Device, DeviceRequest, Grant, Usage

_MOST_DEVICES = 32  # that the status of one ResourceClaim can list
_MOST_STEPS = 20_000  # constraints can make the search exponential, and it runs on the cluster's one thread


def find_devices(claims: Sequence[Claim], devices: Sequence[Device], usage: Usage) -> list[list[Grant]] | None:
    """The grants of each claim, or None if they do not all fit. Earlier devices are preferred.

    `usage` is left as it was. `ValueError` says that a selector cannot be evaluated.
    """
    search = _Search(claims, devices, usage)
    return search.grants if search.meet_requests(0) else None


class _Search:
    def __init__(self, claims: Sequence[Claim], devices: Sequence[Device], usage: Usage) -> None:
        self.grants: list[list[Grant]] = [[] for _ in claims]
        self._claims, self._usage, self._steps = claims, usage, 0
        self._requests = [
            (number, [(request, _candidates(request, devices)) for request in alternatives])
            for number, claim in enumerate(claims)
            for alternatives in claim.requests
        ]

    def meet_requests(self, position: int) -> bool:
        """Those from this position on."""
        if position == len(self._requests):
            return True
        claim, alternatives = self._requests[position]
        for request, candidates in alternatives:
            count = len(candidates) if request.count is None else request.count
            free = list(filter(self._usage.has_room, candidates))
            if 0 < count <= _MOST_DEVICES - len(self.grants[claim]) and self._take(position, free, count):
                return True
        return False

    def _take(self, position: int, candidates: list[Grant], count: int) -> bool:
        if not count:
            return self.meet_requests(position + 1)
        claim = self._requests[position][0]
        chosen, constraints = self.grants[claim], self._claims[claim].constraints
        for index, grant in enumerate(candidates[: max(len(candidates) - count + 1, 0)]):
            self._steps += 1
            if self._steps > _MOST_STEPS:
                return False
            if self._usage.has_room(grant) and all(_allows(each, grant, chosen) for each in constraints):
                chosen.append(grant)
                self._usage.add(grant)
                found = self._take(position, candidates[index + 1 :], count - 1)
                self._usage.add(grant, -1)
                if found:
                    return True
                chosen.pop()
        return False


def _candidates(request: DeviceRequest, devices: Sequence[Device]) -> list[Grant]:
    """What "all" means is not known while a driver has published only a part of its pool."""
    accepted = [device for device in devices if request.accepts(device)]
    if request.count is None and not all(device.pool_is_complete for device in accepted):
        return []
    return [
        Grant(request.name, device, request.consumes(device) if device.shareable else None, request.admin)
        for device in accepted
    ]


def _allows(constraint: Constraint, grant: Grant, chosen: list[Grant]) -> bool:
    if not applies_to(constraint.requests, grant.request):
        return True
    value = grant.device.attribute(constraint.attribute)
    peers = (each.device for each in chosen if applies_to(constraint.requests, each.request))
    return value is not None and all(
        (peer.attribute(constraint.attribute) == value) != constraint.distinct for peer in peers
    )


def applies_to(names: Sequence[str], request: str) -> bool:
    """No names mean all requests. A request's name also stands for its alternatives, `REQUEST/ALTERNATIVE`."""
    return not names or request in names or request.partition("/")[0] in names

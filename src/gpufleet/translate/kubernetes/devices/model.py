"""Devices, the requests for them, and how much of each is in use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from gpufleet.model.units import GPU
from gpufleet.translate.kubernetes.objects import Object, parse_quantity

SLOTS = "slots"
"""A capacity that limits the number of a device's users, and is no measure of their shares."""

Amounts = Mapping[str, Fraction]


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str


class SharedCounter(NamedTuple):
    """Something that overlapping devices draw on, such as the memory of the GPU that they are partitions of."""

    name: tuple[str, ...]
    limit: Fraction
    amount: Fraction


@dataclass(frozen=True)
class Device:
    """`attributes` and `capacity` are as in a ResourceSlice. A device that is `share` of a GPU names its `card`."""

    id: DeviceId
    node: str = ""  # blank if several nodes can reach it
    node_terms: Sequence[Object] | None = None  # which those are; None means all
    attributes: Mapping[str, Object] = field(default_factory=dict)
    capacity: Mapping[str, Object] = field(default_factory=dict)
    shareable: bool = False
    counters: tuple[SharedCounter, ...] = ()
    taints: tuple[Object, ...] = ()
    binds_to_node: bool = False
    pool_is_complete: bool = True
    card: str = ""
    share: int = GPU
    gpu_type: str = ""

    def attribute(self, name: str) -> Object | None:
        """The driver's own domain may be left out of a name, both here and in the slice."""
        short = name.removeprefix(f"{self.id.driver}/")
        return self.attributes.get(short) or self.attributes.get(f"{self.id.driver}/{short}")

    def capacity_of(self, name: str) -> Fraction:
        return parse_quantity(self.capacity[name]["value"])


@dataclass(frozen=True)
class DeviceRequest:
    """`count` of the devices that it `accepts`, or with None all of them.

    `consumes` gives what it takes of a shareable device's capacities.
    """

    name: str
    accepts: Callable[[Device], bool]
    count: int | None = 1
    consumes: Callable[[Device], Amounts] = lambda device: {}
    admin: bool = False  # for monitoring: it neither needs a device to be free nor takes it


class Constraint(NamedTuple):
    """The devices of these requests, or of all, have an attribute whose values are equal, or else `distinct`."""

    attribute: str
    requests: Sequence[str] = ()
    distinct: bool = False


class Claim(NamedTuple):
    """Each of the `requests` is a list of alternatives, the most wanted first."""

    requests: Sequence[Sequence[DeviceRequest]]
    constraints: Sequence[Constraint] = ()


class Grant(NamedTuple):
    """A device, or the `consumed` part of a shareable one, given to a request."""

    request: str
    device: Device
    consumed: Amounts | None = None
    admin: bool = False

    @property
    def share(self) -> int:
        """In thousandths of its card. Of a shareable device it is the largest share of any capacity."""
        device = self.device
        if self.admin or not device.card:
            return 0
        limits = {name: device.capacity_of(name) for name in device.capacity if name != SLOTS}
        parts = [amount / limits[name] for name, amount in (self.consumed or {}).items() if limits.get(name)]
        return max(int(device.share * min(max(parts, default=1), 1)), 1)


def shares_by_card(grants: Iterable[Grant]) -> Counter[str]:
    shares = Counter[str]()
    for grant in grants:
        shares[grant.device.card] += grant.share
    return +shares


class Usage:
    """What a set of grants takes of devices, their capacities and their counters."""

    def __init__(self) -> None:
        self._users = Counter[DeviceId]()
        self._exclusive = Counter[DeviceId]()
        self._consumed: defaultdict[tuple[str, ...], Fraction] = defaultdict(Fraction)

    def has_room(self, grant: Grant) -> bool:
        device, users = grant.device, self._users[grant.device.id]
        if grant.admin:
            return True
        if users and (grant.consumed is None or self._exclusive[device.id]):
            return False
        consumed = (grant.consumed or {}).items()
        wanted = [SharedCounter((*device.id, name), device.capacity_of(name), amount) for name, amount in consumed]
        wanted += () if users else device.counters
        return all(self._consumed.get(name, 0) + amount <= limit for name, limit, amount in wanted)

    def add(self, grant: Grant, sign: int = 1) -> None:
        """With a `sign` of -1, take it away again. A device draws on its counters once, however many use it."""
        if grant.admin:
            return
        device, was_used = grant.device, bool(self._users[grant.device.id])
        self._users[device.id] += sign
        self._exclusive[device.id] += sign * (grant.consumed is None)
        for name, amount in (grant.consumed or {}).items():
            self._consumed[*device.id, name] += sign * amount
        for counter in device.counters if was_used != bool(self._users[device.id]) else ():
            self._consumed[counter.name] += sign * counter.amount

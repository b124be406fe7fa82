"""A job's routes as what each switch must do with packets, in addresses and interfaces."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple
from urllib.parse import quote

from gpufleet.formats.routes.addresses import Address, Addresses, InterfaceSlot, Port
from gpufleet.formats.routes.job import JobRoutes
from gpufleet.model.errors import InputError

Network = IPv4Network | IPv6Network

_LONGEST_NAME = 120  # FRR reads what is left of an overlong comment as a command


class Rule(NamedTuple):
    destination: Network | None  # None matches all
    port: Port


class Sender(NamedTuple):
    """One GPU's packets as they come in by one interface. What no rule matches is routed as usual."""

    address: Address
    number: int  # among the cluster's GPUs
    interface: str
    slot: InterfaceSlot
    rules: list[Rule]


@dataclass(frozen=True)
class Switch:
    """A leaf or a spine."""

    leaf: str | None
    spine: int | None
    senders: list[Sender] = field(default_factory=list)

    def __str__(self) -> str:
        return f"spine {self.spine}" if self.leaf is None else f"leaf {quoted_name(self.leaf)}"


def quoted_name(name: str) -> str:
    """A user's name for a comment, with nothing in it that a shell or FRR could act on."""
    return quote(name, safe="/:@+=,", errors="replace")[:_LONGEST_NAME]


def switches_of(routes: JobRoutes, addresses: Addresses) -> list[Switch]:
    """Those that need rules: leaves in order of ranks, then spines."""
    if routes.patches:
        raise InputError(
            f"Job {routes.job} ran on links that optical switches joined up for it, so its next hops are not those "
            "of the cabling. Use --format json, which lists the patches and the routes over them."
        )
    ranks = routes.ranks
    ports = [addresses.to_gpu(node, gpu) for node, gpu, _ in ranks]
    hosts: list[Any] = [ip_network(port.peer) for port in ports]  # of one family, which types cannot say
    to_spine, to_leaf = cache(addresses.to_spine), cache(addresses.to_leaf)

    @cache
    def exactly(targets: tuple[int, ...]) -> list[Network]:
        return list(collapse_addresses(hosts[target] for target in targets))

    def pinned(hops: Iterable[tuple[Port, int]]) -> list[Rule]:
        targets: dict[Port, list[int]] = {}
        for port, target in hops:
            targets.setdefault(port, []).append(target)
        return [Rule(network, port) for port, its in targets.items() for network in exactly(tuple(its))]

    @cache
    def beyond(leaf: str) -> Sequence[Network | None]:
        """Matches for all that leaves a leaf. The source alone would send the rest up to a spine and back too.

        An exception for the rest will not do: FRR 8.4 accepts a rule that leads to the default VRF, and drops it.
        """
        near = [port.peer for port, rank in zip(ports, ranks, strict=True) if rank.leaf == leaf]
        far = [port.peer for port, rank in zip(ports, ranks, strict=True) if rank.leaf != leaf]
        return list(_cover(far, near)) if len(near) > 1 else [None]

    def sender(rank: int, interface: str, slot: InterfaceSlot, rules: list[Rule]) -> Sender:
        return Sender(ports[rank].peer, addresses.number(*ranks[rank][:2]), interface, slot, rules)

    leaves: dict[str, Switch] = {}
    for source, group in groupby(routes.routes, attrgetter("source")):
        node, gpu, leaf = ranks[source]
        assert leaf is not None
        hops = {route.target: to_spine(leaf, route.uplink) for route in group}
        rules = pinned((port, target) for target, port in hops.items() if target is not None)
        if None in hops:
            rules += [Rule(network, hops[None]) for network in beyond(leaf)]
        switch = leaves.setdefault(leaf, Switch(leaf, None))
        switch.senders.append(sender(source, ports[source].interface, addresses.slot_at_leaf(node, gpu), rules))

    spines: dict[int, Switch] = {}
    by_arrival = attrgetter("spine", "source", "up")
    for (spine, source, up), spine_routes in groupby(sorted(routes.spine_routes, key=by_arrival), by_arrival):
        node, gpu, leaf = ranks[source]
        rules = pinned((to_leaf(ranks[each.target].leaf, each.down), each.target) for each in spine_routes)
        switch = spines.setdefault(spine, Switch(None, spine))
        switch.senders.append(sender(source, to_leaf(leaf, up).interface, addresses.slot_at_spine(node, gpu), rules))
    return [*leaves.values(), *spines.values()]


def _cover(inside: Sequence[Address], outside: Sequence[Address]) -> Iterator[Network]:
    """The fewest networks that hold all of `inside` and none of `outside`, each no larger than it need be."""
    low, high = min(inside, key=int), max(inside, key=int)
    network = ip_network(low).supernet((int(low) ^ int(high)).bit_length())
    if not (within := [address for address in outside if address in network]):
        yield network
        return
    for half in network.subnets():
        yield from _cover([address for address in inside if address in half], within)

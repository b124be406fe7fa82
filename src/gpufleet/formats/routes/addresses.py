"""The addresses and interfaces of a fabric's cables: from the user's table, or made up."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from ipaddress import IPv4Address, IPv6Address, ip_interface
from pathlib import Path
from typing import NamedTuple

from gpufleet.formats.table import Table, columns, read_table
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Cluster, Fabric

Address = IPv4Address | IPv6Address

_COLUMNS = [
    "cluster",
    "node",
    "gpu",
    "leaf",
    "spine",
    "link",
    "address",
    "interface",
    "leaf_address",
    "spine_interface",
]
# Narrower than what Linux allows, so that a name needs no quoting in a shell, and FRR has none.
_INTERFACE = re.compile(r"\w[\w.-]{0,14}", re.ASCII)
_MADE_UP_GPUS, _MADE_UP_UPLINKS = IPv4Address("10.0.0.0"), IPv4Address("100.64.0.0")


class Port(NamedTuple):
    """An interface of a switch, and the address at the other end of its cable."""

    interface: str
    peer: Address


class InterfaceSlot(NamedTuple):
    """A GPU's number among all that send through one interface. Numbering by it keeps jobs' rules apart."""

    number: int
    among: int


class Addresses(ABC):
    made_up: bool

    def __init__(self, cluster: Cluster, fabric: Fabric) -> None:
        self.fabric = fabric
        self._leaf_numbers = {leaf: number for number, leaf in enumerate(fabric.leaves)}
        self._sizes = [0] * len(fabric.leaves)
        self._firsts: dict[str, tuple[int, int, int]] = {}  # leaf, and GPUs before the node there and in the cluster
        before = 0
        for node, leaf in zip(cluster.nodes, fabric.leaf_of, strict=True):
            self._firsts[node.name] = leaf, self._sizes[leaf], before
            self._sizes[leaf] += node.gpus
            before += node.gpus

    @abstractmethod
    def to_gpu(self, node: str, gpu: int) -> Port:
        """The leaf's port."""

    @abstractmethod
    def to_spine(self, leaf: str, uplink: int) -> Port:
        """The leaf's end of an uplink."""

    @abstractmethod
    def to_leaf(self, leaf: str, uplink: int) -> Port:
        """The spine's end."""

    @abstractmethod
    def slot_at_leaf(self, node: str, gpu: int) -> InterfaceSlot: ...

    def slot_at_spine(self, node: str, gpu: int) -> InterfaceSlot:
        leaf, before, _ = self._firsts[node]
        return InterfaceSlot(before + gpu, self._sizes[leaf])

    def number(self, node: str, gpu: int) -> int:
        """Among all the cluster's GPUs."""
        return self._firsts[node][2] + gpu


class MadeUpAddresses(Addresses):
    """GPU p of leaf l is 10.0.l.p, and each uplink has a /31 from 100.64.0.0 on, with the leaf's address first."""

    made_up = True

    def __init__(self, cluster: Cluster, fabric: Fabric) -> None:
        super().__init__(cluster, fabric)
        self._bits_of_a_leaf = max(8, (max(self._sizes) - 1).bit_length())

    def to_gpu(self, node: str, gpu: int) -> Port:
        leaf, before, _ = self._firsts[node]
        return Port(f"gpu{before + gpu}", _MADE_UP_GPUS + (leaf << self._bits_of_a_leaf) + before + gpu)

    def to_spine(self, leaf: str, uplink: int) -> Port:
        return Port(f"up{uplink}", self.to_leaf(leaf, uplink).peer + 1)

    def to_leaf(self, leaf: str, uplink: int) -> Port:
        number = self._leaf_numbers[leaf]
        address = _MADE_UP_UPLINKS + 2 * (number * self.fabric.uplinks + uplink)
        return Port(f"leaf{number}-{uplink % self.fabric.links}", address)

    def slot_at_leaf(self, node: str, gpu: int) -> InterfaceSlot:
        return InterfaceSlot(0, 1)


class ListedAddresses(Addresses):
    """A table with a row for each cable. It may have more than the cluster, and lack those that are not asked for."""

    made_up = False

    def __init__(self, cluster: Cluster, fabric: Fabric, path: Path) -> None:
        super().__init__(cluster, fabric)
        self._table = table = read_table(path, _COLUMNS)
        for name in ("node", "gpu", "leaf", "spine", "address", "interface"):
            _require(table, name)
        self._family: int | None = None
        self._gpu_rows: dict[tuple[str, int], int] = {}
        self._uplink_rows: dict[tuple[str, int], int] = {}
        self._index_rows(cluster.name)
        self._gpus = {key: self._port(row, "interface", "address") for key, row in self._gpu_rows.items()}
        self._refuse_shared_addresses()

        # Several GPUs come in by one interface where that is a VLAN's.
        entries = {(node, gpu): (self._firsts[node][0], port.interface) for (node, gpu), port in self._gpus.items()}
        sharing, taken = Counter(entries.values()), Counter[tuple[int, str]]()
        self._slots: dict[tuple[str, int], InterfaceSlot] = {}
        for key, entry in sorted(entries.items()):
            self._slots[key] = InterfaceSlot(taken[entry], sharing[entry])
            taken[entry] += 1

    def to_gpu(self, node: str, gpu: int) -> Port:
        if (node, gpu) not in self._gpus:
            raise InputError(f"{self._table.path}: no row has node {node} and gpu {gpu}. Add one; GPUs count from 0.")
        return self._gpus[node, gpu]

    def to_spine(self, leaf: str, uplink: int) -> Port:
        return self._port(self._uplink_row(leaf, uplink), "interface", "address")

    def to_leaf(self, leaf: str, uplink: int) -> Port:
        for name in ("spine_interface", "leaf_address"):
            _require(self._table, name, " Parallel links need rules at the spines.")
        return self._port(self._uplink_row(leaf, uplink), "spine_interface", "leaf_address")

    def slot_at_leaf(self, node: str, gpu: int) -> InterfaceSlot:
        return self._slots[node, gpu]

    def _index_rows(self, cluster: str) -> None:
        table, fabric = self._table, self.fabric
        numbers = [columns.whole_numbers(table, name) for name in ("gpu", "spine", "link") if name in table.cells]
        for row, cells in enumerate(table.cells.with_columns(numbers).iter_rows(named=True)):
            node, gpu, leaf, spine = (cells[name] for name in ("node", "gpu", "leaf", "spine"))
            if cells.get("cluster") not in (None, cluster):
                continue
            if node in self._firsts:
                if gpu is None:
                    table.fail("gpu", row, "Give the GPU's number in its node, from 0.")
                if leaf not in (None, actual := fabric.leaves[self._firsts[node][0]]):
                    table.fail("leaf", row, f"The fleet has {node} under {actual}. Correct one of the two.")
                rows, key = self._gpu_rows, (node, gpu)
            elif node is None and leaf in self._leaf_numbers:
                link = cells.get("link") or 0
                if spine is None or spine >= fabric.spines:
                    table.fail("spine", row, f"Give the spine's number, from 0 to {fabric.spines - 1}, or a node.")
                if link >= fabric.links:
                    table.fail("link", row, f"The fleet's links go from 0 to {fabric.links - 1}.")
                rows, key = self._uplink_rows, (leaf, spine * fabric.links + link)
            else:
                continue
            if (first := rows.setdefault(key, row)) != row:
                table.fail("node" if node else "leaf", row, f"Line {table.lines[first]} has the same cable. Keep one.")

    def _refuse_shared_addresses(self) -> None:
        rows: dict[Address, int] = {}
        for key, row in self._gpu_rows.items():
            if (first := rows.setdefault(self._gpus[key].peer, row)) != row:
                advice = f"Line {self._table.lines[first]} has it too. Routes need an address for each GPU."
                self._table.fail("address", row, advice)

    def _uplink_row(self, leaf: str, uplink: int) -> int:
        if (leaf, uplink) not in self._uplink_rows:
            spine, link = divmod(uplink, self.fabric.links)
            raise InputError(f"{self._table.path}: no row has leaf {leaf}, spine {spine} and link {link}. Add one.")
        return self._uplink_rows[leaf, uplink]

    def _port(self, row: int, interface: str, address: str) -> Port:
        table = self._table
        if not _INTERFACE.fullmatch(table.cells[interface][row] or ""):
            table.fail(
                interface, row, "Give its name in Linux: up to 15 letters, digits, dots, hyphens or underscores."
            )
        try:
            peer = ip_interface(table.cells[address][row] or "").ip
        except ValueError:
            table.fail(address, row, "Give an IPv4 or IPv6 address, such as 10.1.0.1.")
        self._family = self._family or peer.version
        if peer.version != self._family:
            table.fail(address, row, f"Other addresses are IPv{self._family}. Use one family.")
        return Port(table.cells[interface][row], peer)


def _require(table: Table, column: str, why: str = "") -> None:
    if column not in table.cells:
        raise InputError(f"{table.path}, header: there is no '{column}' column. Add it.{why}")

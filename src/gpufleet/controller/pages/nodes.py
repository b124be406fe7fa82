"""Every node in brief: what the map, the clusters' totals and the filter of nodes need."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from string import ascii_lowercase
from typing import Literal, NamedTuple

from gpufleet.controller.pages.views import GpuMap, Holder, ListedNode, MapLeaf
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.fleet import leaves_of, node_view
from gpufleet.model.fleet import Node
from gpufleet.model.units import GPU

NodeCondition = Literal["idle", "mixed", "allocated", "closed"]


class NodeRow(NamedTuple):
    cluster: str
    node: Node
    leaf: str
    closed: bool
    held: int  # in thousandths of a GPU
    jobs: list[str]  # the one with the most of each GPU, or blank

    @property
    def condition(self) -> NodeCondition:
        if self.closed:
            return "closed"
        return "idle" if not self.held else "allocated" if self.held == len(self.jobs) * GPU else "mixed"


@dataclass(frozen=True)
class NodeFilter:
    """Each word of `search` must be part of a node's name or type of GPU, or its whole cluster or leaf."""

    cluster: str = ""
    name: str = ""
    condition: NodeCondition | None = None
    search: str = ""

    def select(self, rows: list[NodeRow]) -> list[NodeRow]:
        rows = [row for row in rows if self.cluster in ("", row.cluster) and self.name in ("", row.node.name)]
        if self.condition:
            rows = [row for row in rows if row.condition == self.condition]
        for word in self.search.lower().split():
            rows = [
                row
                for row in rows
                if word in f"{row.node.name} {row.node.gpu_type}".lower()
                or word in (row.cluster.lower(), row.leaf.lower())
            ]
        return rows


class NodeTable:
    """Making it needs the controller's lock."""

    def __init__(self, state: ControllerState) -> None:
        self.clusters: dict[str, list[NodeRow]] = {}
        held_by = defaultdict[str, int](int)  # by job
        for cluster in state.nodes.fleet.clusters:
            rows = self.clusters[cluster.name] = []
            closed = state.nodes.closed[cluster.name]
            for node, leaf in zip(cluster.nodes, leaves_of(cluster), strict=True):
                booked = state.ledger.named[cluster.name, node.name]
                jobs, used = [""] * booked.size, booked.used
                for task in sorted(booked.tasks, key=attrgetter("share")):
                    job, devices = task.job, task.devices
                    held_by[job] += task.share * len(devices)
                    for device in devices:
                        jobs[device] = job
                held = sum(used) if max(used, default=0) <= GPU else sum([min(each, GPU) for each in used])
                rows.append(NodeRow(cluster.name, node, leaf, bool(closed[node.name]), held, jobs))
        self._owner_of = {job: _owner(state, job) for job in held_by}
        held_by_owner = Counter[str]()
        for job, owner in self._owner_of.items():
            if owner is not None and held_by[job]:
                held_by_owner[owner] += held_by[job]
        self.owners = [name for name, _ in held_by_owner.most_common(len(ascii_lowercase))]
        self.rows = [row for rows in self.clusters.values() for row in rows]

    def map(self) -> GpuMap:
        letters: dict[str | None, str] = {None: "!"}
        letters |= zip(self.owners, ascii_lowercase, strict=False)
        marks = {job: letters.get(owner, "+") for job, owner in self._owner_of.items()}

        def drawn(row: NodeRow) -> str:
            idle = "#" if row.closed else "."
            return "".join([marks.get(job, idle) for job in row.jobs])

        clusters = {
            name: [MapLeaf(leaf, list(map(drawn, alike))) for leaf, alike in groupby(rows, lambda row: row.leaf)]
            for name, rows in self.clusters.items()
        }
        return GpuMap(self.owners, clusters)


def listed_nodes(state: ControllerState, rows: list[NodeRow]) -> tuple[list[ListedNode], dict[str, Holder]]:
    """These nodes as they are now, without those that have gone, and the jobs on them."""
    nodes, holders = [], {}
    for row in rows:
        if booked := state.ledger.named.get((row.cluster, row.node.name)):
            view = node_view(booked.spec, row.leaf, state.nodes.closed[row.cluster][row.node.name], booked.tasks)
            nodes.append(ListedNode(**vars(view), cluster=row.cluster))
            for task in booked.tasks:
                record = state.records.get(task.job)
                holders[task.job] = Holder(_owner(state, task.job), record.job.request.gpus / GPU if record else 1.0)
    return nodes, holders


def _owner(state: ControllerState, job: str) -> str | None:
    record = state.records.get(job)
    return record.job.owner if record and record.managed else None

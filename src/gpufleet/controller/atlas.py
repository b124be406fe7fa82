"""The fleet as the clusters report it, and the way between their names for nodes and the ledger's numbers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gpufleet.backends.base import NodeReport, PlacedTask
from gpufleet.controller.record import Run
from gpufleet.fabric.traffic import layout_of, traffic_of
from gpufleet.formats.backends.reach import LiveFleet
from gpufleet.formats.routes.stored import StoredWiring
from gpufleet.ledger.ledger import Ledger
from gpufleet.model.allocation import Allocation, TaskAllocation, Tasks
from gpufleet.model.events import Event, NodeChanged, OverheadChanged
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job
from gpufleet.model.units import GPU

Place = tuple[str, str]
"""A cluster and a node."""


class Atlas:
    """A pass has a fixed fleet, so an atlas does too. Once `stale`, it keeps the nodes that changed out of use."""

    def __init__(self, declared: LiveFleet, reports: Mapping[str, Sequence[NodeReport]]) -> None:
        clusters = (
            replace(
                cluster,
                nodes=tuple(each.node for each in reports[cluster.name]),
                fabric=declared.backends[cluster.name].fabric_over(
                    [(each.node, each.leaf) for each in reports[cluster.name]]
                ),
            )
            for cluster in declared.fleet.clusters
        )
        self.fleet: Fleet = replace(declared.fleet, clusters=tuple(clusters))
        self.places = self.fleet.node_names
        self.numbers = {place: number for number, place in enumerate(self.places)}
        self.closed = [""] * len(self.places)
        self.stale = False
        self._clusters = {cluster.name: cluster for cluster in self.fleet.clusters}
        self._drawn = [(each.node, each.leaf) for name in self._clusters for each in reports[name]]
        self._overhead = [(0, 0)] * len(self.places)

    def changes(
        self, site: str, reports: Sequence[NodeReport], trouble: str, drained: Collection[Place]
    ) -> Iterator[Event]:
        """What the pass has yet to hear of this cluster's nodes."""
        if site not in self._clusters:
            return
        reported = {each.node.name: each for each in reports}
        self.stale |= len(reported) != len(self._clusters[site].nodes)
        for node in self._clusters[site].nodes:
            number, report = self.numbers[site, node.name], reported.get(node.name)
            if report is None or (report.node, report.leaf) != self._drawn[number]:
                self.stale, closed = True, "it has changed"
            else:
                closed = (
                    "its cluster does not answer"
                    if trouble
                    else "drained"
                    if (site, node.name) in drained
                    else report.closed
                )
                if (overhead := (report.overhead_cpus, report.overhead_memory)) != self._overhead[number]:
                    self._overhead[number] = overhead
                    yield OverheadChanged(number, *overhead)
            if bool(closed) != bool(self.closed[number]):
                yield NodeChanged(number, up=not closed)
            self.closed[number] = closed

    def nodes_of(self, site: str) -> list[str]:
        return [node.name for node in self._clusters[site].nodes] if site in self._clusters else []

    def seats_of(self, placement: Tasks) -> tuple[PlacedTask, ...]:
        return tuple(
            PlacedTask(
                self.places[slot.node][1],
                slot.share * len(slot.devices),
                slot.cpus,
                slot.memory,
                slot.devices,
                slot.group,
            )
            for slot in placement
        )

    def seat(self, job: Job, site: str, run: Run, ledger: Ledger) -> Allocation:
        """Book a run that was found, on the devices that it names if they are free, and give its seats those."""
        slots, seats = [], list(run.seats)
        for index, seat in enumerate(seats):
            if (number := self.numbers.get((site, seat.node))) is not None:
                share = min(seat.gpus, GPU) or GPU
                group = min(seat.group, len(job.request.groups) - 1)
                devices = _devices(ledger.nodes[number].used, seat, share)
                slots.append(TaskAllocation(job.id, number, devices, share, seat.cpus, seat.memory, group))
                ledger.book(Allocation((slots[-1],)))
                seats[index] = seat._replace(devices=devices)
        run.seats, placement = tuple(seats), tuple(slots)
        cluster = self._clusters.get(site)
        if run.wiring and cluster and (fabric := cluster.fabric) and len(slots) == len(seats):
            first = self.numbers[site, cluster.nodes[0].name]
            leaves, layout = layout_of(placement, lambda node: fabric.leaf_of[node - first])
            if run.wiring[0] == drawing_of(fabric.uplinks, layout):
                wiring = StoredWiring(run.wiring[1], fabric, leaves, traffic_of(job.request.collective, layout))
                return Allocation(placement, wiring.wiring(sends=job.comm_share > 0))
        return Allocation(placement, rental=None if placement else run.rental)

    def drawing(self, placement: Tasks) -> str:
        """What a stored wiring depends on."""
        site = self.places[placement[0].node][0]
        cluster = self._clusters[site]
        fabric, first = cluster.fabric, self.numbers[site, cluster.nodes[0].name]
        assert fabric
        return drawing_of(fabric.uplinks, layout_of(placement, lambda node: fabric.leaf_of[node - first])[1])


def drawing_of(uplinks: int, layout: object) -> str:
    return f"{uplinks} {layout}"


def _devices(used: Sequence[int], seat: PlacedTask, share: int) -> tuple[int, ...]:
    """On a node with too few GPUs left some are booked twice, so that the overuse lasts until this job has gone."""
    count = -(-seat.gpus // GPU)
    if not used:
        return ()
    if len(seat.devices) == count and all(d < len(used) and used[d] + share <= GPU for d in seat.devices):
        return seat.devices
    best_first = sorted(
        range(len(used)), key=lambda d: (used[d] + share > GPU, -used[d] if used[d] + share <= GPU else used[d])
    )
    return tuple(sorted(best_first[index % len(used)] for index in range(count)))

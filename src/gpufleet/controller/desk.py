"""What the parts of the driver share: the records, the pass, and what is waiting to be said to it and to the sites."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import count

from gpufleet.backends.base import JobSpec
from gpufleet.controller.atlas import Atlas, Place
from gpufleet.controller.journal import Journal
from gpufleet.controller.money import Money
from gpufleet.controller.record import Record
from gpufleet.controller.recovery import RENTING_HELD
from gpufleet.controller.site import Fault, Order, Site
from gpufleet.formats.backends.reach import LiveFleet
from gpufleet.model.cloud import Rental
from gpufleet.model.events import Cancelled, Event
from gpufleet.model.job import Job
from gpufleet.model.recipe import Recipe
from gpufleet.scheduler.scheduler import Scheduler

_Nodes = frozenset[Place] | None
_RENEWAL_NOTICE = 30.0  # seconds for a renewal or a stop to reach the cluster before its own deadline acts


@dataclass(frozen=True)
class Settings:
    fleet: LiveFleet
    recipe: Recipe
    shadow: bool = False
    restart_cost: float = 60.0
    delay_budget: float = 0.05
    seed: int = 0
    max_stops: int = 8
    forget_clusters: tuple[str, ...] = ()


class Desk:
    scheduler: Scheduler
    atlas: Atlas

    def __init__(self, settings: Settings, journal: Journal, sites: Mapping[str, Site]) -> None:
        self.settings, self.journal, self.sites = settings, journal, sites
        self.now = 0.0
        self.disk_full = False  # the last commit failed, so memory is ahead of the disk
        self.money = Money(journal)
        clouds = {cloud.name: cloud for cloud in settings.fleet.fleet.clouds}
        self.records = {record.id: record for record in journal.records(clouds)}  # in order of arrival
        self.drained: set[Place] = {(cluster, node) for cluster, node in journal.get("drained", [])}
        self.site_of = {cloud: name for name, site in sites.items() for cloud in site.backend.setup.clouds}
        self.events: list[Event] = []
        self.found: list[Record] = []  # running, and to be booked once the events have made room
        self.due: dict[Record, None] = {}  # to be looked at
        self.orders: defaultdict[str, list[Order]] = defaultdict(list)
        self.notices: defaultdict[str, dict[str, Callable[[], None] | None]] = defaultdict(dict)
        self._owned = {cluster.name for cluster in settings.fleet.fleet.clusters}
        self._alarms: list[tuple[float, int, Record]] = []
        self._alarm_of: dict[Record, float] = {}
        self._tickets = count()
        self._node_sets: dict[tuple[tuple[str, frozenset[str] | None], ...], _Nodes] = {}

    def begin_with(self, scheduler: Scheduler, atlas: Atlas) -> None:
        self.scheduler, self.atlas = scheduler, atlas
        self.events.clear()
        self.found.clear()
        self._node_sets.clear()

    @property
    def renting_held(self) -> bool:
        """After a restore, what has been spent of the cap is not known."""
        return self.settings.fleet.fleet.spending_cap is not None and bool(self.journal.get(RENTING_HELD, False))

    def rentals(self) -> list[Rental]:
        runs = (record.run for record in self.records.values())
        return [run.rental for run in runs if run and run.rental and not run.imagined]

    # Time.

    def remind(self, record: Record, time: float) -> None:
        """Look at the job then, or sooner if that has been asked."""
        if self.now < time < self._alarm_of.get(record, math.inf):
            self._alarm_of[record] = time
            heappush(self._alarms, (time, next(self._tickets), record))

    def ring(self) -> None:
        while self._alarms and self._alarms[0][0] <= self.now:
            time, _, record = heappop(self._alarms)
            if self._alarm_of.get(record) == time:
                del self._alarm_of[record]
                self.due[record] = None

    def next_alarm(self) -> float:
        return self._alarms[0][0] if self._alarms else math.inf

    # Sites.

    def order(
        self, record: Record, act: Callable[[], None], then: Callable[[Fault | None], None], needs_commit: bool = False
    ) -> None:
        """The job is not looked at again until this has been answered, since reports from before say nothing of it."""

        def answered(fault: Fault | None) -> None:
            record.orders -= 1
            self.due[record] = None
            then(fault)

        record.orders += 1
        self.orders[record.site].append(Order(act, answered, needs_commit=needs_commit))
        self.notices[record.site][record.name], record.told = None, ""

    # The pass.

    def withdraw(self, record: Record) -> None:
        """Take the job out of the pass, if it is there."""
        if record.known_as:
            self.events.append(Cancelled(record.id))
            record.known_as = None

    def as_the_pass_sees(self, record: Record) -> Job:
        """The job, kept to the places that are open to it."""
        job, asks, only = record.job, record.asks, record.submission.clusters if record.submission else ()
        if record.site:
            asks = {record.site: asks.get(record.site) or JobSpec(job, ())}
        elif others := {site: ask for site, ask in asks.items() if (site, "") not in record.avoids}:
            asks = others
        places = [place for site, ask in asks.items() for place in self._places(site, ask) if not only or place in only]
        groups = []
        for index, group in enumerate(job.request.groups):
            nodes = self._nodes(asks, index)
            if record.avoids and not record.run:
                allowed = frozenset(self.atlas.places) if nodes is None else nodes
                if any(cluster in places for cluster, _ in allowed - record.avoids):
                    nodes = allowed - record.avoids
            groups.append(group._replace(nodes=nodes))
        # No clusters would mean any, so a job with nowhere to go is given a name that no cluster has.
        request = job.request._replace(groups=tuple(groups), clusters=tuple(places) or only or ("",))
        stoppable = job.checkpointable and record.managed and not (record.run and self.now < record.stays_until)
        may_burst, grace = (
            job.may_burst and record.managed and (bool(record.run) or not self.renting_held),
            job.grace + _RENEWAL_NOTICE,
        )
        return replace(job, request=request, checkpointable=stoppable, may_burst=may_burst, grace=grace)

    def _places(self, site: str, ask: JobSpec) -> list[str]:
        clouds = [
            cloud for cloud, its in self.site_of.items() if its == site and (ask.clouds is None or cloud in ask.clouds)
        ]
        return [site, *clouds] if site in self._owned else clouds

    def _nodes(self, asks: Mapping[str, JobSpec], group: int) -> _Nodes:
        """Jobs with the same constraints share one set, which is then hashed once and compared by identity."""
        key = tuple((site, ask.nodes_of(group)) for site, ask in asks.items())
        if key not in self._node_sets:
            self._node_sets[key] = None
            if any(nodes is not None for _, nodes in key):
                self._node_sets[key] = frozenset(
                    (site, node)
                    for site, nodes in key
                    for node in (self.atlas.nodes_of(site) if nodes is None else nodes)
                )
        return self._node_sets[key]

"""Everything that a pass knows, and the changes of a job's status. It can be copied or pickled whole."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from random import Random

from gpufleet.estimate.base import Estimator
from gpufleet.model.decisions import Decision, Move, Preempt, Start
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, Request
from gpufleet.model.ledger import ClusterState, Ledger, NodeSet
from gpufleet.model.placement import Placement
from gpufleet.policy.catalog import Catalog, Routing
from gpufleet.policy.demand import Demand
from gpufleet.policy.gang import Offer, fit_gang
from gpufleet.policy.plan import Plan
from gpufleet.policy.queue import DRAINING, GONE, PROMISED, RUNNING, WAITING, Entry, Line, Queue
from gpufleet.policy.stage import Barred, ChooseCluster, MakeRoom, Order, Place, Reserve, Stage, Walk


@dataclass(slots=True)
class Stages:
    """A recipe, built. A step with None is skipped."""

    order: Order
    walk: Walk
    cluster: ChooseCluster | None
    place: Place
    room: MakeRoom | None
    reserve: Reserve | None
    estimate: Estimator

    @property
    def stop_jobs(self) -> bool:
        return self.room is not None

    def overriding(self, hook: str) -> list[Stage]:
        """The stages with a `hook` of their own. Calling only these keeps unused hooks free."""
        return [stage for stage in self.all() if getattr(type(stage), hook) is not getattr(Stage, hook)]

    def all(self) -> list[Stage]:
        return [stage for stage in (self.order, self.walk, self.cluster, self.place, self.room, self.reserve) if stage]


class State:
    def __init__(self, fleet: Fleet, stages: Stages, routing: Routing, restart_cost: float, seed: int) -> None:
        self.now = 0.0
        self.fleet = fleet
        self.stages = stages
        self.estimator = stages.estimate
        self.restart_cost = restart_cost
        self.random = Random(seed)
        self.ledger = Ledger(fleet)
        self.catalog = Catalog(fleet, self.ledger, routing)
        self.demand = Demand()
        self.entries: dict[str, Entry] = {}
        self.plans: list[Plan] = []
        self.reviews: list[tuple[float, int, Entry]] = []
        self.dirty: dict[Queue, None] = {}  # queues in which something changed since their last walk
        self.joined: list[Entry] = []  # jobs that began to wait in this pass
        self.decisions: list[Decision] = []
        self._arrivals = 0
        self._learns = any(stage.uses_estimates for stage in stages.all())
        self._counts_demand = any(stage.uses_demand for stage in stages.all())
        self._reviewed = type(stages.order).review_at is not Order.review_at
        self._on_submit, self._on_start, self._on_leave = map(stages.overriding, ("on_submit", "on_start", "on_leave"))
        for stage in stages.all():
            stage.attach(self)

    # Questions that stages ask.

    def offer(self, entry: Entry, barred: Barred | None = None) -> Offer | None:
        """Where the job would start now: the cluster and nodes that score lowest, the first on a tie."""
        best, best_score, stages = None, math.inf, self.stages
        for cluster, nodes in entry.shape.options.items():
            if barred and cluster in barred:
                nodes &= ~barred[cluster]
            if offer := fit_gang(entry, cluster, nodes, stages.place, self.ledger):
                score = stages.cluster.score(entry, cluster, offer[0]) if stages.cluster else offer[0]
                if best is None or score < best_score:
                    best, best_score = offer[1], score
        return (best_score, best) if best else None

    def fit(self, entry: Entry, cluster: ClusterState, nodes: NodeSet) -> Placement | None:
        """Where the job would start now, among these nodes."""
        offer = fit_gang(entry, cluster, nodes, self.stages.place, self.ledger)
        return offer and offer[1]

    def time_left(self, entry: Entry, quantile: float = 0.5) -> float:
        """How much longer the job is expected to hold its nodes, or would if it started now."""
        work = self.estimator.forecast(entry.job).remaining(entry.ran(self.now), quantile)
        if entry.placement:
            return work + max(0.0, entry.working_from - self.now)
        return work + self.restart_cost if entry.runs else work

    # Changes, which only the scheduler makes.

    def foretell(self, requests: Iterable[Request]) -> None:
        """Give away the mix of jobs to come. Only the packing experiment may."""
        lines = (self.catalog.line_for(Job("", 0.0, request)) for request in requests)
        self.demand.foretell(line.shape for line in lines if isinstance(line, Line))

    def admit(self, job: Job, line: Line) -> Entry:
        entry = self.entries[job.id] = Entry(job, line, self._arrivals)
        self._arrivals += 1
        if self._counts_demand:
            self.demand.count(line.shape)
        for stage in self._on_submit:
            stage.on_submit(entry)
        return entry

    def enqueue(self, entry: Entry) -> None:
        entry.status = WAITING
        self.joined.append(entry)
        self._insert(entry)

    def start(self, entry: Entry, placement: Placement) -> None:
        entry.line.queue.remove(entry)
        self.ledger.book(placement)
        self.run(entry, placement, self.now)
        self.decisions.append(Start(entry.job.id, placement))

    def run(self, entry: Entry, placement: Placement, since: float) -> None:
        """The job runs on a placement that is already booked."""
        entry.status, entry.placement, entry.since = RUNNING, placement, since
        entry.working_from = since + self.restart_cost if entry.runs else since
        entry.runs += 1
        for stage in self._on_start:
            stage.on_start(entry)
        if self._reviewed:
            self._set_review(entry)

    def finish(self, entry: Entry) -> None:
        if self._learns:
            self.estimator.learn(entry.job, entry.ran(self.now))
        self.forget(entry)

    def forget(self, entry: Entry) -> None:
        del self.entries[entry.job.id]
        if entry.promise:
            self._withdraw_promise(entry)
        if entry.status is WAITING:
            entry.line.queue.remove(entry)
            self.dirty[entry.line.queue] = None
        entry.status, entry.review_at = GONE, math.inf
        if entry.placement:
            self._vacate(entry)

    def stop(self, entry: Entry, lost: float) -> None:
        entry.progress = max(0.0, entry.ran(self.now) - lost)
        entry.status = PROMISED if entry.promise else WAITING
        self._vacate(entry)
        entry.since = self.now
        if entry.promise:
            self.joined.append(entry)
        else:
            self.enqueue(entry)

    def commit(self, plan: Plan) -> None:
        """Ask the victims to leave, and book the room on top of them so that nobody else can take it."""
        for entry, reason in plan.leaving.items():
            if entry.status is RUNNING:
                entry.status, to = DRAINING, plan.starts.get(entry)
                self.decisions.append(Move(entry.job.id, to, reason) if to else Preempt(entry.job.id, reason))
        for entry, placement in plan.starts.items():
            if entry.status is WAITING:
                entry.line.queue.remove(entry)
                entry.status = PROMISED
            entry.promise = placement
            self.ledger.book(placement)
        self.plans.append(plan)

    def keep_promises(self) -> None:
        """Start the jobs of each plan whose victims have all left."""
        for plan in self.plans:
            if not plan.leaving:
                for entry, placement in plan.starts.items():
                    entry.promise = ()
                    self.run(entry, placement, self.now)
                    self.decisions.append(Start(entry.job.id, placement))
        self.plans = [plan for plan in self.plans if plan.leaving]

    def set_up(self, node: int, up: bool) -> None:
        self.ledger.set_up(node, up)
        self.changed(self.catalog.queue_of[self.ledger.nodes[node].cluster])
        if not up:
            for job in dict.fromkeys(slot.job for slot in self.ledger.nodes[node].slots):
                entry = self.entries[job]
                if any(slot.node == node for slot in entry.promise):
                    self._withdraw_promise(entry)
                    if entry.status is PROMISED:
                        entry.status = WAITING
                        self._insert(entry)

    def review_due(self) -> None:
        """Rank again the jobs whose time has come."""
        while self.reviews and self.reviews[0][0] <= self.now:
            time, _, entry = heappop(self.reviews)
            if entry.review_at != time:
                continue
            if entry.status is WAITING:
                self.rerank(entry)
            elif entry.status is RUNNING:
                self.changed(entry.line.queue)
                self._set_review(entry)

    def next_review(self) -> float:
        while self.reviews and self.reviews[0][2].review_at != self.reviews[0][0]:
            heappop(self.reviews)
        return self.reviews[0][0] if self.reviews else math.inf

    def rerank(self, entry: Entry) -> None:
        """Give a waiting job the place that its rank now earns."""
        line = entry.line
        reason = line.reason
        line.queue.remove(entry)
        self._insert(entry)
        line.reason = reason

    def changed(self, queue: Queue) -> None:
        """Jobs that failed to start in this queue deserve another try."""
        queue.epoch += 1
        self.dirty[queue] = None

    def _insert(self, entry: Entry) -> None:
        queue = entry.line.queue
        entry.key = (-entry.job.priority, self.stages.order.rank(entry), entry.serial, entry)
        queue.add(entry)
        self.dirty[queue] = None
        if self._reviewed:
            self._set_review(entry)

    def _set_review(self, entry: Entry) -> None:
        # Strictly later, or a rounding error in a stage would wake the pass for ever.
        time = max(self.stages.order.review_at(entry), math.nextafter(self.now, math.inf))
        if time != entry.review_at:
            entry.review_at = time
            if time < math.inf:
                heappush(self.reviews, (time, entry.serial, entry))

    def _vacate(self, entry: Entry) -> None:
        self.ledger.release(entry.placement)
        self.changed(entry.line.queue)
        for stage in self._on_leave:
            stage.on_leave(entry)
        entry.placement, entry.review_at = (), math.inf
        for plan in self.plans:
            plan.leaving.pop(entry, None)

    def _withdraw_promise(self, entry: Entry) -> None:
        self.ledger.release(entry.promise)
        self.changed(entry.line.queue)
        entry.promise = ()
        for plan in self.plans:
            plan.starts.pop(entry, None)

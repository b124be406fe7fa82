"""What a stage may read of the scheduler. It has this as `self.state`, and changes nothing through it."""

from collections import defaultdict
from dataclasses import dataclass
from random import Random
from typing import Any, Literal, Protocol, TypeVar

from gpufleet.estimate.base import Estimator
from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import Allocation
from gpufleet.model.job import Job
from gpufleet.model.reason import Reason
from gpufleet.model.speeds import Speeds
from gpufleet.scheduler.jobs.demand import Demand
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry, RequestClass

T = TypeVar("T")

Routing = Literal["home", "any"]

Score = Any
"""The lowest wins. Ours are floats. A user's stage may give others, which compiled code must not convert."""

NodeChoice = tuple[Score, NodeState, int | None]
"""A score, a node, and for a share the device, or None for the fullest that has room."""

Offer = tuple[Score, Allocation]
"""Where a job would start, and the score of that."""

NodesByCluster = dict[ClusterState, NodeSet]


@dataclass(frozen=True, slots=True)
class SchedulerOptions:
    routing: Routing = "any"
    restart_cost: float = 60.0
    seed: int = 0
    delay_budget: float = 0.05
    learns: bool | None = None  # whether the estimator does; by default, if a stage uses it
    epoch: float = 0.0  # what the site's clock shows at time 0


class Placer(Protocol):
    """Asks the policy's placement stages, and leaves the ledger as it was."""

    def offer(self, entry: Entry, avoid: NodesByCluster | None = None) -> Offer | None:
        """Where the job would start now: the cluster and nodes that score lowest, the first on a tie."""

    def fit(self, entry: Entry, cluster: ClusterState, nodes: NodeSet) -> Allocation | None:
        """Where the job would start now, among these nodes."""

    def limit_reached(self, entry: Entry) -> Reason | None:
        """Why the job may not start, however much room there is."""

    def under_limits(self, entries: list[Entry]) -> list[Entry]:
        """Those that no limit keeps from starting."""


class Classifier(Protocol):
    def class_for(self, job: Job, gpu_types: tuple[str, ...] = ()) -> RequestClass | Reason:
        """With speeds, `gpu_types` keeps the job to some of the types in its shape's `by_type`."""


class SchedulerView:
    placer: Placer
    classifier: Classifier

    def __init__(self, ledger: Ledger, estimator: Estimator, options: SchedulerOptions, speeds: Speeds | None) -> None:
        self.now = 0.0
        self.epoch = options.epoch
        self.seed = options.seed
        self.random = Random(options.seed)
        self.restart_cost = options.restart_cost
        self.delay_budget = options.delay_budget
        self.ledger = ledger
        self.estimator = estimator
        self.speeds = speeds
        self.demand = Demand()
        self.entries: dict[str, Entry] = {}  # in order of arrival
        self.plans: list[PreemptionPlan] = []  # that are under way
        # The checkpointable jobs that hold nodes. Kept only under a policy that makes room.
        self.preemptible: defaultdict[ClusterState, dict[Entry, None]] = defaultdict(dict)
        self.plugins: dict[type, Any] = {}  # by each of their classes

    def find(self, kind: type[T]) -> T | None:
        """The installed stage or feature of this class, if there is one."""
        plugin: T | None = self.plugins.get(kind)
        return plugin

    def speed(self, job: Job, gpu_type: str) -> float:
        """The seconds of its work that the job does each second on this type of GPU. 0 if it cannot run there."""
        return self.speeds.of(job, gpu_type) if self.speeds else 1.0

    def time_left(self, entry: Entry, quantile: float = 0.5) -> float:
        """How much longer the job is expected to hold its nodes, or would if it started now on its slowest type."""
        work = self.estimator.forecast(entry.job).remaining(entry.ran(self.now), quantile)
        return self.time_for(entry, work, self.now)

    def time_for(self, entry: Entry, work: float, now: float) -> float:
        """As `time_left`, if it has this much work left."""
        if attempt := entry.attempt:
            return work / attempt.speed + max(0.0, attempt.working_from - now)
        if self.speeds:
            work /= min(
                [self.speeds.of(entry.job, name) or 1.0 for name in entry.shape.largest.spec.gpu_types] or [1.0]
            )
        return work + self.restart_cost if entry.attempts else work

    def notes(self, entry: Entry) -> dict[str | float, float]:
        """A cache of costly estimates about a job, emptied when the job starts, stops or grows a quarter older."""
        if self.now >= entry.notes_until:
            entry.notes, entry.notes_until = {}, self.now + max(30.0, (self.now - entry.since) / 4)
        return entry.notes

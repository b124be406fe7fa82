"""What a scheduler may know about a job. How long it will run is not part of that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gpufleet.model.rules import TaskRules

LARGE_JOB_GPUS = 32
CHECKPOINT_INTERVAL = 1800.0

COLLECTIVES = ("ring", "halving-doubling", "all-to-all")
ONE_LEAF, ISOLATED = "leaf", "isolated"
ONE_NODE = "node"
"""The lowest level of every topology."""

NodeName = tuple[str, str]
"""A cluster's name and a node's, since two clusters may use the same node names."""

Labels = tuple[tuple[str, str], ...]
"""Keys and their values."""


class TaskGroup(NamedTuple):
    """`count` identical tasks, each inside one node. Amounts are for one task, in the units of `units.py`."""

    count: int  # type: ignore[assignment]  # it hides tuple.count
    gpus: int
    cpus: int = 0
    memory: int = 0
    gpu_types: tuple[str, ...] = ()  # none means any
    nodes: frozenset[NodeName] | None = None  # the only owned nodes that it may use
    spread: bool = False  # no node has two tasks of the job's spread groups
    splits: bool = False  # its one task takes as many whole nodes as it fills, and one more node for the rest
    topology: str = ""  # a level, such as "rack": the tasks should all be in one domain of it
    topology_required: bool = False
    rules: TaskRules | None = None  # like `nodes`, a live cluster sets them; a task that has any never `splits`
    segment: int = 0  # each run of so many tasks must be in one domain; a group that `splits` has no segments
    segment_topology: str = ""  # the level of those domains; blank means NVLink's

    def without_topology(self) -> "TaskGroup":
        return self._replace(topology="", topology_required=False, segment=0, segment_topology="")


class DomainLimit(NamedTuple):
    """Tasks of several groups must together be in at most so many domains of a level."""

    level: str
    most: int = 1
    groups: tuple[int, ...] = ()  # positions in `Request.groups`; none means all


class Request(NamedTuple):
    """What a whole job asks for. Its groups start together, inside one cluster."""

    groups: tuple[TaskGroup, ...]
    clusters: tuple[str, ...] = ()  # and clouds; none means any
    network: str = ""  # blank, `ONE_LEAF` or `ISOLATED`
    collective: str = "ring"
    node_selector: Labels = ()  # that every one of its nodes must have
    max_domains: tuple[DomainLimit, ...] = ()  # in an owned cluster

    @classmethod
    def simple(
        cls,
        gpus: int,
        cpus: int = 0,
        memory: int = 0,
        workers: int = 0,
        gpu_types: tuple[str, ...] = (),
        clusters: tuple[str, ...] = (),
        network: str = "",
        collective: str = "ring",
        nodes: frozenset[NodeName] | None = None,
        spread: bool = False,
    ) -> "Request":
        """One task group, from the whole job's amounts. With no `workers` it is split over whole nodes."""
        count = workers or 1
        each = gpus // count, -(-cpus // count), -(-memory // count)
        return cls((TaskGroup(count, *each, gpu_types, nodes, spread, not workers),), clusters, network, collective)

    @property
    def gpus(self) -> int:
        total = 0
        for group in self.groups:  # several times as fast as sum(), and every ranking asks
            total += group.count * group.gpus
        return total

    @property
    def cpus(self) -> int:
        total = 0
        for group in self.groups:
            total += group.count * group.cpus
        return total

    @property
    def memory(self) -> int:
        total = 0
        for group in self.groups:
            total += group.count * group.memory
        return total

    @property
    def workers(self) -> int:
        """The number of tasks, or 0 if that depends on the sizes of the nodes."""
        return 0 if any(group.splits for group in self.groups) else sum(group.count for group in self.groups)

    @property
    def gpu_types(self) -> tuple[str, ...]:
        """Every type that a group names."""
        return tuple(dict.fromkeys(name for group in self.groups for name in group.gpu_types))

    def map_groups(self, change: Callable[[TaskGroup], TaskGroup]) -> "Request":
        return self._replace(groups=tuple(map(change, self.groups)))

    def on_any_node(self) -> "Request":
        return self.map_groups(lambda group: group._replace(nodes=None, rules=None))


@dataclass(frozen=True, slots=True)
class Job:
    """A gang. `cluster` is its home, `team` names its queue, and a higher `priority` goes first."""

    id: str
    submit_time: float
    request: Request
    cluster: str = ""
    user: str = ""
    team: str = ""
    name: str = ""
    priority: int = 0
    time_limit: float | None = None
    checkpointable: bool = False
    comm_share: float = 0.0  # of its run time on a perfect network, the part spent communicating
    profile: str = ""  # the name of the workload that says how it runs on each type of GPU, and on part of one
    may_burst: bool = True
    data: int = 0  # bytes that go with it to a cloud
    partition: str = ""  # Slurm's, as is `qos`; blank means the site's default. Its account is `team`.
    qos: str = ""
    periodic: bool = False  # checkpointable, but it cannot save when it is told to stop
    checkpoint_interval: float = CHECKPOINT_INTERVAL  # seconds of work between its saves
    ran_on: str = ""  # with speeds, its work is counted in seconds on this type of GPU
    depends_on: tuple[str, ...] = ()  # the ids of jobs, submitted before it, that must have ended before it starts
    array: str = ""  # the Slurm job array that it is a task of
    array_limit: int = 0  # the most tasks of that array that may run at once, under a site's rules; 0 is any number
    max_latency: float = 0.0  # seconds; with this or `min_throughput`, it is a job that serves requests
    min_throughput: float = 0.0  # in the unit of its profile's speeds
    # Only a live cluster sets these.
    speeds: tuple[tuple[str, float], ...] = ()  # by `gpu_type_key`, in place of those of its profile
    reports_saves: bool = False  # a periodic job has saved only when it says so
    max_lost_work: float | None = None  # what it agrees to lose to a stop for another's gain; by default, one interval
    yields_to_priority: bool = False  # a higher PriorityClass may stop it even if it is not checkpointable
    has_priority_class: bool = False  # its priority is a pod's, and not one that was given with a submission
    may_preempt: bool = True
    may_share: bool = True  # whether its cluster can give it another part of a GPU than it asks for
    restartable: bool = True  # whether it can be stopped at the end of a lease and run again later
    extendable: bool = True  # whether the deadline of its rental can be moved once it runs
    grace: float = 0.0  # the most seconds from being told to stop until it has left
    start_timeout: float = 0.0  # and from the decision to start it until its time limit begins to count

    @property
    def preemptible(self) -> bool:
        return self.checkpointable or self.yields_to_priority

    def preempts_by_class(self, victim: "Job") -> bool:
        return victim.yields_to_priority and self.has_priority_class and victim.priority < self.priority

    @property
    def owner(self) -> str:
        """Whose fair share it counts against: the team, or else the user."""
        return self.team or self.user

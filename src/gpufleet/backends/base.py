"""The interface between the controller and a cluster: report nodes and jobs, and carry out decisions.

A backend reports the whole state and never a change, so a missed event or a restart loses nothing. Its methods block.
The controller gives each backend a thread, which makes the pending calls, calls `poll`, and repeats. A slow cluster
therefore delays no other.

A submitted job runs exactly once because it gets there in two steps. The controller records the chosen cluster and
calls `create_held`. Only when a report has shown the job, and that too is on disk, does it call `start`. After a
crash or a timeout, either may be called again.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from gpufleet.backends.errors import RefusedError
from gpufleet.formats.backends.base import BackendSection, PoolSection
from gpufleet.model.fleet import Fleet, Node
from gpufleet.model.job import Job
from gpufleet.model.rules import Hosts, TaskRules
from gpufleet.model.sharing import GpuShare
from gpufleet.model.slurm import SlurmSite

NAME_PREFIX = "gpufleet-"
"""The prefix of the name that a submitted job has in its cluster."""

MOST_STEPS = 1e18

_NO_FLEET = Fleet(())


class Phase(StrEnum):
    HELD = "held"  # not to be scheduled yet, or at all; its note says why
    WAITING = "waiting"  # holds nothing, and will not run until we start it
    STARTING = "starting"  # `start` was called, and not all of it runs yet
    RUNNING = "running"
    STOPPING = "stopping"  # it is terminating, and still holds its resources
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED, Phase.CANCELLED)


class PlacedTask(NamedTuple):
    """A task on a node, in the units of `units.py`. A report may leave `devices` and `group` out."""

    node: str
    gpus: int
    cpus: int = 0
    memory: int = 0
    devices: tuple[int, ...] = ()
    group: int = 0  # a position in `Request.groups`


@dataclass(frozen=True, slots=True)
class NodeReport:
    """An owned node. `closed` says why it takes no new jobs. The overhead is used by things that are no job."""

    node: Node
    closed: str = ""
    leaf: str = ""
    overhead_cpus: int = 0
    overhead_memory: int = 0


class JobSpec(NamedTuple):
    """A job, and where in this backend it may run. None means all nodes, or all clouds."""

    job: Job
    nodes: tuple[frozenset[str] | None, ...] | None = None  # the owned nodes, for each task group
    clouds: frozenset[str] | None = None
    rules: tuple[TaskRules | None, ...] = ()  # for each task group, if any has some

    def rules_of(self, group: int) -> TaskRules | None:
        return self.rules[group] if group < len(self.rules) else None

    def nodes_of(self, group: int) -> frozenset[str] | None:
        """A group that this job does not have, because another cluster reads it differently, may use none."""
        if self.nodes is None:
            return None
        return self.nodes[group] if group < len(self.nodes) else frozenset()


class Progress(NamedTuple):
    """A job's own count of its work, in any unit, and the Unix time at which it got there, if that is known."""

    steps: float
    time: float | None = None


@dataclass(frozen=True, slots=True)
class JobReport:
    """A job that is not `managed` belongs to another scheduler: it is counted, and never changed.

    Tasks on nodes that are not reported, such as a cloud's, are ignored. Times are Unix times. A start that is
    `unfinished` has another step to take, so `start` is called again. For a job that waits again, `ended` is when it
    freed its nodes, if that is known. A start is `declined` if a rule of the cluster's own kept the job from running:
    the backend then says when to try again. `eligible` is when the job stopped waiting for its user or for other jobs.
    With `exact_devices`, tasks that name devices are booked on just those, whichever the scheduler gave them.
    """

    spec: JobSpec
    phase: Phase
    tasks: tuple[PlacedTask, ...] = ()
    managed: bool = True
    note: str = ""
    started: float | None = None
    ended: float | None = None
    unfinished: bool = False
    saved: float | None = None  # when a periodic job last said that it had saved
    declined: bool = False
    eligible: float | None = None
    exact_devices: bool = False
    shrunk: bool = False  # some of its tasks have ended for good, so it needs only those that are reported
    progress: Progress | None = None
    gpu_memory: int = 0  # the most bytes of its one GPU that this run has been seen to use


@dataclass(frozen=True, slots=True)
class Report:
    """All of a cluster's nodes and jobs. A job that is left out is taken to be gone for good.

    `jobs` are by their names in this backend: `Job.id`, which for a submitted job is the name given to `create_held`.
    """

    nodes: tuple[NodeReport, ...]
    jobs: Mapping[str, JobReport]
    identity: str = ""  # what tells this cluster from any other, if that is known
    slurm: SlurmSite | None = None  # the limits within which the scheduler keeps its jobs
    hosts: Hosts = field(default_factory=dict)  # every one, from the first report in which a job has rules


@dataclass(frozen=True, slots=True)
class Submission:
    """What a user hands in. `body` is JSON, and only backends of that `kind` know its meaning.

    For kubernetes it is `{"manifest": {...}}`. The other fields, where given, override what the body says.
    `clusters` may name clouds too. A repeated `key` of one user gives the first job again, so a client can retry.
    """

    user: str
    kind: str
    body: Mapping[str, Any]
    name: str = ""
    team: str = ""
    priority: int | None = None
    checkpointable: bool | None = None
    time_limit: float | None = None
    clusters: tuple[str, ...] = ()
    key: str = ""
    periodic: bool = False
    checkpoint_interval: float | None = None
    max_lost_work: float | None = None
    profile: str = ""
    max_latency: float = 0.0
    min_throughput: float = 0.0
    required_topology: str = ""
    preferred_topology: str = ""
    segment: int = 0
    segment_topology: str = ""


@dataclass(frozen=True, slots=True)
class Launch:
    """Run the job as these tasks, which are in order of ranks; or with none, in this cloud. `run` counts from 0.

    The job must have freed its nodes by `deadline`, a Unix time, even if the service is down then. If it can restart,
    it then waits again. A worker that replaces one of a running job may take another node, but no `drained` one.
    """

    job: str
    tasks: tuple[PlacedTask, ...]
    cloud: str = ""
    run: int = 0
    deadline: float = math.inf
    drained: frozenset[str] = frozenset()
    time_used: float = 0.0  # by the work that it has kept from earlier runs, in seconds
    share: GpuShare | None = None  # of the GPU of its one task. If it cannot be applied, the start must be refused.


@dataclass(frozen=True)
class Setup:
    """The arguments of a backend's constructor."""

    name: str
    settings: BackendSection
    folder: Path  # for its own files, under the state folder; it may not exist yet
    nodes: tuple[Node, ...] = ()  # those that the fleet file declares
    clouds: Mapping[str, PoolSection] = field(default_factory=dict)  # the clouds that it runs, and their nodes
    shadow: bool = False
    wake: Callable[[], None] = lambda: None  # requests a `poll` soon; any thread may call it
    leading: Callable[[], bool] = lambda: True  # whether this replica is the leader; check before each write
    label_keys: Callable[[], frozenset[str]] = frozenset  # the node labels that teams select on; for any thread
    fleet: Callable[[], Fleet] = lambda: _NO_FLEET  # the fleet file, for its teams and clouds; for any thread


class Backend(ABC):
    """Any method that talks to the cluster may raise `UnreachableError`, and any that changes it `RefusedError`.

    With `setup.shadow` no change is ever requested, and `poll` reports the present scheduler's jobs as managed.
    """

    interval = 1.0  # seconds between polls, unless there are calls to make or it calls `wake`
    parallel = 1  # concurrent calls, each for a different job; never during a `poll`
    assigns_devices = False  # whether a job gets exactly the GPUs that its tasks name
    resizes_jobs = False  # whether a running job's CPUs, memory and task groups can change, as its reports then show
    start_timeout = 60.0  # seconds that a job may be starting on owned nodes before it is stopped

    def __init__(self, setup: Setup) -> None:
        """Does no I/O with the cluster. Raises `InputError` if the settings cannot work."""
        self.setup = setup

    @abstractmethod
    def poll(self) -> Report:
        """Every node and job. It must show the effect of every call that has returned.

        So after `start` a job is `WAITING` only if the start has failed.
        """

    @abstractmethod
    def read(self, submission: Submission) -> JobSpec:
        """What the submission requests. Raises `InputError` or `ForbiddenError`.

        The controller sets the id, user and time. Any thread may call this, and it is called again when nodes change,
        so it must not wait for the cluster.
        """

    def dry_run(self, submission: Submission) -> None:  # noqa: B027 (optional, as are those below)
        """Raise an error if the cluster would refuse the submission. Called once, from any thread."""

    @abstractmethod
    def create_held(self, name: str, submission: Submission) -> None:
        """Create the job, held, unless one of this name exists. `name` is a DNS label that is never reused."""

    @abstractmethod
    def start(self, launch: Launch) -> None:
        """Start a waiting job, or finish starting it. If this is refused, the job must be left holding nothing.

        So a job with workers that are already running is never refused: it stays `STARTING`.
        """

    def extend(self, job: str, deadline: float) -> None:
        """Give a job that is rented, or has a lease under a budget, a later deadline.

        If this is refused, the job is stopped before the present one.

        After a restart it is called again with the deadline that the job has, or for a job that has none yet.
        Neither may be refused.
        """
        raise RefusedError("its deadline cannot be extended")

    def check_stop(self, job: str) -> None:  # noqa: B027
        """Raise `RefusedError` if `stop` would. A preemption begins only once all its victims have passed this."""

    def check_stop_with(self, job: str, others: Sequence[str], by_priority_class: bool = False) -> None:
        """As `check_stop`, if the `others` are stopped too. For a cluster that limits how much may be stopped.

        A stop `by_priority_class` is allowed even if the job will not survive it.
        """
        self.check_stop(job)

    @abstractmethod
    def stop(self, job: str, why: str) -> None:
        """Begin to stop a starting or running job, with time to checkpoint. It then waits again."""

    @abstractmethod
    def cancel(self, job: str) -> None:
        """Begin to end the job for good. It is no error if there is no such job."""

    def set_pending_reason(self, job: str, why: str) -> None:  # noqa: B027
        """Show why the job waits, where its user would look."""

    def set_held_by_limit(self, job: str, why: str) -> None:
        """As `set_pending_reason`, for a job that more nodes would not help."""
        self.set_pending_reason(job, why)

    def forget(self, job: str) -> None:  # noqa: B027
        """The job's end is on disk, so it need not be reported again."""

    def close(self) -> None:  # noqa: B027
        """Release threads and connections. Jobs go on running."""

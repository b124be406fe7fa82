"""The controller's answers, whose fields are the keys of the HTTP API.

Amounts are in whole GPUs and CPUs, and times are Unix times.
"""

from dataclasses import dataclass

from gpufleet.backends.base import Phase
from gpufleet.model.fleet import DEFAULT_CURRENCY


@dataclass(frozen=True)
class TaskView:
    node: str
    gpus: float
    devices: tuple[int, ...]  # none where the cluster chooses them


@dataclass(frozen=True)
class JobView:
    """A submitted job's id is a number. One that was found in a cluster is `CLUSTER/NAME`."""

    id: str
    name: str
    user: str  # the token's user if it was submitted, and else what the cluster says
    team: str
    phase: Phase
    gpus: float
    priority: int
    checkpointable: bool
    managed: bool  # False for another scheduler's job
    submitted: bool  # whether it came through `submit`
    cluster: str  # or cloud; blank until one is chosen
    local_name: str  # what its backend calls it
    seats: tuple[TaskView, ...]  # in order of ranks
    cause: str  # of its wait, as a word that suits a metric's label
    reason: str  # why it waits, or how it ended
    submit_time: float
    start_time: float | None  # of its first run
    end_time: float | None
    restarts: int
    cost: float
    expected_start: float | None = None  # the likeliest time, for a job that waits
    expected_start_earliest: float | None = None  # most jobs that wait start between this and the next
    expected_start_latest: float | None = None
    periodic: bool = False  # it saves only at intervals
    saved_at: float | None = None  # its last save in this run
    lost_seconds: float = 0.0  # of work that it had not saved when it was stopped
    eligible_time: float | None = None  # when it stopped waiting for a hold, a begin time or other jobs, if known
    profile: str = ""
    share: float | None = None  # of the SMs of a GPU that it shares by profile
    share_memory: int | None = None  # in bytes
    mig_profile: str = ""  # of its instance
    learned_speeds: dict[str, float] | None = None  # on the types of GPU that it was measured on; the slowest is 1


@dataclass(frozen=True)
class JobExplanation:
    """`job.reason` is the main reason and `job.expected_start` the estimate. `story` is the oldest first."""

    job: JobView
    ahead: tuple[str, ...]  # from the head of the queue; the first 1,000
    story: tuple["JobEvent", ...] = ()
    ahead_count: int = 0  # all of them
    attempts: tuple["AttemptView", ...] = ()  # those that the story tells of


@dataclass(frozen=True)
class AttemptView:
    """From the decision to start a job until it has left its nodes."""

    start: float
    end: float | None
    place: str
    outcome: str  # blank while it lasts


@dataclass(frozen=True)
class JobEvent:
    """`kind` is submitted, sent, start, burst, preempt, move, stopped, failed-start, refused-stop, or how it ended.

    `job` is blank for what happens to a fabric: link-down, link-up and tables-failed.
    """

    time: float
    job: str
    kind: str
    text: str


@dataclass(frozen=True)
class ShadowDecision:
    """In shadow mode: what gpufleet would have done, and what the present scheduler did or has yet to do."""

    time: float
    job: str
    ours: str
    theirs: str
    same: bool  # both started the job, on the same nodes; the times are not compared


@dataclass(frozen=True)
class NodeView:
    name: str
    gpu_type: str
    leaf: str
    closed: str  # why it takes no new jobs, if it does not
    used: tuple[float, ...]  # of each GPU; above 1 while room is held on top of a job that is leaving
    jobs: tuple[tuple[str, ...], ...]  # on each GPU


@dataclass(frozen=True)
class ClusterView:
    name: str
    kind: str
    trouble: str  # blank if it answers
    nodes: tuple[NodeView, ...]
    fabric_faults: tuple[str, ...] = ()  # what is down, the jobs that it has touched, and tables that are not loaded


@dataclass(frozen=True)
class CloudView:
    name: str
    trouble: str
    gpus: float  # rented now
    spent: float  # ever, running jobs included


@dataclass(frozen=True)
class CapView:
    amount: float
    charged: float  # in this period: spent, and committed to running jobs
    period_ends: float
    held: bool = False  # nothing is rented, since a restore has left `charged` in doubt


@dataclass(frozen=True)
class BudgetView:
    """In the present period, with the teams below. What is left is `amount` less `used` and `committed`."""

    unit: str  # gpu_hours or money
    amount: float
    used: float  # up to now
    committed: float  # to running jobs, for the rest of the period
    period_starts: float
    period_ends: float
    held: bool = False  # no job starts under it, since a restore has left `used` in doubt


@dataclass(frozen=True)
class TeamView:
    name: str
    quota: float
    limit: float | None
    gpus: float  # held now
    waiting_gpus: float
    budgets: tuple[BudgetView, ...] = ()  # one for each unit


@dataclass(frozen=True)
class WebhookView:
    """The last three counts are since this process began."""

    name: str
    waiting: int  # messages
    oldest: float | None  # when the first of those was made
    delivered: int
    failed: int  # attempts
    dropped: int  # messages that were given up
    error: str  # why the last attempt failed, or blank if it did not


@dataclass(frozen=True)
class FleetStatus:
    """`jobs` are those that have not ended: the queue in order, and then the rest. The logs are the newest first."""

    time: float
    policy: str
    shadow: bool
    clusters: tuple[ClusterView, ...]
    clouds: tuple[CloudView, ...]
    cap: CapView | None
    teams: tuple[TeamView, ...]
    jobs: tuple[JobView, ...]
    happenings: tuple[JobEvent, ...]
    differences: tuple[ShadowDecision, ...]
    counts: dict[str, int]  # of each kind of event, and of `passes`, since this process began
    pass_seconds: float  # spent in those passes
    reload_error: str = ""  # why the fleet file, as it is now, is not in force
    currency: str = DEFAULT_CURRENCY  # of every amount of money
    webhooks: tuple[WebhookView, ...] = ()


@dataclass(frozen=True)
class Health:
    """A standby is `alive` and not `leading`."""

    alive: bool
    leading: bool
    ready: bool  # leading, and able to answer

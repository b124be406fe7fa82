"""The rules of a Slurm site: partitions, QOS, associations, and how it orders and backfills jobs.

Names are Slurm's, and defaults too unless a comment says otherwise. Times are in seconds.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gpufleet.model.units import DAY, MINUTE

ROOT = "root"
"""The account at the top of the tree."""

PARTITION_LABEL = "slurm/partition."
"""A node in the partition `gpu` has the label `slurm/partition.gpu=true`."""

WEIGHT_LABEL = "slurm/weight"
"""A node's `Weight`, if that is not 1. Slurm fills the lightest nodes first."""

JOBS, MINUTES = "jobs", "minutes"
"""What a limit counts if it is on no TRES."""

Weights = tuple[tuple[str, float], ...]
"""For each TRES, such as `cpu`, `mem` (in MiB), `node`, `gres/gpu` or `gres/gpu:h100`."""


class LimitKind(StrEnum):
    # On what runs at once.
    GRP_TRES = "GrpTRES"
    GRP_JOBS = "GrpJobs"
    GRP_TRES_RUN_MINS = "GrpTRESRunMins"
    MAX_TRES_PER_USER = "MaxTRESPerUser"
    MAX_JOBS_PER_USER = "MaxJobsPerUser"
    MAX_TRES_PER_ACCOUNT = "MaxTRESPerAccount"
    MAX_JOBS_PER_ACCOUNT = "MaxJobsPerAccount"
    MAX_JOBS = "MaxJobs"
    # On one job.
    MAX_TRES = "MaxTRES"
    MAX_TRES_PER_NODE = "MaxTRESPerNode"
    MAX_TRES_MINS = "MaxTRESMins"
    MAX_WALL = "MaxWall"
    MIN_TRES = "MinTRES"


GROUP_LIMITS = frozenset({LimitKind.GRP_TRES, LimitKind.GRP_JOBS, LimitKind.GRP_TRES_RUN_MINS})
"""These count all the jobs of a QOS, or all below an account. An account's other limits are inherited instead."""


class Limit(NamedTuple):
    kind: LimitKind
    counts: str  # a TRES, `JOBS` or `MINUTES`
    amount: float


@dataclass(frozen=True, slots=True)
class Partition:
    """Its nodes are those that have its label. An empty `allow_` list allows all."""

    name: str
    default: bool = False
    tier: int = 1
    job_factor: int = 1
    max_time: float | None = None
    default_time: float | None = None
    min_nodes: int = 0
    max_nodes: int | None = None
    qos: str = ""  # whose limits, but not priority, apply to every job here
    allow_accounts: tuple[str, ...] = ()
    deny_accounts: tuple[str, ...] = ()
    allow_qos: tuple[str, ...] = ()
    deny_qos: tuple[str, ...] = ()
    billing_weights: Weights = ()  # with none, a job is billed its CPUs

    @property
    def label(self) -> tuple[str, str]:
        return PARTITION_LABEL + self.name, "true"


@dataclass(frozen=True, slots=True)
class Qos:
    name: str
    priority: int = 0
    usage_factor: float = 1.0
    flags: tuple[str, ...] = ()
    limits: tuple[Limit, ...] = ()


@dataclass(frozen=True, slots=True)
class Association:
    """An account, or with `user` one user in it, perhaps in one partition only. What it leaves out, it inherits."""

    account: str
    user: str = ""
    partition: str = ""
    parent: str = ROOT  # of an account
    shares: int | None = 1  # None is `Fairshare=parent`
    priority: int | None = None
    qos: tuple[str, ...] = ()  # that its jobs may use
    default_qos: str = ""
    limits: tuple[Limit, ...] = ()

    @property
    def key(self) -> tuple[str, str, str]:
        return self.account, self.user, self.partition


@dataclass(frozen=True, slots=True)
class SlurmSettings:
    """From slurm.conf. A count of 0 is no limit."""

    enforce: tuple[str, ...] = ("limits", "qos")  # Slurm's default is none, but who writes a limit here means it
    multifactor: bool = True
    priority_flags: tuple[str, ...] = ()
    weight_age: int = 0
    weight_assoc: int = 0
    weight_fairshare: int = 0
    weight_job_size: int = 0
    weight_partition: int = 0
    weight_qos: int = 0
    weight_tres: Weights = ()
    favor_small: bool = False
    max_age: float = 7 * DAY
    half_life: float = 7 * DAY  # 0 is no decay
    calc_period: float = 5 * MINUTE

    sched_interval: int = 60
    default_queue_depth: int = 100
    partition_job_depth: int = 0

    backfill: bool = True
    bf_interval: int = 30  # -1 turns backfill off
    bf_resolution: int = 60
    bf_window: float = DAY
    bf_max_job_test: int = 500
    bf_max_job_start: int = 0
    bf_max_job_part: int = 0
    bf_max_job_user: int = 0
    bf_max_job_user_part: int = 0
    bf_max_job_assoc: int = 0
    bf_max_job_array_resv: int = 20
    bf_job_part_count_reserve: int = 0
    bf_min_age_reserve: int = 0
    bf_min_prio_reserve: int = 0


@dataclass(frozen=True, slots=True)
class SlurmSite:
    settings: SlurmSettings = SlurmSettings()
    partitions: tuple[Partition, ...] = ()
    qos: tuple[Qos, ...] = ()
    associations: tuple[Association, ...] = ()

    @property
    def default_partition(self) -> Partition | None:
        """As in slurm.conf, the last that claims to be."""
        return next((each for each in reversed(self.partitions) if each.default), None)

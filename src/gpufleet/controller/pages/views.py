"""The answers, whose fields are the keys of the HTTP API. A page's `total` counts all that match, on every page."""

from dataclasses import dataclass

from gpufleet.controller.views import (
    CapView,
    CloudView,
    JobEvent,
    JobView,
    NodeView,
    ShadowDecision,
    TeamView,
    WebhookView,
)


@dataclass(frozen=True)
class JobPage:
    time: float
    total: int
    jobs: list[JobView]
    places: dict[str, int]  # in the queue, from 1, of the jobs that wait
    node_counts: dict[str, int]  # of the jobs that have `seats`, which may have been cut short


@dataclass(frozen=True)
class ListedNode(NodeView):
    cluster: str


@dataclass(frozen=True)
class Holder:
    """A job on a node. Its `owner` is its team, or else its user; another scheduler's job has none."""

    owner: str | None
    gpus: float


@dataclass(frozen=True)
class NodePage:
    time: float
    total: int
    nodes: list[ListedNode]
    holders: dict[str, Holder]  # by job
    owners: list[str]  # those that hold the most of the fleet's GPUs, the largest first


@dataclass(frozen=True)
class MapLeaf:
    """Nodes that follow each other in their cluster and have the same leaf, or none."""

    name: str
    nodes: list[str]


@dataclass(frozen=True)
class GpuMap:
    """A node is a character for each GPU, which says who holds the most of it.

    `a` is the first of `owners`, `b` the second, and so on. `+` is any other owner, `!` another scheduler, `.` an idle
    GPU, and `#` an idle GPU of a closed node.
    """

    owners: list[str]
    clusters: dict[str, list[MapLeaf]]


@dataclass(frozen=True)
class ClusterSummary:
    name: str
    kind: str
    trouble: str  # blank if it answers
    fabric_faults: tuple[str, ...]
    gpu_types: list[str]
    nodes: int
    closed_nodes: int
    gpus: int
    held_gpus: float


@dataclass(frozen=True)
class ShadowSummary:
    decisions: int  # the last ones, which are kept
    same: int  # of those, the starts that the present scheduler made on the same nodes, however much later
    differences: list[ShadowDecision]  # the newest of the others


@dataclass(frozen=True)
class Overview:
    time: float
    policy: str
    currency: str
    clusters: list[ClusterSummary]
    clouds: tuple[CloudView, ...]
    cap: CapView | None
    phases: dict[str, int]  # how many jobs are in each, other schedulers' too
    waiting_jobs: int  # that wait for gpufleet, or are held
    waiting_gpus: float
    teams: list[TeamView]  # those nearest to their budgets, and then those that hold the most
    team_count: int
    happenings: list[JobEvent]  # the newest first
    shadow: ShadowSummary | None
    reload_error: str = ""  # why the fleet file, as it is now, is not in force
    webhooks: tuple[WebhookView, ...] = ()


@dataclass(frozen=True)
class TeamHistory:
    """A value for each period: the mean of its samples, or null if the service did not run then."""

    team: TeamView
    held: list[float | None]
    waiting: list[float | None]
    quota: list[float | None]


@dataclass(frozen=True)
class TeamPage:
    time: float
    total: int
    currency: str
    start: float  # of the first period
    step: float  # the seconds in each
    teams: list[TeamHistory]

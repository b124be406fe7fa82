"""What a scheduler may know about a job. How long it will run is not part of that."""

from dataclasses import dataclass
from typing import NamedTuple

LARGE_JOB_GPUS = 32

COLLECTIVES = ("ring", "halving-doubling", "all-to-all")
ONE_LEAF, ISOLATED = "leaf", "isolated"


class Request(NamedTuple):
    """What a whole job asks for, in the units of `units.py`.

    With `workers` the job is that many equal workers, each inside a node. With none it takes as
    many whole nodes as it fills, and one more node for the rest. No types or clusters means any.
    `network` is blank, `ONE_LEAF` or `ISOLATED`. `nodes`, each with its cluster, are the only owned
    ones that it may use. Workers that are `spread` each need a node of their own.
    """

    gpus: int
    cpus: int = 0
    memory: int = 0
    workers: int = 0
    gpu_types: tuple[str, ...] = ()
    clusters: tuple[str, ...] = ()
    network: str = ""
    collective: str = "ring"
    nodes: frozenset[tuple[str, str]] | None = None
    spread: bool = False


@dataclass(frozen=True, slots=True)
class Job:
    """A gang that runs inside one cluster. `cluster` is its home; a higher `priority` goes first."""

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
    profile: str = ""  # the name of the workload that says how it runs on part of a GPU
    may_burst: bool = True
    data: int = 0  # bytes that go with it to a cloud
    # Only a live cluster sets these.
    may_preempt: bool = True
    restartable: bool = True  # whether it can be stopped at the end of a lease and run again later
    extendable: bool = True  # whether the deadline of its rental can be moved once it runs
    grace: float = 0.0  # the most seconds from being told to stop until it has left

    @property
    def owner(self) -> str:
        """Who shares the fleet with whom: the team, or else the user."""
        return self.team or self.user

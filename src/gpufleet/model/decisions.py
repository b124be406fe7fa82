"""What the scheduler tells a driver."""

from dataclasses import dataclass
from enum import StrEnum

from gpufleet.model.allocation import Allocation
from gpufleet.model.cloud import Quote
from gpufleet.model.reason import Reason
from gpufleet.model.sharing import GpuShare, MigInstance


@dataclass(slots=True, init=False)
class Start:
    """Run the job here. The ledger already counts it, so a start that fails must be reported as `Stopped`."""

    job: str
    allocation: Allocation

    def __init__(self, job: str, allocation: Allocation) -> None:
        self.job, self.allocation = job, allocation


@dataclass(slots=True)
class Burst:
    """Order these machines, and run the job on them once they are up. Its end or loss is reported like any other."""

    job: str
    quote: Quote


@dataclass(slots=True)
class Renew:
    """The job's rented machines are now paid for until this time."""

    job: str
    until: float


@dataclass(slots=True)
class Preempt:
    """Stop the job and report `Stopped`. It then waits again, with its progress if it can checkpoint."""

    job: str
    reason: Reason


@dataclass(slots=True)
class Move:
    """Stop the job, keeping its progress, and report `Stopped`. `to` is held for it, and a `Start` follows."""

    job: str
    to: Allocation
    reason: Reason


@dataclass(slots=True)
class Repartition:
    """The job now has this part of its GPU. The first comes after the job's `Start`, among the same decisions.

    A job that gets none has all of its GPU. Only on an ideal GPU does it ever get a second.
    """

    job: str
    to: GpuShare


@dataclass(slots=True)
class SetMigLayout:
    """Give this empty card these instances and no others, before any job of these decisions starts on it."""

    node: int
    device: int
    instances: tuple[MigInstance, ...]


@dataclass(slots=True)
class Speed:
    """By our model, the job now does this many seconds of its work each second. A run starts at its type's speed."""

    job: str
    speed: float


class Outcome(StrEnum):
    REROUTED = "rerouted"
    SHARED = "shared"
    CUT = "cut"
    RESTORED = "restored"

    def told(self, cause: str) -> str:
        return {
            Outcome.REROUTED: f"took other links after a change to {cause}",
            Outcome.SHARED: f"lost links of its own after a change to {cause}, and shares others",
            Outcome.CUT: f"has no path between some of its nodes after a change to {cause}",
            Outcome.RESTORED: f"got better links back after a change to {cause}",
        }[self]


@dataclass(slots=True)
class Rerouted:
    """The running job's allocation has a new wiring, or none if it is `CUT`. `part` names what failed or came back."""

    job: str
    outcome: Outcome
    part: str


@dataclass(slots=True)
class Reject:
    """The job can never run on this fleet. The scheduler has forgotten it."""

    job: str
    reason: Reason


@dataclass(slots=True)
class Queued:
    """The job waits, with the others that ask for the same, until its next `Start`."""

    job: str
    request_class: int


@dataclass(slots=True)
class Blocked:
    """Every job of the class now waits for this reason. Sent once for each change of cause."""

    request_class: int
    reason: Reason


@dataclass(slots=True)
class WakeAt:
    """Run a pass at this time even if nothing happens. It replaces any earlier request."""

    time: float


Decision = (
    Start
    | Burst
    | Renew
    | Preempt
    | Move
    | Repartition
    | SetMigLayout
    | Speed
    | Rerouted
    | Reject
    | Queued
    | Blocked
    | WakeAt
)

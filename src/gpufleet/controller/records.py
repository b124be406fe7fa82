"""What the controller knows about one job, beyond what the scheduler does."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from gpufleet.backends.base import JobReport, JobSpec, Phase, PlacedTask, Progress, Submission
from gpufleet.estimate.speeds import StepCounter
from gpufleet.formats.routes.stored import Cells
from gpufleet.model.cloud import Rental
from gpufleet.model.job import Job, NodeName
from gpufleet.model.reason import Reason
from gpufleet.model.sharing import GpuShare


class RunState(Enum):
    SIMULATED = auto()  # on a shadow backend: the job does not really run
    PLANNED = auto()  # the cluster has not been told to start it
    UNCERTAIN = auto()  # the cluster may have been told, so it is told again
    STARTING = auto()  # the cluster has been told
    RUNNING = auto()  # the cluster has reported it running
    RECOVERED = auto()  # running, but its backend may not know the placement, and is told again if it needs that


SIMULATED, PLANNED, UNCERTAIN, STARTING, RUNNING, RECOVERED = RunState

Transition = dict[RunState, RunState]
"""The state after it, for each state that it changes."""

SEND_START: Transition = {PLANNED: STARTING, UNCERTAIN: STARTING, RECOVERED: RUNNING}
LOSE_START: Transition = {STARTING: UNCERTAIN, RUNNING: RECOVERED}  # no answer came, or the backend was replaced
CONFIRM: Transition = {PLANNED: RUNNING, UNCERTAIN: RUNNING, STARTING: RUNNING}


class EvictionState(Enum):
    REQUESTED = auto()
    ALLOWED = auto()  # the cluster would accept the stop
    SENT = auto()


@dataclass(slots=True, eq=False)
class Eviction:
    """A run is to be stopped."""

    reason: str
    victims: list["JobRecord"] = field(default_factory=list)  # of the same plan, this job among them
    state: EvictionState = EvictionState.REQUESTED
    start_failed: bool = False
    by_priority_class: bool = False
    ends_spending: bool = False  # its team's budget has no more for it
    deadline: float = math.inf  # for leaving, once it has been sent


@dataclass(slots=True, eq=False)
class Run:
    """One attempt as its cluster sees it, from the decision to start until the job has left."""

    state: RunState
    tasks: tuple[PlacedTask, ...]
    since: float
    rental: Rental | None = None
    wiring: tuple[str, Cells] | None = None  # the fabric and layout at the time, and the links that it uses
    routes: dict[str, Any] | None = None  # what the operator's command reads, by its action
    saved_at: float | None = None  # the last save of a periodic job
    reported_save: float | None = None  # the last time that its cluster gave for one, right or not
    share: GpuShare | None = None  # of its one GPU, if it shares that by profile
    deadline: float = math.inf  # of its lease under its team's budget

    # The rest is not stored.
    eviction: Eviction | None = None
    continues: bool = False  # it was running already, and has been found on other nodes
    rerouted: str = ""  # what a failed link has done to it
    start_deadline: float = math.inf
    sent_deadline: float = 0.0  # `paid_until`, as the cluster last accepted it
    seen_at: float = 0.0  # when the cluster last reported it on its nodes or machines
    gpu_memory: int = 0  # the most that the scheduler has been told of
    resume_at: float = 0.0  # the next step of an unfinished start
    reported_progress: Progress | None = None
    steps: StepCounter = field(default_factory=StepCounter)

    def change(self, transition: Transition) -> None:
        self.state = transition.get(self.state, self.state)

    @property
    def paid_until(self) -> float:
        """Its cluster ends it by then, even if the service is down."""
        return min(self.deadline, self.rental.paid_until) if self.rental else self.deadline

    @property
    def may_have_started(self) -> bool:
        return self.state not in (SIMULATED, PLANNED)

    @property
    def start_was_sent(self) -> bool:
        return self.state in (STARTING, RUNNING)

    @property
    def has_run(self) -> bool:
        return self.state in (RUNNING, RECOVERED)

    @property
    def start_was_notified(self) -> bool:
        return self.has_run or self.continues

    @property
    def stop_was_sent(self) -> bool:
        return self.eviction is not None and self.eviction.state is EvictionState.SENT


@dataclass(slots=True, eq=False)
class JobRecord:
    """`job` has the fleet-wide id. `cluster` is the backend that has the job as `name`, and is blank until chosen."""

    job: Job
    name: str
    cluster: str = ""
    submission: Submission | None = None
    delivered: bool = True  # its cluster has reported it
    managed: bool = True
    cancelled_by: str = ""
    run: Run | None = None
    runs: int = 0
    failed_runs: int = 0  # of those, the ones that failed to start, after which the next is no restart
    progress: float = 0.0  # seconds of work kept from the runs that have ended
    lost: float = 0.0  # and those that a periodic job had not saved
    first_start: float | None = None
    cost: float = 0.0
    held: bool = False  # after a restore, since it may have run after the backup was made
    time_used: float = 0.0  # the seconds that its `progress` took, whatever its speed
    step_rates: dict[str, float] = field(default_factory=dict)  # as it reported them, by GPU type

    # The rest is not stored.
    specs: dict[str, JobSpec] = field(default_factory=dict)  # by cluster
    report: JobReport | None = None
    scheduled_as: Job | None = None  # as the scheduler has it, once the pending events are applied
    rejected: tuple[Job, Reason] | None = None
    pending_operations: int = 0
    failures: int = 0  # starts, in a row
    last_error: str = ""
    avoids: set[NodeName] = field(default_factory=set)  # nodes that refused it; a blank node is the whole cluster
    avoids_nodes_until: float = 0.0  # since a gang may need every node, and a refusal may pass
    needs_idle_gpu: bool = False  # it asks for a fraction, which would otherwise be put beside another user's
    back_off_until: float = 0.0
    protected_until: float = 0.0  # from being chosen as a victim
    read_at: float = 0.0  # when its submission was last read
    deliver_at: float = 0.0
    cancel_at: float = 0.0
    published_reason: str = ""  # the cause of waiting that its cluster shows

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def real_run(self) -> Run | None:
        run = self.run  # read once, since a search reads it without the lock
        return run if run and run.state is not SIMULATED else None

    @property
    def phase(self) -> Phase:
        reported, run = self.report and self.report.phase, self.real_run
        if self.cancelled_by or reported is Phase.STOPPING or (run and run.stop_was_sent):
            return Phase.STOPPING
        if run:
            return Phase.RUNNING if run.has_run else Phase.STARTING
        return Phase.HELD if reported is Phase.HELD or self.rejected or self.held else Phase.WAITING

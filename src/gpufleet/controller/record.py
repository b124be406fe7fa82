"""What the driver keeps about one job, beside what the pass does."""

import math
from dataclasses import dataclass, field
from typing import Any

from gpufleet.backends.base import JobReport, JobSpec, Phase, PlacedTask, Submission
from gpufleet.formats.routes.stored import Cells
from gpufleet.model.cloud import Rental
from gpufleet.model.job import Job
from gpufleet.model.reason import Reason


@dataclass(slots=True, eq=False)
class Run:
    """One stay on seats or in a cloud, from the decision to start until the job has left."""

    seats: tuple[PlacedTask, ...]
    since: float
    rental: Rental | None = None
    wiring: tuple[str, Cells] | None = None  # the fabric and layout at the time, and the links that it uses
    routes: dict[str, Any] | None = None  # what the operator's command reads, by its action
    confirmed: bool = False  # the cluster has reported it running

    # The rest is not saved: after a restart, orders are given again.
    ordered: bool = False
    maybe_ordered: bool = False
    imagined: bool = False  # in shadow mode
    deadline: float = math.inf  # for starting, or for leaving
    sent_deadline: float = 0.0  # of its rental, as the cluster last accepted it
    seen_at: float = 0.0  # when the cluster last reported it on its seats or machines
    resume_at: float = 0.0  # an unfinished start
    leaving: str = ""  # why it has to
    fellows: list["Record"] = field(default_factory=list)  # the victims of the same plan
    checked: bool = False
    told_to_stop: bool = False
    failed: bool = False  # it is being stopped because it never got going


@dataclass(slots=True, eq=False)
class Record:
    """`job` has the fleet-wide id. `site` is the backend that has the job, under `name`; it is blank until chosen."""

    job: Job
    name: str
    site: str = ""
    submission: Submission | None = None
    delivered: bool = True
    managed: bool = True
    cancelled_by: str = ""
    run: Run | None = None
    runs: int = 0
    progress: float = 0.0
    first_start: float | None = None
    cost: float = 0.0
    held: bool = False  # after a restore, since it may have run after the backup was made

    # The rest is not saved.
    asks: dict[str, JobSpec] = field(default_factory=dict)  # by site
    report: JobReport | None = None
    known_as: Job | None = None  # to the pass, once it has heard the events that are on their way
    rejected: tuple[Job, Reason] | None = None
    orders: int = 0  # that have not been answered
    failures: int = 0
    trouble: str = ""  # the last of them
    not_before: float = 0.0  # for its next start
    avoids: set[tuple[str, str]] = field(default_factory=set)  # nodes that refused it, or with no name their site
    stays_until: float = 0.0  # before which it is not chosen as a victim
    read_at: float = 0.0  # when its submission was last read
    deliver_at: float = 0.0
    cancel_at: float = 0.0
    is_news: bool = False  # it has appeared since the service began, and has not been looked at
    told: str = ""  # the cause of waiting that its cluster shows

    @property
    def id(self) -> str:
        return self.job.id

    @property
    def phase(self) -> Phase:
        reported, run = self.report and self.report.phase, self.run
        if self.cancelled_by or reported is Phase.STOPPING or (run and run.told_to_stop):
            return Phase.STOPPING
        if run and not run.imagined:
            return Phase.RUNNING if run.confirmed else Phase.STARTING
        return Phase.HELD if reported is Phase.HELD or self.rejected or self.held else Phase.WAITING

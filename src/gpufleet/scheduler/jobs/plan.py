"""Jobs that must leave, and the jobs that start once they all have."""

import math
from dataclasses import dataclass

from gpufleet.model.allocation import Allocation
from gpufleet.model.reason import Reason
from gpufleet.scheduler.jobs.queue import Entry


@dataclass(slots=True)
class PreemptionPlan:
    """A job that is in both is moved. A leaving job may already be stopping for another plan."""

    leaving: dict[Entry, Reason]
    starts: dict[Entry, Allocation]
    ready_at: float = math.inf  # known once all have left: when the links of those that start are set up

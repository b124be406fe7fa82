"""The stage that says when to rent. `bursting.py` carries it out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

from gpufleet.model.cloud import Quote
from gpufleet.model.reason import Reason
from gpufleet.model.units import HOUR
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.plugin import Stage


class CloudBurstStage(Stage, ABC):
    """Says when a waiting job goes to a cloud."""

    revise_at: float = math.inf
    """When `revise` should next be called, if any job still waits."""

    @abstractmethod
    def leave_at(self, entry: Entry) -> float:
        """When this job should stop waiting. Asked when it begins to wait, at that time, and after a revision."""

    @property
    def may_delay(self) -> bool:
        """Whether the delay budget leaves room for restarts and interruptions."""
        return True

    def patience(self, entry: Entry) -> float:
        """How much more delay it is worth to keep this job out of the cloud."""
        return math.inf

    def revise(self) -> bool:
        """Called in every pass. Whether `leave_at` should be asked again of every waiting job."""
        return False

    def prefer(self, entry: Entry, quotes: list[Quote]) -> list[Quote]:
        """The quotes worth taking, the best first: by the cost of an hour's work."""
        return sorted(self.allowed(entry, quotes), key=lambda quote: quote.cost(HOUR / self.speed(entry, quote)))

    def speed(self, entry: Entry, quote: Quote) -> float:
        return self.state.speed(entry.job, quote.gpu_type)

    def allowed(self, entry: Entry, quotes: list[Quote]) -> list[Quote]:
        """Spot machines are for jobs that can afford an interruption, unless there are no others."""
        if entry.job.checkpointable and self.may_delay:
            return quotes
        return [quote for quote in quotes if not quote.spot] or quotes

    def recall_at(self, entry: Entry) -> float:
        """When to ask `recall` about this job, which is in a cloud."""
        return math.inf

    def recall(self, entry: Entry) -> Reason | None:
        """Why the job should be stopped there, and wait again."""
        return None

    def to_move_home(self, rented: Iterable[Entry]) -> list[Entry]:
        """Of the jobs in a cloud, those to move to owned GPUs if they fit, in order."""
        return []

"""An order stage from outside the package. Install it, then pass `--set order=small-first`."""

import math
from dataclasses import dataclass

from gpufleet.policy import Entry, Order


@dataclass
class SmallFirst(Order):
    """The fewest GPUs first, but a job that has waited for `patience` seconds goes to the front."""

    patience: float = 6 * 3600.0

    def rank(self, entry: Entry) -> float:
        return 0.0 if self._overdue(entry) else entry.job.request.gpus

    def review_at(self, entry: Entry) -> float:
        return math.inf if self._overdue(entry) else entry.job.submit_time + self.patience

    def _overdue(self, entry: Entry) -> bool:
        return self.state.now >= entry.job.submit_time + self.patience

"""What jobs have asked for so far."""

from collections import Counter
from collections.abc import Mapping

from gpufleet.model.job import Request
from gpufleet.scheduler.jobs.shape import JobShape

_REMEMBERED_JOBS = 40_000
_MOST_JOBS_BETWEEN_EDITIONS = 4_000


class Demand:
    """Counts jobs by shape. `edition` rises in steps, so that what is derived from the counts can be kept."""

    def __init__(self) -> None:
        self.edition = 0
        self.counts: Counter[JobShape] = Counter()
        self._seen = self._next_edition = 0
        self._fixed = False

    def count(self, shape: JobShape) -> None:
        if self._fixed:
            return
        self.counts[shape] += 1
        self._seen += 1
        if self._seen > self._next_edition:
            self.edition += 1
            self._next_edition = self._seen + min(self._seen // 4, _MOST_JOBS_BETWEEN_EDITIONS)
            if self.counts.total() > _REMEMBERED_JOBS:
                self.counts = Counter({shape: count // 2 for shape, count in self.counts.items() if count > 1})

    def fix(self, counts: Mapping[JobShape, int]) -> None:
        """Use this mix from now on, whatever arrives."""
        self.counts, self._fixed = Counter(counts), True
        self.edition += 1

    def merge_alike(self) -> None:
        """Count shapes that differ only in their lists of nodes as the latest of them."""
        latest: dict[Request, JobShape] = {}
        merged: Counter[JobShape] = Counter()
        for shape, count in reversed(self.counts.items()):
            merged[latest.setdefault(shape.request.on_any_node(), shape)] += count
        self.counts = Counter(dict(reversed(merged.items())))

    def shares(self) -> dict[JobShape, float]:
        total = self.counts.total()
        return {shape: count / total for shape, count in self.counts.items()}

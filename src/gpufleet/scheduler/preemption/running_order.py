"""One cluster's running jobs in the order in which they give way, kept up at the cost of what changed."""

from bisect import bisect_left
from collections.abc import Callable
from heapq import heappop, heappush

from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import SchedulerView

_Place = tuple[int, float, int]  # the priority, minus the rank, and the order of arrival


class RunningOrder:
    """The lowest priority first, and then the worst rank. A rank is kept for as long as the job's other estimates."""

    def __init__(self, state: SchedulerView, rank: Callable[[Entry], float]) -> None:
        self._state, self._rank = state, rank
        self._jobs: list[Entry] = []
        self._places: list[_Place] = []  # of each of those
        self._place_of: dict[Entry, _Place] = {}
        self._unranked: dict[Entry, None] = {}
        self._due_at: dict[Entry, float] = {}
        self._due: list[tuple[float, int, Entry]] = []  # a row counts only while its time is in `_due_at`

    def add(self, entry: Entry) -> None:
        """Or rank it again. That waits until somebody asks, since most jobs end before anybody does."""
        self.remove(entry)
        self._unranked[entry] = None

    def remove(self, entry: Entry) -> None:
        if entry in self._place_of:
            index = bisect_left(self._places, self._place_of.pop(entry))
            del self._jobs[index], self._places[index], self._due_at[entry]
        else:
            self._unranked.pop(entry, None)

    def behind(self, priority: int, rank: float) -> list[Entry]:
        """The jobs of a lower priority, and those of this one that rank worse."""
        while self._due and self._due[0][0] <= self._state.now:
            time, _, entry = heappop(self._due)
            if self._due_at.get(entry) == time:
                self.add(entry)
        if self._unranked:
            for entry in self._unranked:
                self._insert(entry)
            self._unranked.clear()
        return self._jobs[: bisect_left(self._places, (priority, -rank, -1))]

    def _insert(self, entry: Entry) -> None:
        place = self._place_of[entry] = entry.job.priority, -self._rank(entry), entry.serial
        index = bisect_left(self._places, place)
        self._places.insert(index, place)
        self._jobs.insert(index, entry)
        self._state.notes(entry)  # sets `notes_until`
        due = self._due_at[entry] = min(entry.notes_until, entry.review_at)
        heappush(self._due, (due, entry.serial, entry))

"""One queue's request classes in the order of their teams' standings, kept up at the cost of what changed."""

import math
from bisect import bisect_left, insort
from heapq import heappop, heappush

from gpufleet.scheduler.jobs.queue import RequestClass, SortKey, WaitQueue


class HeadsByStanding:
    """`rows` has the sort key of each class's first job. It is right once every class of `take_stale` is placed."""

    def __init__(self, queue: WaitQueue) -> None:
        self.rows: list[SortKey] = []
        self._row_of: dict[RequestClass, SortKey] = {}
        self._stale: dict[RequestClass, None] = dict.fromkeys(queue.classes)
        self._by_team: dict[str, dict[RequestClass, None]] = {}
        self._expiries: list[tuple[float, str]] = []
        self._expires_at: dict[str, float] = {}  # each team's earliest of those, which makes later ones needless

    def class_changed(self, request_class: RequestClass) -> None:
        self._stale[request_class] = None

    def team_changed(self, team: str) -> None:
        if team in self._by_team:
            self._stale.update(self._by_team.pop(team))

    def is_stale(self, request_class: RequestClass) -> bool:
        return request_class in self._stale

    def take_stale(self, now: float) -> list[RequestClass]:
        """Take out the rows that may be wrong, and return those of their classes that still have jobs."""
        while self._expiries and self._expiries[0][0] <= now:
            _, team = heappop(self._expiries)
            self._expires_at.pop(team, None)
            self.team_changed(team)
        stale, self._stale = self._stale, {}
        for request_class in stale:
            if request_class in self._row_of:
                del self.rows[bisect_left(self.rows, self._row_of.pop(request_class))]
        return [request_class for request_class in stale if request_class.keys]

    def place(self, request_class: RequestClass, teams: list[str], until: float) -> None:
        """Its row holds until that time, or until one of these teams changes."""
        row = self._row_of[request_class] = request_class.queue.sort_key(request_class.keys[0])
        insort(self.rows, row)
        for team in teams:
            self._by_team.setdefault(team, {})[request_class] = None
        if until < self._expires_at.get(teams[0], math.inf):
            self._expires_at[teams[0]] = until
            heappush(self._expiries, (until, teams[0]))

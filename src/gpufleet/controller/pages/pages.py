"""What the dashboard and `gpufleet status` ask.

Totals, orders and filters read every job or node, so readers share them, and in a large fleet they are some seconds
old. The jobs and nodes on a page are read as they are now.
"""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from gpufleet.backends.base import Phase
from gpufleet.controller.controller import Controller
from gpufleet.controller.pages.job_filter import JobFilter
from gpufleet.controller.pages.jobs import JobState, UnfinishedJobs, ended_jobs
from gpufleet.controller.pages.metrics import MetricsSnapshot, QueueTotals
from gpufleet.controller.pages.nodes import NodeFilter, NodeTable, listed_nodes
from gpufleet.controller.pages.overview import overview_of
from gpufleet.controller.pages.shared import Result, SharedResults
from gpufleet.controller.pages.views import GpuMap, JobPage, NodePage, Overview, TeamHistory, TeamPage
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.jobs import JobSnapshot
from gpufleet.controller.status.teams import NOT_STARTED, JobTotals
from gpufleet.controller.storage.job_store import job_events
from gpufleet.controller.storage.team_samples import Span, TeamSamples
from gpufleet.controller.views import JobExplanation, JobView, TeamView

_EVENTS_SHOWN = _SHORT_PAGE = 100


@dataclass(frozen=True)
class Pages:
    """For any thread. Nothing in an answer is older than `newer_than`, which is on the monotonic clock."""

    controller: Controller
    shared: SharedResults
    newer_than: float = -math.inf

    def overview(self) -> Overview:
        def compute() -> Overview:
            totals, nodes = self._totals(), self._node_table()
            events = job_events(self.controller.manager.database, _EVENTS_SHOWN)
            return self._read(lambda state: overview_of(state, totals, nodes, events))

        return replace(self._shared("overview", compute), time=time.time())

    def metrics(self) -> MetricsSnapshot:
        def compute() -> MetricsSnapshot:
            totals, queue, nodes = self._totals(), self._read(QueueTotals), self._node_table()
            return self._read(lambda state: MetricsSnapshot(state, totals, queue, nodes))

        return self._shared("metrics", compute)

    def jobs(self, state: JobState, wanted: JobFilter, offset: int = 0, limit: int | None = None) -> JobPage:
        """A team's jobs include those of the teams under it."""
        wanted = replace(
            wanted, teams=self._with_children(wanted.teams), reader=wanted.reader if wanted.words else None
        )
        if state in ("unfinished", "waiting", "running"):
            total, views, places = self._unfinished(state, wanted, offset, limit)
        else:
            asked, database = (state, wanted, offset, limit), self.controller.manager.database
            (total, views), places = self._shared(asked, lambda: ended_jobs(database, *asked)), {}
        node_counts = {view.id: len({seat.node for seat in view.seats}) for view in views if view.seats}
        return JobPage(time.time(), total, views, places, node_counts)

    def why(self, job: JobView) -> JobExplanation:
        return self.controller.why(job.id, self._unfinished_jobs().queue if job.phase is Phase.WAITING else ())

    def nodes(self, wanted: NodeFilter, offset: int = 0, limit: int | None = None) -> NodePage:
        owners, rows = self._shared(wanted, lambda: ((table := self._node_table()).owners, wanted.select(table.rows)))
        nodes, holders = self._read(lambda state: listed_nodes(state, rows[_slice(offset, limit)]))
        return NodePage(time.time(), len(rows), nodes, holders, owners)

    def map(self) -> GpuMap:
        return self._shared("map", lambda: self._node_table().map())

    def teams(self, span: Span, search: str = "", offset: int = 0, limit: int | None = None) -> TeamPage:
        """Those of the fleet file in its order, and then any other that has had jobs in the span."""

        def compute() -> TeamPage:
            samples = TeamSamples(self.controller.manager.database, span, time.time())
            teams = {team.name: team for team in self._totals().teams}
            teams |= {name: TeamView(name, 0, None, 0, 0) for name in samples.teams() if name not in teams}
            found = [team for team in teams.values() if search.strip().lower() in team.name.lower()]
            page = [TeamHistory(team, *samples.of(team.name)) for team in found[_slice(offset, limit)]]
            currency = self.controller.manager.settings.fleet.fleet.currency
            return TeamPage(0.0, len(found), currency, samples.start, samples.step, page)

        return replace(self._shared((span, search, offset, limit), compute), time=time.time())

    def _unfinished(
        self, state: JobState, wanted: JobFilter, offset: int, limit: int | None
    ) -> tuple[int, list[JobView], dict[str, int]]:
        """How many match, the page's jobs, and their places.

        A job that has started since the lists were made stays in the queue's, or it would be in none.
        """
        jobs, found = self._shared((state, wanted), lambda: self._unfinished_jobs().find(state, wanted))
        page = {jobs[position].job.id: position for position in found[_slice(offset, limit)]}
        with self.controller.manager.locked() as loop:
            copies = [JobSnapshot(loop.state, record) for record in filter(None, map(loop.state.records.get, page))]
            # Each taking of the lock may wait for a pass, so a short page takes it only once.
            is_short = len(copies) <= _SHORT_PAGE
            views = self._views(copies) if is_short else []
        views = views if is_short else self._views(copies)
        placed = [view.id for view in views if view.phase in NOT_STARTED and state != "running"]
        return len(found), views, {id: page[id] + 1 for id in placed}

    def _views(self, copies: list[JobSnapshot]) -> list[JobView]:
        return self.controller.with_expected_starts(copy.view() for copy in copies)

    def _unfinished_jobs(self) -> UnfinishedJobs:
        return self._shared("jobs", lambda: self._read(UnfinishedJobs))

    def _with_children(self, teams: tuple[str, ...]) -> tuple[str, ...]:
        if not teams:
            return ()
        queues = self.controller.manager.settings.fleet.fleet.queues
        return teams + self._with_children(tuple(queue.name for queue in queues if queue.parent in teams))

    def _totals(self) -> JobTotals:
        return self._shared("totals", lambda: self._read(JobTotals))

    def _node_table(self) -> NodeTable:
        return self._shared("nodes", lambda: self._read(NodeTable))

    def _shared(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        return self.shared.get(key, compute, self.newer_than)

    def _read(self, reader: Callable[[ControllerState], Result]) -> Result:
        with self.controller.manager.locked() as loop:
            return reader(loop.state)


def _slice(offset: int, limit: int | None) -> slice:
    return slice(offset, None if limit is None else offset + limit)

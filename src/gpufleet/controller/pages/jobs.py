"""The jobs in the order in which they are listed."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Literal

from gpufleet.controller.pages.job_filter import JobFilter, Listed, field
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.teams import NOT_STARTED
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.encoding import load_view
from gpufleet.controller.views import JobView
from gpufleet.scheduler.jobs.queue import Entry, sorted_entries
from gpufleet.scheduler.jobs.states import WAITING

JobState = Literal["unfinished", "waiting", "running", "ended", "succeeded", "failed", "cancelled"]


class UnfinishedJobs:
    """Making it needs the controller's lock, and copies only references. The rest is done when asked for, without."""

    def __init__(self, state: ControllerState) -> None:
        index, entries = state.job_index, state.entries
        self._key_groups, self._texts = state.scheduler.queues.key_groups(), index.texts.copy()
        self._records, self._entries = state.records, entries  # for lookups only, since they go on changing
        others = {
            id: each for id, each in index.others.items() if id not in entries or entries[id].state is not WAITING
        }
        others |= {
            each.job.id: state.records[each.job.id] for plan in state.scheduler.state.plans for each in plan.starts
        }
        self._held: list[JobRecord] = []
        self._running: list[JobRecord] = []
        for record in others.values():
            (self._held if record.phase in NOT_STARTED else self._running).append(record)
        self._clusters = [*state.workers, *state.constraints.backend_of]

    @cached_property
    def queue(self) -> list[Entry]:
        return sorted_entries(self._key_groups)

    def find(self, state: JobState, wanted: JobFilter) -> tuple[Sequence[Listed], Sequence[int]]:
        """Jobs in the order of this list, and the positions of those that match."""
        jobs: Sequence[Listed]
        if state == "running":  # they have no places, so only those that match are sorted
            found = _by_arrival([self._running[position] for position in self._matching(self._running, wanted)])
            return sorted(found, key=lambda record: -record.job.request.gpus), range(len(found))
        if state == "waiting":
            jobs = [*self.queue, *(record for record in _by_arrival(self._held) if record.managed)]
        else:
            jobs = [*self.queue, *_by_arrival(self._held), *_by_arrival(self._running)]
        return jobs, self._matching(jobs, wanted)

    def _matching(self, jobs: Sequence[Listed], wanted: JobFilter) -> Sequence[int]:
        places = {word for word in wanted.words if word in self._places}
        parts = [word for word in wanted.words if word not in places] + [(wanted.user or "").lower()]
        return wanted.select(jobs, self._containing(max(parts, key=len), jobs), self._records, places)

    def _containing(self, part: str, jobs: Sequence[Listed]) -> Sequence[int]:
        """Rules most of a long queue out without reading it, unless so many are left that this would save nothing."""
        if not part or jobs is self._running:
            return range(len(jobs))
        if 2 * len(ids := [id for id, text in self._texts.items() if part in text]) > len(jobs):
            return range(len(jobs))
        candidates = {*map(self._entries.get, ids), *map(self._records.get, ids)}
        return [position for position, job in enumerate(jobs) if job in candidates]

    @cached_property
    def _places(self) -> set[str]:
        nodes = {task.node for record in self._running if (run := record.run) for task in run.tasks}
        return {name.lower() for name in (*self._clusters, *nodes)}


def _by_arrival(records: list[JobRecord]) -> list[JobRecord]:
    return sorted(records, key=attrgetter("job.submit_time", "job.id"))


def ended_jobs(
    database: Database, state: JobState, wanted: JobFilter, offset: int, limit: int | None
) -> tuple[int, list[JobView]]:
    """How many match, and some of them, the last to end first."""
    conditions = [("1", []) if state == "ended" else (f"{field('phase')} = ?", [state]), *wanted.conditions()]
    matching = f"FROM history INDEXED BY history_search WHERE {' AND '.join(text for text, _ in conditions)}"
    values = [value for _, each in conditions for value in each]
    query = f"SELECT view {matching} ORDER BY {field('end_time')} DESC LIMIT ? OFFSET ?"
    rows = database.read(query, *values, -1 if limit is None else limit, offset)
    if len(rows) != limit and (rows or not offset):  # the scan has reached the end, so a second is not needed
        total = offset + len(rows)
    else:
        [(total,)] = database.read(f"SELECT count(*) {matching}", *values)
    return total, [load_view(view) for (view,) in rows]

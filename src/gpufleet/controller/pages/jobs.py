"""The jobs in the order in which they are listed."""

from collections.abc import Sequence
from typing import Literal

from gpufleet.controller.pages.job_filter import JobFilter, Listed, field
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.teams import NOT_STARTED
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.encoding import load_view
from gpufleet.controller.views import JobView
from gpufleet.scheduler.jobs.states import WAITING

JobState = Literal["unfinished", "waiting", "running", "ended", "succeeded", "failed", "cancelled"]


class UnfinishedJobs:
    """Making it needs the controller's lock, and copies only references."""

    def __init__(self, state: ControllerState) -> None:
        self.queue = list(state.scheduler.queues.waiting_jobs())
        self.records = records = state.records  # for lookups only, since it goes on changing
        ids = records.keys() - state.entries.keys()
        ids.update([id for id, entry in state.entries.items() if entry.state is not WAITING])
        others = sorted(filter(None, map(records.get, ids)), key=lambda record: (record.job.submit_time, record.id))
        self.held = [record for record in others if record.phase in NOT_STARTED]
        self.running = [record for record in others if record.phase not in NOT_STARTED]
        nodes = (task.node for record in self.running if record.run for task in record.run.tasks)
        self.places = {name.lower() for name in (*state.workers, *state.constraints.backend_of, *nodes)}

    def listed(self, state: JobState) -> Sequence[Listed]:
        if state == "running":
            return sorted(self.running, key=lambda record: -record.job.request.gpus)
        if state == "waiting":
            return [*self.queue, *(record for record in self.held if record.managed)]
        return [*self.queue, *self.held, *self.running]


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

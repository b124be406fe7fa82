"""The jobs in the order in which they are listed."""

from typing import Literal

from gpufleet.controller.pages.job_filter import JobFilter, field
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.status.teams import NOT_STARTED
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.encoding import load_view
from gpufleet.controller.views import JobView

JobState = Literal["unfinished", "waiting", "running", "ended", "succeeded", "failed", "cancelled"]


def unfinished_jobs(state: ControllerState) -> dict[str, list[JobRecord]]:
    """By `JobState`. It needs the controller's lock, and copies only references."""
    others = state.records.copy()
    queue = [others.pop(entry.job.id) for entry in state.scheduler.queues.waiting_jobs()]
    held = [record for record in others.values() if record.phase in NOT_STARTED]
    running = [record for record in others.values() if record.phase not in NOT_STARTED]
    return {
        "unfinished": queue + held + running,
        "waiting": queue + [record for record in held if record.managed],
        "running": sorted(running, key=lambda record: -record.job.request.gpus),
    }


def ended_jobs(
    database: Database, state: JobState, wanted: JobFilter, offset: int, limit: int | None
) -> tuple[int, list[JobView]]:
    """How many match, and some of them, the last to end first."""
    conditions = [("1", []) if state == "ended" else (f"{field('phase')} = ?", [state]), *wanted.conditions()]
    matching = f"FROM history INDEXED BY history_search WHERE {' AND '.join(text for text, _ in conditions)}"
    values = [value for _, each in conditions for value in each]
    [(total,)] = database.read(f"SELECT count(*) {matching}", *values)
    limit = max(0, total - offset if limit is None else min(limit, total - offset))  # so that the scan ends early
    rows = database.read(
        f"SELECT view {matching} ORDER BY {field('end_time')} DESC LIMIT ? OFFSET ?", *values, limit, offset
    )
    return total, [load_view(view) for (view,) in rows]

"""A row for each run of a job that has ended. Usage is added up from these, and so is what a budget has spent."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpufleet.controller.storage.archive import archived_rows
from gpufleet.controller.storage.database import Database
from gpufleet.model.units import HOUR

_END, _LAST_WITHOUT_RUNS = "json_extract(view, '$.end_time')", "last_end_without_runs"
_TABLE = """CREATE TABLE runs (
    job TEXT NOT NULL, submit_time REAL NOT NULL, user TEXT NOT NULL, team TEXT NOT NULL,
    cluster TEXT NOT NULL, gpu_type TEXT NOT NULL, gpus REAL NOT NULL, start REAL NOT NULL, until REAL NOT NULL,
    waited REAL, lost REAL, hourly REAL, transfer REAL NOT NULL, billed_from REAL, billed_until REAL)"""
RUNS_VERSION = [
    _TABLE,
    f"""INSERT INTO meta SELECT '{_LAST_WITHOUT_RUNS}', CAST(last AS INTEGER) + 1
        FROM (SELECT max({_END}) AS last FROM history) WHERE last NOT NULL""",
]


class PastRun(NamedTuple):
    """`gpus` are whole ones, and times are Unix times."""

    job: str
    submit_time: float
    user: str
    team: str
    cluster: str  # or cloud
    gpu_type: str
    gpus: float
    start: float
    until: float
    waited: float | None  # the job, for its first run. None if machines were billed and the job never ran on them.
    lost: float | None  # seconds of its work, by its stop
    hourly: float | None  # None for owned GPUs that had no price
    transfer: float = 0.0
    billed_from: float | None = None  # by a cloud
    billed_until: float | None = None


ADD_RUN = f"INSERT INTO runs VALUES ({', '.join('?' * len(PastRun._fields))})"


def recent_runs(database: Database, since: float) -> list[PastRun]:
    """Those that end after this time, which must be within the longest period of a budget."""
    rows = database.read("SELECT * FROM runs WHERE max(until, coalesce(billed_until, 0)) >= ?", since)
    return _with_earlier_jobs(database, [*map(PastRun._make, rows)], since, with_archive=False)


def all_runs(database: Database) -> list[PastRun]:
    """With the archive, which is read last so that no row is missed on its way there. For any thread."""
    runs = dict.fromkeys(map(PastRun._make, database.read("SELECT * FROM runs")))
    runs |= dict.fromkeys(PastRun(**row) for row in archived_rows(database, "runs"))
    return _with_earlier_jobs(database, list(runs), -math.inf, with_archive=True)


def _with_earlier_jobs(database: Database, runs: list[PastRun], since: float, with_archive: bool) -> list[PastRun]:
    """Add the jobs that had ended before the database had a table of runs."""
    if not (marks := database.read("SELECT CAST(value AS REAL) FROM meta WHERE key = ?", _LAST_WITHOUT_RUNS)):
        return runs
    last = marks[0][0]
    rows = database.read(f"SELECT job, view, duration FROM history WHERE {_END} BETWEEN ? AND ?", since, last)
    if with_archive:
        rows += [(row["job"], row["view"], row["duration"]) for row in archived_rows(database, "history", last)]
    recorded, earlier = {(run.job, run.submit_time) for run in runs}, _from_history(database, dict.fromkeys(rows))
    return runs + [run for run in earlier if run.until <= last and (run.job, run.submit_time) not in recorded]


def _from_history(database: Database, rows: Iterable[tuple[str, str, float | None]]) -> Iterator[PastRun]:
    """Release 0.1.0 recorded only whole jobs. One that was restarted counts by the work that it kept."""
    clouds = {cloud for (cloud,) in database.read("SELECT DISTINCT cloud FROM bills")}
    for job, text, duration in rows:
        view = json.loads(text)
        if (first_start := view["start_time"]) is None:
            continue
        end, submitted = view["end_time"], view["submit_time"]
        start = min(end, max(first_start, end - (duration or 0.0)) if view["restarts"] else first_start)
        waited = max(0.0, first_start - max(submitted, view.get("eligible_time") or 0.0))
        who = view["id"], submitted, view["user"], view["team"], view["cluster"], json.loads(job).get("ran_on", "")
        run = PastRun(*who, view["gpus"], start, end, waited, None if view["restarts"] else 0.0, None)
        if view["cost"] or view["cluster"] in clouds:
            hourly, transfer = (view["cost"] * HOUR / (end - start), 0.0) if end > start else (0.0, view["cost"])
            run = run._replace(hourly=hourly, transfer=transfer, billed_from=start, billed_until=end)
        yield run

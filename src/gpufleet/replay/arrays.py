"""Slurm's job arrays on an imported site, where a throttle such as `%2` is one more limit.

Slurm records a throttled task as eligible from when the throttle last lifted. Submitted at that recorded time, it
would be out of step with its siblings as soon as the replay differed from the log. So all tasks are submitted with
their array, and each one's wait is counted as Slurm counts it: from when the throttle last lifted in the replay.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import polars as pl

from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job

_TASK_ID = r"^(\d+)_\d+$"
_NOTICED_WITHIN = 60.0  # seconds that Slurm may take to see that a throttle has lifted

_Span = tuple[float, float]


def with_throttles(rows: pl.DataFrame, fleet: Fleet) -> pl.DataFrame:
    """Adds `array` and `array_limit`, if the fleet has Slurm's rules and the trace has tasks with recorded starts."""
    if not any(cluster.slurm for cluster in fleet.clusters):
        return rows
    start = pl.col("submit_time") + pl.col("recorded_delay")
    rows = rows.with_columns(
        array=pl.when((start + pl.col("duration")).is_not_null()).then(pl.col("job_id").str.extract(_TASK_ID))
    )
    tasks = rows.drop_nulls("array").group_by("array").agg("submit_time", start=start, end=start + pl.col("duration"))
    limits = {array: _throttle(eligible, list(zip(*ran, strict=True))) for array, eligible, *ran in tasks.iter_rows()}
    limit = pl.col("array").replace_strict(limits, default=0, return_dtype=pl.Int64)
    submitted = pl.when(limit > 0).then(pl.col("submit_time").min().over("array")).otherwise("submit_time")
    return rows.with_columns(array_limit=limit, submit_time=submitted) if limits else rows.drop("array")


def with_arrays(jobs: Iterator[Job], rows: pl.DataFrame) -> Iterator[Job]:
    if "array" not in rows.columns:
        return jobs
    arrays = zip(jobs, rows["array"], rows["array_limit"], strict=True)
    return (replace(job, array=array, array_limit=limit) if array else job for job, array, limit in arrays)


def counted_from_eligible(tables: dict[str, pl.DataFrame], rows: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """The tables of a run, with each throttled task as if it had been submitted when it became eligible."""
    if "array" not in rows.columns:
        return tables
    throttled = rows.filter(pl.col("array_limit") > 0).select("job_id", "array", "array_limit")
    runs = tables["allocations"].unique(["job_id", "run"]).join(throttled, "job_id")
    eligible = {}
    for (_, limit), tasks in runs.group_by("array", "array_limit"):
        lifts = _lifts(list(tasks.select("start_time", "end_time").iter_rows()), limit)
        for job, start in tasks.filter(run=0).select("job_id", "start_time").iter_rows():
            eligible[job] = _last_by(start, lifts, 0.0)
    since = pl.col("job_id").replace_strict(eligible, default=0.0, return_dtype=pl.Float64)
    held = (since - pl.col("submit_time")).clip(0)
    jobs = tables["jobs"].with_columns(
        submit_time=pl.max_horizontal("submit_time", since), delay=(pl.col("delay") - held).round(6) + 0.0
    )
    waits = tables["waits"].with_columns(start_time=pl.max_horizontal("start_time", since))
    return tables | {"jobs": jobs, "waits": waits.filter(pl.col("start_time") < pl.col("end_time"))}


def _throttle(eligible: Sequence[float], ran: Sequence[_Span]) -> int:
    """No log has the throttle. It is the most tasks that ran at once, if that explains when each was eligible."""
    submitted = min(eligible)
    if max(eligible) == submitted:
        return 0
    limit = max(running for _, running in _running(ran))
    lifts = _lifts(ran, limit)
    expected = [_last_by(start, lifts, submitted) for start, _ in ran]
    agrees = all(abs(time - guess) <= _NOTICED_WITHIN for time, guess in zip(eligible, expected, strict=True))
    return limit if agrees and max(expected) > submitted else 0


def _running(ran: Iterable[_Span]) -> list[tuple[float, int]]:
    """How many run after each start and end. At one instant, ends come first."""
    changes = sorted(change for start, end in ran for change in ((start, 1), (end, -1)))
    return list(zip((time for time, _ in changes), accumulate(step for _, step in changes), strict=True))


def _lifts(ran: Sequence[_Span], limit: int) -> list[float]:
    return [time for (_, before), (time, after) in pairwise(_running(ran)) if before >= limit > after]


def _last_by(time: float, times: Sequence[float], default: float) -> float:
    return times[index - 1] if (index := bisect_right(times, time)) else default

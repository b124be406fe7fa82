"""Jobs that depend on others, as a replay submits them."""

from collections.abc import Iterator
from dataclasses import replace
from graphlib import TopologicalSorter

import polars as pl

from gpufleet.formats.trace.dependencies import parents_by_job
from gpufleet.model.job import Job


def in_order_of_submission(rows: pl.DataFrame) -> pl.DataFrame:
    """Ties stay in file order. No job comes before one that it depends on, which the scheduler would take to have
    ended: if the file or the jitter has it earlier, it is submitted right after that one.
    """
    if not (parents := parents_by_job(rows)):
        return rows.sort("submit_time", maintain_order=True)
    places = {job: (time, row, 0) for row, (job, time) in enumerate(rows.select("job_id", "submit_time").iter_rows())}
    for job in TopologicalSorter(parents).static_order():
        if job in parents:
            time, row, depth = max(places[parent] for parent in parents[job])
            places[job] = max(places[job], (time, row, depth + 1))
    keys = pl.DataFrame(list(places.values()), ["submit_time", "row", "depth"], orient="row")
    return rows.with_columns(keys["submit_time"] - keys["submit_time"].min()).sort(
        keys.get_columns(), maintain_order=True
    )


def with_dependencies(jobs: Iterator[Job], rows: pl.DataFrame) -> Iterator[Job]:
    if not (parents := parents_by_job(rows)):
        return jobs
    return (replace(job, depends_on=tuple(parents[job.id])) if job.id in parents else job for job in jobs)

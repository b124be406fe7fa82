"""Jobs that depend on others, as a replay submits them."""

from collections.abc import Iterator
from dataclasses import replace
from graphlib import TopologicalSorter

import polars as pl

from gpufleet.formats.trace.dependencies import parents_by_job
from gpufleet.model.job import Job
from gpufleet.scheduler.features.dependencies import FIRST_DEPENDENT_CLASS

_PLACE = ["submit_time", "row", "depth"]  # `depth` counts the parents that a job was moved behind


def in_order_of_submission(rows: pl.DataFrame) -> pl.DataFrame:
    """Ties stay in file order. No job comes before one that it depends on, which the scheduler would take to have
    ended: if the file or the jitter has it earlier, it is submitted right after that one.
    """
    if not (parents := parents_by_job(rows)):
        return rows.sort("submit_time", maintain_order=True)
    rows = rows.with_row_index("row").with_columns(depth=pl.lit(0, pl.Int64))
    order = list(TopologicalSorter(parents).static_order())
    keys = rows.filter(pl.col("job_id").is_in(order)).select("job_id", *_PLACE)
    places = {job: (time, row, depth) for job, time, row, depth in keys.iter_rows()}
    for job in filter(parents.__contains__, order):
        time, row, depth = max(places[parent] for parent in parents[job])
        places[job] = max(places[job], (time, row, depth + 1))
    moved = pl.DataFrame([(job, *place) for job, place in places.items()], keys.schema, orient="row")
    rows = rows.update(moved, on="job_id").sort(_PLACE, maintain_order=True).drop("row", "depth")
    return rows.with_columns(pl.col("submit_time") - pl.min("submit_time"))


def with_dependencies(jobs: Iterator[Job], rows: pl.DataFrame) -> Iterator[Job]:
    if not (parents := parents_by_job(rows)):
        return jobs
    return (replace(job, depends_on=tuple(parents[job.id])) if job.id in parents else job for job in jobs)


def submitted_when_eligible(rows: pl.DataFrame, waits: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A Slurm job's recorded wait begins when its parents have ended, and so must the replayed one. Otherwise one
    late job would count again in the delay of every job that follows it.
    """
    of_slurm = rows.filter(pl.col("depends_on") != "", pl.col("slurm_components") != "")["job_id"]
    if of_slurm.is_empty():
        return rows, waits
    for_parents = (pl.col("line") <= FIRST_DEPENDENT_CLASS) & pl.col("job_id").is_in(of_slurm.implode())
    eligible = waits.filter(for_parents).select("job_id", submit_time="end_time")
    return rows.update(eligible, on="job_id").sort("submit_time", maintain_order=True), waits.filter(~for_parents)

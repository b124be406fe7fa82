"""Which Slurm jobs waited for which: the attempts of a requeued job, and the dependencies of a `SubmitLine`.

The records have the last word. A job depends only on one that had really ended when it started, so an id that has
wrapped around, or a dependency that was removed later, is passed over, and there can be no cycle.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from gpufleet.formats.trace.dependencies import SEPARATOR

_MOST_PARENTS = 32  # of an array or a singleton's namesakes, those that ended last
_SAME_JOB = ["cluster", "listed_id", "user", "name"]  # an id alone may have wrapped around
_AT_THE_END = ("afterok", "afternotok", "afterany", "aftercorr")


class _Record(NamedTuple):
    end: float
    start: float
    row: int
    job_id: str
    listed_id: str  # which a job's attempts share
    cluster: str
    user: str
    name: str
    depends_on: str  # in Slurm's syntax


def in_slurms_order(jobs: pl.DataFrame) -> pl.DataFrame:
    """`jobs` have unique ids, and `listed_id` is what sacct called each."""
    of_slurm = pl.col("slurm_components") != ""
    jobs = jobs.with_columns(start=pl.col("submit_time") + pl.col("recorded_delay").fill_null(0))
    jobs = _with_closed_attempts(jobs, of_slurm)
    ran = jobs.with_row_index("row").filter(of_slurm, pl.col("duration").is_not_null())
    ran = ran.with_columns(end=pl.col("start") + pl.col("duration")).select(_Record._fields).sort("end", "start", "row")
    parents = _parents(ran)
    if not parents:
        return jobs.with_columns(depends_on=pl.when(of_slurm).then(pl.lit("")).otherwise("depends_on")).drop("start")
    ids = {job: SEPARATOR.join(dict.fromkeys(parent.job_id for parent in each)) for job, each in parents.items()}
    ends = {job: max(parent.end for parent in each) for job, each in parents.items()}
    # This is what `Eligible` says, where that was exported.
    ready = pl.col("job_id").replace_strict(ends, default=None, return_dtype=pl.Float64)
    early = (ready - pl.col("submit_time")).clip(0, pl.col("recorded_delay").fill_null(0)).fill_null(0)
    return jobs.with_columns(
        depends_on=pl.when(of_slurm).then(pl.col("job_id").replace_strict(ids, default="")).otherwise("depends_on"),
        submit_time=pl.col("submit_time") + early,
        recorded_delay=pl.col("recorded_delay") - early,
    ).drop("start")


def _with_closed_attempts(jobs: pl.DataFrame, of_slurm: pl.Expr) -> pl.DataFrame:
    """An attempt that is listed as running had ended when the job was queued again."""
    is_open = of_slurm & pl.col("still_running")
    attempts = jobs.filter(pl.col("listed_id").is_in(pl.col("listed_id").filter(is_open).implode()))
    again = pl.col("submit_time").shift(-1).over(_SAME_JOB, order_by=["submit_time", "start"])
    closed = attempts.with_columns(until=again).filter(is_open, pl.col("until") > pl.col("start"))
    durations = closed.select("job_id", duration=pl.min_horizontal("duration", pl.col("until") - pl.col("start")))
    return jobs.update(durations, on="job_id") if len(durations) else jobs


def _parents(ran: pl.DataFrame) -> dict[str, list[_Record]]:
    """`ran` is in order of ends."""
    stated = ran.filter(pl.col("depends_on") != "")
    children = pl.concat([stated, ran.filter(pl.struct(_SAME_JOB).is_duplicated())]).unique("row")
    numbers = stated["depends_on"].str.extract_all(r":\d+").explode().str.strip_chars(":").implode()
    names = stated.filter(pl.col("depends_on").str.contains("singleton"))["name"].implode()
    concerned = (
        pl.col("listed_id").str.extract(r"^\d+", 0).is_in(numbers)
        | pl.col("name").is_in(names)
        | pl.col("row").is_in(children["row"].implode())
    )
    index = defaultdict[tuple[str, ...], list[_Record]](list)
    for record in map(_Record._make, ran.filter(concerned).iter_rows()):
        for key in {record.listed_id, record.listed_id.partition("_")[0]}:
            index[record.cluster, key].append(record)
        index[record.cluster, record.user, record.name].append(record)

    parents = {}
    for child in map(_Record._make, children.iter_rows()):
        same_id = _ended(index[child.cluster, child.listed_id], child)
        attempts = [each for each in same_id if (each.user, each.name) == (child.user, child.name)]
        found = attempts[-1:] or [each for key in _named_by(child) for each in _ended(index[key], child)]
        if found:
            parents[child.job_id] = found
    return parents


def _ended(records: list[_Record], child: _Record) -> list[_Record]:
    """Those that had ended when the child started. Of two that took no time, the first in the file comes first."""
    last = bisect_right(records, (child.start + 1, float("inf")))
    return [each for each in records[max(last - _MOST_PARENTS, 0) : last] if each[1:3] < child[1:3]]


def _named_by(child: _Record) -> Iterator[tuple[str, ...]]:
    """With `?` any one job is enough, and `after` waits for a start. For those, the job's `Eligible` has to do."""
    for item in child.depends_on.split(",") if "?" not in child.depends_on else ():
        kind, *ids = item.split(":")
        if kind == "singleton":
            yield child.cluster, child.user, child.name
        task = child.listed_id.partition("_")[2] if kind == "aftercorr" else ""
        for job in ids if kind in _AT_THE_END else ():
            yield child.cluster, f"{job}_{task}" if task else re.sub(r"_\*$", "", job)

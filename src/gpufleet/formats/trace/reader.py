"""Reads job traces into one typed table."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from gpufleet.formats.files import PathLike, as_paths
from gpufleet.formats.table import Table, columns
from gpufleet.formats.table.hints import Hints
from gpufleet.formats.trace.checkpoints import checkpoint_columns
from gpufleet.formats.trace.dependencies import with_checked_dependencies
from gpufleet.formats.trace.fields import TraceFile, count_note, require
from gpufleet.formats.trace.importers.sacct.order import in_slurms_order
from gpufleet.formats.trace.layouts import recognise
from gpufleet.formats.trace.requests import as_integers, requests_of
from gpufleet.model.errors import InputError
from gpufleet.model.units import HOUR

_REQUIRED = ["submit_time", "duration", "gpus"]


@dataclass(frozen=True)
class Source:
    """One file of a trace: what was read for each field, the columns that were not used, and what else to know."""

    path: Path
    layout: str
    rows: int
    read: dict[str, str]
    ignored: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Trace:
    """Jobs in file order. Amounts are in the units of `model.units`, and a job that never ran has no duration."""

    jobs: pl.DataFrame
    sources: tuple[Source, ...] = ()
    synthetic: bool = False
    files: tuple[Path, ...] = ()  # absolute, since no output may replace them from any working directory

    @property
    def warnings(self) -> list[str]:
        return [f"{source.path.name}: {note}" for source in self.sources for note in source.notes]


def read_trace(
    paths: PathLike | Iterable[PathLike],
    *,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
    dates: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    fields: str | None = None,
    progress: Callable[[float], None] | None = None,
) -> Trace:
    """Read one or more trace files as one trace. Each one's layout is recognised by its content.

    `columns` maps a field to the column that holds it, and `units` maps a field to the unit of its bare numbers.
    `dates` is `day-first` or `month-first`, `decimal` is `comma` or `point`, and `sheet` is a workbook's.
    `fields` names the columns of the output of `sacct -n`, as they were given to its option `-o`.
    `progress` is told the share of the files that have been read, after which their jobs are still to be checked.
    """
    named = as_paths(paths)
    if not named:
        raise InputError("No trace was given. Name at least one file.")
    hints = Hints(columns or {}, units or {}, dates, decimal, sheet, fields)
    files, frames, first_row = recognise(named, hints, progress), [], 1
    for file in files:
        require(file, _REQUIRED)
        frames.append(_jobs(file, first_row))
        first_row += len(frames[-1])
    jobs = pl.concat(frames)
    if has_repeats := _has_repeats(jobs["job_id"]):
        _check_ids(jobs["job_id"], files)
    if any("depends_on" in file.read for file in files):
        jobs = with_checked_dependencies(jobs, files)
    jobs = jobs.with_columns(listed_id="job_id")
    if has_repeats:
        jobs = _with_unique_ids(_without_repeats(jobs, files))
    if any("slurm_components" in file.read for file in files):
        jobs = in_slurms_order(jobs)
    sources = tuple(source for file in files for source in _sources(file))
    return Trace(jobs.drop("listed_id"), sources, files=tuple(path.absolute() for path in named))


def _sources(file: TraceFile) -> list[Source]:
    read = {field: file.origins.get(column, column) for field, column in file.read.items()}
    used = {*file.origins, *(name for origin in read.values() for name in origin.split(", "))}
    read.pop("slurm_components", None)
    ignored = [name for name in file.table.cells.columns if name not in used]
    first = Source(file.table.path, file.layout, len(file.table.cells), read, ignored, file.notes)
    return [first, *(Source(path, file.layout, 0, {}, [], []) for path in file.also_read)]


def _jobs(file: TraceFile, first_row: int) -> pl.DataFrame:
    table, read = file.table, file.read
    submit_time = columns.moments(table, read["submit_time"])
    table.refuse(read["submit_time"], submit_time.is_null(), "Give the time of submission, or remove the row.")
    start = None
    if "duration" in read:
        duration = columns.seconds(table, read["duration"])
        read.pop("end_time", None)
    else:
        start = columns.moments(table, read["start_time"])
        duration = columns.moments(table, read["end_time"]) - start
        table.refuse(read["end_time"], duration < 0, "The job cannot end before it starts.")
    job_id = table.cells[read["job_id"]] if "job_id" in read else None
    if job_id is None or job_id.has_nulls():
        numbers = pl.int_range(first_row, first_row + len(duration), eager=True).cast(pl.String)
        job_id = numbers if job_id is None else job_id.fill_null(numbers)

    def optional(
        field: str, convert: Callable[[Table, str], pl.Series], default: object, kind: type[pl.DataType]
    ) -> pl.Expr:
        return (
            pl.lit(convert(table, read[field])).fill_null(pl.lit(default, kind))
            if field in read
            else pl.lit(default, kind)
        )

    return requests_of(table, read).with_columns(
        job_id=job_id,
        submit_time=submit_time,
        duration=duration,
        recorded_delay=pl.lit(_recorded_delay(file, submit_time, start), pl.Float64),
        priority=optional("priority", partial(columns.whole_numbers, signed=True), 0, pl.Int64),
        time_limit=optional("time_limit", columns.seconds, None, pl.Float64).replace(0, None),
        **checkpoint_columns(table, read),
        comm_share=optional("comm_share", columns.shares, None, pl.Float64),
        max_latency=optional("max_latency", columns.seconds, 0.0, pl.Float64),
        min_throughput=optional("min_throughput", columns.numbers, 0.0, pl.Float64),
        may_burst=optional("may_burst", columns.flags, True, pl.Boolean),
        data=as_integers(columns.sizes(table, read["data"]) if "data" in read else None),
        # These get their meaning from the fleet of a replay.
        still_running=optional("still_running", lambda table, name: table.cells[name], False, pl.Boolean),
        **{
            name: table.cells[read[name]].fill_null("") if name in read else pl.lit("")
            for name in ("slurm_components", "pod_namespace", "ran_on_node", "ran_on", "partition", "qos", "depends_on")
        },
        stem=pl.lit("" if "cluster" in read else Path(table.path.name.removesuffix(".gz")).stem),
    )


def _recorded_delay(file: TraceFile, submit_time: pl.Series, start: pl.Series | None) -> pl.Series | None:
    """How long each job really waited. A replay does not need that, so times that make no sense only get a note."""
    table, read = file.table, file.read
    try:
        if "recorded_delay" in read:
            return columns.seconds(table, read["recorded_delay"])
        if "start_time" not in read:
            return None
        wait = (columns.moments(table, read["start_time"]) if start is None else start) - submit_time
        # Local time goes back an hour once a year.
        table.refuse(read["start_time"], wait < -HOUR, "That is before the job's submission.")
    except InputError as error:
        file.notes.append(f"What really happened cannot be shown: {error}")
        return None
    return wait.clip(0).round(6)


def _has_repeats(ids: pl.Series) -> bool:
    """Equal hashes are only a reason to look closer, but sorting them is several times faster than a set of texts."""
    hashes = np.sort(ids.hash().to_numpy())
    return bool((hashes[1:] == hashes[:-1]).any())


def _check_ids(ids: pl.Series, files: list[TraceFile]) -> None:
    """Refuse a repeated id in our own layout. Other systems do reuse ids."""
    repeated, first_row = ~ids.is_first_distinct(), 0
    for file in files:
        rows = len(file.table.cells)
        if all(file.read.get(name) == name for name in ("job_id", *_REQUIRED)):
            advice = "An earlier job has the same id. Make the ids unique, or remove the column."
            file.table.refuse("job_id", repeated.slice(first_row, rows), advice)
        first_row += rows


def _without_repeats(jobs: pl.DataFrame, files: list[TraceFile]) -> pl.DataFrame:
    """Exports overlap. Of a job that several list, the one that saw most of it counts."""
    snapshot = pl.concat(pl.repeat(file.snapshot, len(file.table.cells), eager=True) for file in files)
    if not snapshot.any():
        return jobs
    longest = (
        pl.col("duration")
        .fill_null(-1)
        .rank("ordinal", descending=True)
        .over("job_id", "cluster", "submit_time", "recorded_delay")
        == 1
    )
    kept = jobs.filter(longest | ~snapshot)
    files[-1].notes += count_note(len(jobs) - len(kept), "Jobs listed again, as by exports that overlap, and read once")
    return kept


def _with_unique_ids(jobs: pl.DataFrame) -> pl.DataFrame:
    """Repeats are numbered in file order, but Slurm's attempts in order of time."""
    times = [pl.when(pl.col("slurm_components") != "").then(name) for name in ("submit_time", "recorded_delay")]
    count = pl.col("job_id").cum_count().over("job_id")
    while (repeated := jobs["job_id"].is_duplicated()).any():  # again, if the trace itself has an id such as 7#2
        in_order = jobs.with_row_index("row").filter(repeated).sort(*times, "row", nulls_last=True)
        named = in_order.with_columns(count=count).filter(pl.col("count") > 1).sort("row")
        ids = (
            jobs["job_id"]
            .clone()
            .scatter(named["row"], named.select(pl.format("{}#{}", "job_id", "count")).to_series())
        )
        jobs = jobs.with_columns(job_id=ids)
    return jobs

"""Turns the records of `sacct` into jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from gpufleet.formats.table import Table
from gpufleet.formats.trace.fields import STILL_RUNNING, TraceFile, count_note, with_derived_columns
from gpufleet.formats.trace.groups import MOST_TASKS, format_groups
from gpufleet.formats.trace.importers.sacct.clock import find_changes, without_changes
from gpufleet.formats.trace.importers.sacct.export import IDS, RESOURCES, first_of, require_fields
from gpufleet.formats.trace.importers.sacct.resources import Component, counts_by_type, format_components, resources_of
from gpufleet.formats.trace.importers.sacct.times import job_times, times_as_printed
from gpufleet.model.job import Request
from gpufleet.model.units import GPU

_NO_GPUS = (
    "NO JOB HAS A GPU. Slurm records GPUs only while slurm.conf has AccountingStorageTRES=gres/gpu, "
    "so a replay of this export says nothing about them."
)
_DEPENDENCY = r"""\s(?:--dep[a-z]*[= ]|-d ?)['"]?((?:after|singleton)[^\s'"]*)"""
_DESCRIBED = {
    **dict.fromkeys(["slurm_components", "task_groups", "gpu_type", "ran_on"], pl.String()),
    **dict.fromkeys(["gpus", "cpus", "memory"], pl.Float64()),
    "has_shards": pl.Boolean(),
}


def read_exports(tables: Sequence[Table]) -> Iterator[TraceFile]:
    """The exports of one trace are read together, so that their dates are put on one clock."""
    for table in tables:
        require_fields(table)
    jobs = [_without_steps(table) for table in tables]
    printed = [times_as_printed(table) for table in jobs]
    changes = find_changes(pl.concat(printed)) if printed else []
    for whole, table, times in zip(tables, jobs, printed, strict=True):
        steps = len(whole.cells) - len(table.cells)
        notes = [*map(str, changes)] * (whole is tables[0])
        notes += count_note(steps, "Steps, which are parts of jobs and were passed over")
        yield _read(table, without_changes(times, changes), notes)


def _without_steps(table: Table) -> Table:
    job_id = first_of(table, IDS)
    return table.where(~table.cells[job_id].str.contains(r"^[\d_+]+\.").fill_null(False)) if job_id else table


def _read(table: Table, times: pl.DataFrame, notes: list[str]) -> TraceFile:
    def text(name: str | None) -> pl.Expr:
        return pl.lit(table.cells[name]) if name and name in table.cells else pl.lit(None, pl.String)

    job_id = first_of(table, IDS)
    rows = job_times(table, times).hstack(resources_of(table))
    rows = rows.with_columns(
        job_id=text(job_id), cluster=text("cluster"), partition=text("partition"), node_list=text("node_list")
    )
    jobs = _one_row_for_each_job(rows.with_row_index("row"))
    table = table.where(pl.int_range(len(rows), eager=True).is_in(jobs["row"].cast(pl.Int64).implode()))

    def source(*names: str) -> str:
        return ", ".join(name for name in names if name in table.cells)

    def derived(values: pl.Series, *names: str) -> tuple[str, pl.Series] | None:
        return (source(*names), values) if source(*names) else None

    from_resources = ("gpus", "cpus", "memory", "task_groups", "slurm_components")
    dependency = pl.select(text("submit_line").str.extract(_DEPENDENCY)).to_series()
    made = with_derived_columns(
        "sacct",
        table,
        _with_notes(notes, jobs),
        job_id=(job_id, jobs["job_id"]) if job_id else None,
        submit_time=(source("submit", "eligible", "admin_comment"), jobs["submit"]),
        start_time=derived(jobs["start"], "start"),
        duration=(first_of(table, ["elapsed_raw", "elapsed"]) or "start, end", jobs["duration"]),
        **{name: derived(jobs[name], *RESOURCES) for name in from_resources},
        gpu_type=derived(jobs["gpu_type"], "req_tres"),
        ran_on=derived(jobs["ran_on"], "alloc_tres"),
        ran_on_node=derived(jobs["node_list"], "node_list"),
        still_running=derived(jobs["open"], "end", "state"),
        time_limit=derived(jobs["limit"], "timelimit_raw", "time_limit"),
        partition=derived(jobs["partition"], "partition"),
        depends_on=derived(dependency, "submit_line"),
        user="user",
        team="account",
        name="job_name",
        cluster="cluster",
        qos="qos",
    )
    return replace(made, snapshot=True)


def _with_notes(notes: list[str], jobs: pl.DataFrame) -> list[str]:
    counts = {
        "Rows for many array tasks, none of which started": jobs["job_id"].str.contains("[", literal=True),
        STILL_RUNNING: jobs["open"] & ~jobs["runaway"],
        "Jobs listed as running over a day past their time limit, and ended at it": jobs["runaway"],
        "Jobs with shards, which count as whole GPUs unless the fleet has shards": jobs["has_shards"],
    }
    no_gpus = [_NO_GPUS] if len(jobs) and not jobs["gpus"].sum() else []
    return [*no_gpus, *notes, *(note for what, rows in counts.items() for note in count_note(rows.sum(), what))]


def _one_row_for_each_job(rows: pl.DataFrame) -> pl.DataFrame:
    """The components of a heterogeneous job, `12+0` and `12+1`, become the job `12`."""
    is_component = pl.col("job_id").str.contains(r"^\d+\+\d+$").fill_null(False)
    rows = rows.with_columns(nodes=pl.max_horizontal("nodes", is_component.cast(pl.Int64)))
    keys = Component._fields
    distinct = rows.select(keys).unique()
    components = [Component(*fields) for fields in distinct.iter_rows()]
    rows = rows.join(distinct.with_row_index("component"), keys, "left", nulls_equal=True, maintain_order="left")
    plain = rows.drop(keys).filter(~is_component)
    described = pl.DataFrame([_described([each]) for each in components], _DESCRIBED)
    plain = plain.hstack(described[plain["component"]])

    # An id comes again after a requeue, or when ids wrap around. The nth row of each component is of the nth job.
    joined = (
        rows.filter(is_component)
        .unique(["cluster", "job_id", "submit", "start"], keep="last", maintain_order=True)
        .with_columns(
            nth=pl.struct("submit", "row").rank("ordinal").over("cluster", "job_id"),
            job_id=pl.col("job_id").str.extract(r"\d+", 0),
        )
        .group_by("cluster", "job_id", "nth")
        .agg(
            pl.col("row", "start").min(),
            pl.col("submit", "duration", "limit", "open", "runaway").max(),
            pl.col("partition").unique(maintain_order=True).str.join(","),
            pl.col("node_list").str.join(" "),
            pl.col("component"),
        )
    )
    several = [_described([components[n] for n in numbers]) for numbers in joined["component"].to_list()]
    joined = joined.drop("component", "nth").hstack(pl.DataFrame(several, _DESCRIBED))
    return pl.concat([plain, joined], how="diagonal_relaxed").sort("row")


def _described(components: Sequence[Component]) -> dict[str, object]:
    """The columns of a trace, as far as they can be known without the fleet."""
    gpus = sum(each.gpus for each in components)
    request = Request(tuple(group for each in components for group in each.groups()))
    # `task_groups` cannot say that a job with no node count fills whole nodes. Too many GPUs are refused later.
    listed = request.workers and gpus <= MOST_TASKS
    given = {name for each in components for name in counts_by_type(each.given_types)}
    return {
        "slurm_components": format_components(components),
        "task_groups": format_groups(request.groups) if listed else None,
        "gpu_type": "|".join(request.gpu_types) if len(request.groups) == 1 else None,
        "ran_on": given.pop() if len(given) == 1 else None,
        "gpus": request.gpus / GPU,
        "cpus": sum(each.cpus for each in components),
        "memory": sum(each.memory for each in components),
        "has_shards": any(each.shards for each in components),
    }

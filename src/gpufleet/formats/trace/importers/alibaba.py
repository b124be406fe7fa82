"""Alibaba's traces of 2020 and 2026. That of 2023 needs only other names for its columns."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from gpufleet.formats.table import Table, columns
from gpufleet.formats.trace.fields import TraceFile, count_note, with_derived_columns
from gpufleet.model.errors import InputError
from gpufleet.model.units import GIB

JOBS = ["job_name", "inst_id", "user", "status", "start_time", "end_time"]
TASKS = ["job_name", "task_name", "inst_num", "status", "start_time", "end_time"]
TASKS += ["plan_cpu", "plan_mem", "plan_gpu", "gpu_type"]
SPOT = ["job_name", "gpu_request", "worker_num", "submit_time", "duration"]
KNOWN = {*JOBS, *TASKS, *SPOT, "organization", "gpu_model", "cpu_request", "job_type"}

_ROW = re.compile(rb"\s*(?:[^,\n]*+,){3}(?:Terminated|Failed|Running|Waiting|Interrupted|Ready)((?:,[^,\n]*+)++)")


def missing_header(content: bytes) -> list[str] | None:
    """The tables of 2020 come without one."""
    row = _ROW.match(content)
    return next((names for names in (JOBS, TASKS) if row and len(names) == 4 + row[1].count(b",")), None)


def read_spot(table: Table) -> TraceFile:
    """Requests are for each worker."""
    workers = columns.whole_numbers(table, "worker_num").fill_null(1).clip(1)
    each = {field: f"{field[:-1]}_request" for field in ("gpus", "cpus")}
    important = table.cells["job_type"].str.to_uppercase() == "HP" if "job_type" in table.cells else None
    return with_derived_columns(
        "Alibaba 2026",
        table,
        [],
        job_id="job_name",
        submit_time="submit_time",
        duration="duration",
        team="organization",
        gpu_type="gpu_model",
        workers="worker_num",
        priority=None if important is None else ("job_type", important.cast(pl.Int64)),
        **{
            field: (name, columns.numbers(table, name) * workers) for field, name in each.items() if name in table.cells
        },
    )


def read_2020(jobs: Sequence[Table], tasks: Sequence[Table]) -> list[TraceFile]:
    """The tasks say what a job asked for and when it ran, and the jobs say who submitted it and when."""
    if not jobs or not tasks:
        have, need = ("tasks", "job") if tasks else ("jobs", "task")
        raise InputError(f"{[*jobs, *tasks][0].path}: these are Alibaba's {have}. Name pai_{need}_table.csv as well.")
    gangs = (
        pl.concat(map(_parts, tasks))
        .group_by("job_name")
        .agg(
            pl.col("group").sort().str.join(" + ").replace("", None).alias("task_groups"),
            pl.min("start"),
            end=pl.when(pl.col("end").filter(pl.col("start").is_not_null()).count() > 0).then(pl.max("end")),
        )
    )
    files = [_jobs(table, gangs) for table in jobs]
    named = pl.concat(table.cells["job_name"] for table in jobs)
    strays = len(gangs) - gangs["job_name"].is_in(named.implode()).sum()
    files[0].notes += count_note(
        strays, "Jobs that have tasks but are not in the table of jobs, which were passed over"
    )
    files[0].also_read = [table.path for table in tasks]
    return files


def _parts(tasks: Table) -> pl.DataFrame:
    gpus = columns.numbers(tasks, "plan_gpu").fill_null(0) / 100
    amounts = (
        columns.whole_numbers(tasks, "inst_num").fill_null(1).replace(0, None),
        gpus.zip_with(gpus < 1, gpus.ceil()),
        columns.numbers(tasks, "plan_cpu").fill_null(0) / 100,
        (columns.numbers(tasks, "plan_mem").fill_null(0) * GIB).round(),
    )
    return tasks.cells.select(
        "job_name",
        group=pl.format("{}x{} cpus={} memory={}B", *map(pl.lit, amounts)),
        start=columns.moments(tasks, "start_time"),
        end=columns.moments(tasks, "end_time"),
    )


def _jobs(table: Table, gangs: pl.DataFrame) -> TraceFile:
    found = table.cells.select("job_name").join(gangs, on="job_name", how="left", maintain_order="left")
    duration = (found["end"] - found["start"]).clip(0)
    unfinished = (found["start"].is_not_null() & duration.is_null()).sum()
    return with_derived_columns(
        "Alibaba 2020",
        replace(table, cells=table.cells.drop("end_time")),
        count_note(unfinished, "Jobs whose tasks started but have no end, which are skipped"),
        job_id="job_name",
        user="user",
        submit_time="start_time",
        start_time=("tasks", found["start"]),
        duration=("tasks", duration),
        task_groups=("tasks", found["task_groups"].fill_null("1x0")),
    )

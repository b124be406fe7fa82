"""The layouts of public traces that other names for columns do not cover: Philly's log, Acme and the SWF."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from gpufleet.formats.objects import read_each
from gpufleet.formats.table import columns
from gpufleet.formats.table.cells import Grid, Vocabulary, text_schema
from gpufleet.formats.table.hints import Hints
from gpufleet.formats.table.reader import Table, tidy
from gpufleet.formats.table.text import SPACES, Header, count_lines
from gpufleet.formats.table.typed import from_records
from gpufleet.formats.trace.fields import TraceFile, by_headings, count_note, with_derived_columns
from gpufleet.model.errors import InputError

ACME = {"gpu_time", "queue", "node_num", "start_time", "end_time"}

_SWF = ["job_number", "submit_time", "wait_time", "run_time", "processors", "cpu_time", "used_memory"]
_SWF += ["requested_processors", "requested_time", "requested_memory", "status", "user_id", "group_id"]
_SWF += ["executable", "queue", "partition", "preceding_job", "think_time"]
_SWF_START = re.compile(rb"(?:[ \t]*+(?:;[^\n]*+)?\n)*+[ \t]*+(?:-?[\d.]++[ \t]++){17}-?[\d.]++[ \t]*+(?:\n|\Z)")
_PARTIAL_RUNS = ["2", "3", "4"]


def read_acme(table: Table) -> TraceFile:
    """In Kalos `duration` includes the wait, so it is not read."""
    jobs = by_headings(table, "Acme")
    jobs.read.pop("duration", None)
    return jobs


def read_philly(path: Path, items: Sequence[Any], hints: Hints | None) -> TraceFile:
    """A job ran for the sum of its attempts. One that lacks its start or its end is not counted."""
    records = [record for each in read_each(path, items, "a job of Philly's log", _attempts) for record in each]
    numbers = pl.Series([bool(record.pop("first")) for record in records]).cum_sum()
    grid = from_records(path, records, numbers.to_list())
    table = tidy(path, grid, Vocabulary(()), hints, counted_in="item")
    times = {name: columns.moments(table, name) for name in ("submitted_time", "start_time", "end_time")}
    ran = (pl.col("end_time") - pl.col("start_time")).clip(0)
    attempts = table.cells.with_columns(**times, item=table.lines, gpus=columns.numbers(table, "gpus"))
    jobs = attempts.group_by("item", maintain_order=True).agg(
        pl.col("jobid", "vc", "user", "status").first(),
        pl.max("gpus"),
        submitted=pl.first("submitted_time").fill_null(pl.min("start_time")),
        duration=pl.when(ran.count() > 0).then(ran.sum()),
        end=pl.col("end_time").filter(ran.is_not_null()).max(),
        whole=(ran.is_not_null() | pl.col("gpus").is_null()).all(),
    )
    jobs = jobs.with_columns(pl.col("submitted").fill_null(pl.min("submitted")))
    delay = pl.when("whole").then((pl.col("end") - pl.col("submitted") - pl.col("duration")).clip(0))
    return with_derived_columns(
        "Philly",
        replace(table, cells=jobs.select("jobid", "vc", "user", "status"), lines=jobs["item"]),
        count_note((~jobs["whole"]).sum(), "Jobs with an attempt that lacks a time, which was not counted"),
        job_id="jobid",
        cluster="vc",
        team="vc",
        user="user",
        submit_time=("submitted_time", jobs["submitted"]),
        duration=("attempts", jobs["duration"]),
        gpus=("attempts", jobs["gpus"].fill_null(0)),
        recorded_delay=("attempts", jobs.select(delay).to_series()),
    )


def _attempts(job: Mapping[str, Any]) -> list[dict[str, object]]:
    labels = {name: job.get(name) for name in ("jobid", "vc", "user", "status", "submitted_time")}
    return [
        labels
        | {name: attempt.get(name) for name in ("start_time", "end_time")}
        | {"gpus": sum(len(node["gpus"]) for node in attempt.get("detail") or ()) if attempt else None}
        | {"first": not number}
        for number, attempt in enumerate(job.get("attempts") or [{}])
    ]


def is_swf(content: bytes) -> bool:
    return bool(_SWF_START.match(content))


def read_swf(path: Path, content: bytes, hints: Hints | None) -> TraceFile:
    count_lines(path, content, Header(_SWF, SPACES))
    lines = pl.DataFrame({"text": pl.Series([content.decode()]).str.split("\n").explode()}).with_row_index("line", 1)
    rows = lines.filter(pl.col("text").str.contains(r"^\s*[^;\s]")).with_columns(pl.col("text").str.extract_all(r"\S+"))
    if len(odd := rows.filter(pl.col("text").list.len() != len(_SWF))):
        raise InputError(f"{path}, line {odd['line'][0]}: a job in this format has {len(_SWF)} fields. Mend the line.")
    cells = rows.select(pl.col("text").list.get(int(at)).alias(at) for at in text_schema(len(_SWF)))
    cells = cells.with_columns(pl.all().replace(["-1", "-1.0", "-1.00"], None))
    table = tidy(path, Grid(_SWF, cells, rows["line"]), Vocabulary(()), hints)
    partial = pl.col("status").is_in(_PARTIAL_RUNS).fill_null(False)
    repeated = table.cells.select(partial & (~partial).any().over("job_number")).to_series()
    table = table.where(~repeated)

    processors = columns.numbers(table, "processors").replace(0, None)
    processors = processors.fill_null(columns.numbers(table, "requested_processors"))
    notes = ["The Standard Workload Format knows no GPUs, so each processor is replayed as one."]
    return with_derived_columns(
        "Standard Workload Format",
        table,
        notes + count_note(repeated.sum(), "Partial runs that another line sums up, which were passed over"),
        job_id="job_number",
        submit_time="submit_time",
        recorded_delay="wait_time",
        duration=("run_time", columns.seconds(table, "run_time").set(processors.is_null(), None)),
        gpus=("processors", processors.fill_null(0)),
        time_limit="requested_time",
        user="user_id",
        team="group_id",
        name="executable",
    )

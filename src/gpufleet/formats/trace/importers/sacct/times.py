"""When each job of `sacct` could first have started, when it did, and how long it ran."""

import re

import polars as pl

from gpufleet.formats.quantities import parse_number, parse_seconds
from gpufleet.formats.table import Table, columns
from gpufleet.formats.trace.importers.sacct.clock import MOMENTS
from gpufleet.formats.trace.importers.sacct.export import EXPORT, IDS, first_of
from gpufleet.model.units import DAY, MINUTE
from gpufleet.translate.slurm import values as slurm

_TRUE_ELIGIBLE = r"gpufleet: managed eligible=(\d{1,12})"
_QUARTER_HOUR = 15 * MINUTE


def times_as_printed(table: Table) -> pl.DataFrame:
    """As `clock` takes them, with null for a field that was not exported."""
    blank = pl.repeat(None, len(table.cells), dtype=pl.Float64, eager=True)
    times = {name: columns.moments(table, name) if name in table.cells else blank for name in MOMENTS}
    elapsed, number = blank, blank
    if "elapsed_raw" in table.cells:
        elapsed = columns.seconds(table, "elapsed_raw")
    elif "elapsed" in table.cells:
        elapsed = columns.distinct(table, "elapsed", _elapsed, pl.Float64())
    if job_id := first_of(table, IDS):
        number = table.cells[job_id].str.extract(r"^\d+", 0).cast(pl.Float64)
    return pl.DataFrame(times | {"elapsed": elapsed, "number": number})


def job_times(table: Table, times: pl.DataFrame) -> pl.DataFrame:
    """`duration` is null if the job never ran. An `open` record has no end, and a `runaway` will never get one."""
    state = table.cells["state"] if "state" in table.cells else pl.repeat("", len(times), eager=True)
    is_open = times["end"].is_null() if "end" in table.cells else state.is_in(["RUNNING", "SUSPENDED"]).fill_null(False)
    rows = times.select(
        submit=_submission(table, times),
        start="start",
        duration=_duration(table, times),
        limit=_time_limit(table),
        open=is_open,
    )
    runaway = (pl.col("open") & (pl.col("duration") > pl.col("limit") + DAY)).fill_null(False)
    return rows.with_columns(
        runaway=runaway,
        duration=pl.when(runaway).then("limit").otherwise("duration"),
        open=pl.col("open") & pl.col("duration").is_not_null(),
    )


def _submission(table: Table, times: pl.DataFrame) -> pl.Series:
    """When the job could first have started. Until then it waited for a hold or another job, and not for GPUs."""
    missing = times["submit"].is_null() & times["eligible"].is_null()
    table.refuse(first_of(table, MOMENTS) or "", missing, "Give the time of submission, or remove the row.")
    submit, eligible, start = pl.col("submit"), pl.col("eligible"), pl.col("start")
    if "admin_comment" in table.cells:
        # Slurm's `Eligible` of a job that gpufleet kept waiting is its start. The true one is in UTC.
        true = table.cells["admin_comment"].str.extract(_TRUE_ELIGIBLE).cast(pl.Float64)
        times = times.with_columns(true=true).with_columns(
            eligible=pl.coalesce(pl.col("true") + _zone(table), eligible)
        )
    credible = pl.when(start.is_null() | (eligible <= start)).then(eligible)
    return times.select(pl.max_horizontal(submit, pl.coalesce(credible, submit, start))).to_series()


def _zone(table: Table) -> pl.Expr:
    """How far the export's clock is ahead of UTC. Most jobs are eligible as they are submitted, and none before."""
    dates = table.cells[first_of(table, MOMENTS) or ""].str.contains(r"\d:\d\d(:\d\d)?$").any()
    ahead = pl.coalesce("submit", "eligible") - pl.col("true")
    return (ahead.max() / _QUARTER_HOUR).round() * _QUARTER_HOUR if dates else pl.lit(0.0)


def _duration(table: Table, times: pl.DataFrame) -> pl.Series:
    """`Elapsed` is preferred to the dates, because it leaves out the time for which a job was suspended."""
    elapsed = times["elapsed"]
    if not first_of(table, ["elapsed_raw", "elapsed"]):
        latest = times.select(pl.max_horizontal(pl.max("submit", "start", "end")))
        elapsed = times["end"].fill_null(latest.item() or 0) - times["start"]
        table.refuse("end", elapsed < 0, f"The job cannot end before it starts. Export with: {EXPORT}")
    no_time = pl.lit(elapsed == 0)
    signs = {
        "job_id": pl.col("job_id").str.contains("_[", literal=True),
        "node_list": pl.col("node_list").str.starts_with("None"),
        "start": pl.lit(times["start"].is_null()) & no_time,
        "alloc_tres": pl.col("alloc_tres").is_null() & no_time,
        "state": pl.col("state").str.contains("^(PENDING|CANCELLED|REVOKED|DEADLINE)") & no_time,
    }
    never = pl.any_horizontal(False, *(sign.fill_null(False) for name, sign in signs.items() if name in table.cells))
    return table.cells.select(pl.when(~never).then(elapsed)).to_series()


def _elapsed(text: str) -> float | None:
    # To Slurm a bare number is minutes, but sacct prints none: a spreadsheet has changed the file.
    if re.fullmatch(r"[\d.,]+", text):
        raise ValueError("sacct prints [DD-[HH:]]MM:SS here. Use its output as it was, or add the field ElapsedRaw.")
    return parse_seconds(text) if text[-1] in "smhd" else slurm.parse_duration(text)


def _time_limit(table: Table) -> pl.Expr:
    if "timelimit_raw" in table.cells:
        return pl.lit(columns.distinct(table, "timelimit_raw", _minutes, pl.Float64()))
    if "time_limit" in table.cells:
        return pl.lit(columns.distinct(table, "time_limit", _limit, pl.Float64()))
    return pl.lit(None, pl.Float64)


def _minutes(text: str) -> float | None:
    return None if slurm.is_absent(text) or text.endswith("+") else slurm.time_limit(parse_number(text) * MINUTE)


def _limit(text: str) -> float | None:
    if text.endswith("+"):
        return None
    return slurm.time_limit(_elapsed(text) if text[0].isdigit() else slurm.parse_duration(text))

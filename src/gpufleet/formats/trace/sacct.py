"""Slurm's accounting records, as `sacct` prints them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import polars as pl

from gpufleet.formats import slurm
from gpufleet.formats.quantities import parse_number, parse_seconds
from gpufleet.formats.table import Table, columns
from gpufleet.formats.trace.fields import STILL_RUNNING, Jobs, converted, counted
from gpufleet.model.errors import InputError
from gpufleet.model.units import MINUTE

FIELDS = "JobID,User,Account,State,Submit,Eligible,Start,End,Elapsed,Timelimit,NNodes,ReqTRES,AllocTRES,JobName"
EXPORT = f"SLURM_TIME_FORMAT=%s sacct -a -X -D -P -S now-30days -o {FIELDS}"

_IDS, _GPUS = ["job_id", "job_id_raw"], ["alloc_tres", "req_tres", "alloc_gres", "req_gres"]
_ITS_OWN = {*_GPUS, "alloc_cpus", "elapsed_raw", "job_id_raw", "timelimit_raw", "req_mem", "ncpus", "nnodes"}
KNOWN = {*_ITS_OWN, *_IDS, "job_name", "submit", "eligible", "start", "end", "elapsed", "time_limit", "node_list"}
KNOWN |= {"state", "account", "exit_code", "partition"}
_TRES = pl.Struct({"gpus": pl.Int64, "gpu_type": pl.String, "cpus": pl.Int64, "memory": pl.Int64, "nodes": pl.Int64})
_NO_GPUS = (
    "NO JOB HAS A GPU. Slurm records GPUs only while slurm.conf has AccountingStorageTRES=gres/gpu, "
    "so a replay of this export says nothing about them."
)


def is_sacct(names: Collection[str]) -> bool:
    return bool({*names} & {*_IDS, "submit"} and {*names} & _ITS_OWN)


def read_sacct(table: Table) -> Jobs:
    _require(table)
    job_id = _first(table, _IDS)
    is_step = table.cells[job_id].str.contains(r"^[\d_+]+\.").fill_null(False) if job_id else pl.Series([False])
    table = table.where(~is_step)

    asked, given = _resources(table, "req"), _resources(table, "alloc")
    used = given.select(pl.col(name).fill_null(asked[name]) for name in given.columns)
    gpus, nodes = used["gpus"].fill_null(0), _filled(used["nodes"], table, "nnodes")
    cpus = _filled(used["cpus"], table, "alloc_cpus", "ncpus")
    start, end = (columns.moments(table, name) if name in table.cells else None for name in ("start", "end"))
    duration = _duration(table, start, end)
    resources = ", ".join(name for name in _GPUS if name in table.cells)

    notes = counted(is_step.sum(), "Steps, which are parts of jobs and were passed over")
    if job_id:
        ids = table.cells[job_id]
        notes += counted(ids.str.contains("[", literal=True).sum(), "Rows for many array tasks, none of which started")
        notes += counted(ids.str.contains(r"\+\d").sum(), "Parts of heterogeneous jobs, each replayed by itself")
    if end is not None:
        notes += counted((end.is_null() & duration.is_not_null()).sum(), STILL_RUNNING)
    if len(gpus) and not gpus.sum():
        notes.insert(0, _NO_GPUS)
    jobs = converted(
        "sacct",
        table,
        notes,
        job_id=job_id,
        submit_time=_submission(table, start),
        start_time=None if start is None else ("start", start),
        duration=(_first(table, ["elapsed_raw", "elapsed"]) or "start, end", duration),
        gpus=(resources, gpus),
        gpu_type=("req_tres", asked["gpu_type"]) if "req_tres" in table.cells else None,
        cpus=(resources, cpus),
        memory=(resources, _memory(table, used["memory"], cpus, nodes)),
        workers=(resources, pl.select(pl.when(gpus % nodes.clip(1) == 0).then(nodes).otherwise(0)).to_series()),
        time_limit=_time_limit(table),
        user="user",
        team="account",
        name="job_name",
        cluster="cluster",
    )
    return replace(jobs, snapshot=True)


def _require(table: Table) -> None:
    needs = {
        "Submit": ["submit", "eligible"],
        "Elapsed": ["elapsed_raw", "elapsed", *(["end"] if "start" in table.cells else [])],
        "AllocTRES": _GPUS,
    }
    if missing := [field for field, names in needs.items() if not _first(table, names)]:
        raise InputError(f"{table.path}: this output of sacct lacks {', '.join(missing)}. Export it with: {EXPORT}")
    for name in (*_IDS, *_GPUS, "elapsed"):
        if name in table.cells:
            table.refuse(name, table.cells[name].str.ends_with("+"), f"sacct cut it short. Export with: {EXPORT}")


def _first(table: Table, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in table.cells), None)


def _filled(counts: pl.Series, table: Table, *names: str) -> pl.Series:
    if counts.null_count() and (name := _first(table, names)):
        counts = counts.fill_null(columns.distinct(table, name, _least_count, pl.Int64()))
    return counts.fill_null(0)


def _least_count(text: str) -> int:
    return slurm.parse_count(text.partition("-")[0])  # a pending job may ask for a range of nodes


def _resources(table: Table, kind: str) -> pl.DataFrame:
    """What was asked for or allocated, null where it is not said. Slurm before 20.11 could keep GPUs in GRES."""
    found = pl.DataFrame(schema=_TRES.to_schema()).clear(len(table.cells))
    if f"{kind}_tres" in table.cells:
        found = columns.distinct(table, f"{kind}_tres", _tres, _TRES).struct.unnest()
    if f"{kind}_gres" in table.cells:
        gpus = columns.distinct(table, f"{kind}_gres", lambda text: sum(slurm.parse_gres(text).values()), pl.Float64())
        gpus *= _filled(found["nodes"], table, "nnodes").clip(1) if kind == "req" else 1
        found = found.with_columns(gpus=pl.max_horizontal("gpus", gpus))
    return found.cast({"gpus": pl.Float64})


def _tres(text: str) -> dict[str, object]:
    tres = slurm.parse_tres(text)
    amounts = {name: getattr(tres, name) or None for name in ("cpus", "memory", "nodes")}
    return amounts | {"gpus": tres.gpus, "gpu_type": "|".join(tres.gpu_types) or None}


def _memory(table: Table, memory: pl.Series, cpus: pl.Series, nodes: pl.Series) -> pl.Series:
    """Before 21.08, `ReqMem` ends in c if it is for each CPU, and in n if it is for each node."""
    if not memory.null_count() or "req_mem" not in table.cells:
        return memory
    amount = columns.distinct(table, "req_mem", lambda text: slurm.parse_memory(text.rstrip("cn?")), pl.Float64())
    text = table.cells["req_mem"]
    times = pl.when(text.str.ends_with("c")).then(cpus).when(text.str.ends_with("n")).then(nodes).otherwise(1)
    return memory.cast(pl.Float64).fill_null(amount * pl.select(times).to_series().clip(1))


def _duration(table: Table, start: pl.Series | None, end: pl.Series | None) -> pl.Series:
    """Null if the job never ran. `Elapsed` is preferred to the dates, which have no zone and so jump twice a year."""
    if "elapsed_raw" in table.cells:
        elapsed = columns.seconds(table, "elapsed_raw")
    elif "elapsed" in table.cells:
        elapsed = columns.distinct(table, "elapsed", _elapsed, pl.Float64())
    else:
        assert start is not None
        assert end is not None
        elapsed = end - start
        table.refuse("end", elapsed < 0, f"The job cannot end before it starts. Export with: {EXPORT}")
    signs = {
        "alloc_tres": pl.col("alloc_tres").is_null(),
        "node_list": pl.col("node_list").str.starts_with("None"),
        "state": pl.col("state").str.contains("^(PENDING|CANCELLED|REVOKED|DEADLINE)"),
    }
    unallocated = [sign.fill_null(False) for name, sign in signs.items() if name in table.cells]
    never = pl.any_horizontal(pl.lit(False) if start is None else start.is_null(), *unallocated) & (elapsed == 0)
    return table.cells.select(pl.when(~never).then(elapsed)).to_series()


def _elapsed(text: str) -> float | None:
    # To Slurm a bare number is minutes, but sacct prints none: a spreadsheet has been at it.
    if re.fullmatch(r"[\d.,]+", text):
        raise ValueError("sacct prints [DD-[HH:]]MM:SS here. Use its output as it was, or add the field ElapsedRaw.")
    return parse_seconds(text) if text[-1] in "smhd" else slurm.parse_duration(text)


def _submission(table: Table, start: pl.Series | None) -> tuple[str, pl.Series]:
    """When the job could first have started. Until then it waited for a hold or another job, and not for GPUs."""
    names = [name for name in ("submit", "eligible") if name in table.cells]
    submit, eligible = columns.moments(table, names[0]), columns.moments(table, names[-1])
    table.refuse(names[0], submit.is_null() & eligible.is_null(), "Give the time of submission, or remove the row.")
    if start is not None:
        eligible = pl.select(pl.when(start.is_null() | (eligible <= start)).then(eligible)).to_series()
        eligible = eligible.fill_null(submit).fill_null(start)
    return ", ".join(names), pl.select(
        pl.max_horizontal(submit.alias("submit"), eligible.alias("eligible"))
    ).to_series()


def _time_limit(table: Table) -> tuple[str, pl.Series] | None:
    if "timelimit_raw" in table.cells:
        return "timelimit_raw", columns.distinct(table, "timelimit_raw", _minutes, pl.Float64())
    if "time_limit" in table.cells:
        return "time_limit", columns.distinct(table, "time_limit", _limit, pl.Float64())
    return None


def _minutes(text: str) -> float | None:
    return None if slurm.is_absent(text) or text.endswith("+") else slurm.time_limit(parse_number(text) * MINUTE)


def _limit(text: str) -> float | None:
    if text.endswith("+"):
        return None
    return slurm.time_limit(_elapsed(text) if text[0].isdigit() else slurm.parse_duration(text))

"""Slurm's accounting records, as `sacct` prints them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import polars as pl

from gpufleet.formats.quantities import parse_number, parse_seconds
from gpufleet.formats.table import Table, columns
from gpufleet.formats.trace.fields import STILL_RUNNING, TraceFile, count_note, with_derived_columns
from gpufleet.formats.trace.groups import MOST_TASKS, alternatives, format_groups
from gpufleet.model.errors import InputError
from gpufleet.model.units import DAY, MINUTE
from gpufleet.translate.slurm import values as slurm
from gpufleet.translate.slurm.jobs import task_groups

FIELDS = (
    "JobID,User,Account,Partition,QOS,State,Submit,Eligible,Start,End,Elapsed,Timelimit,NNodes,NodeList,"
    "ReqTRES,AllocTRES,SubmitLine,JobName"
)
EXPORT = f"SLURM_TIME_FORMAT=%s sacct -a -X -D -P -S now-30days -o {FIELDS}"

_IDS, _GPUS = ["job_id", "job_id_raw"], ["alloc_tres", "req_tres", "alloc_gres", "req_gres"]
_ITS_OWN = {*_GPUS, "alloc_cpus", "elapsed_raw", "job_id_raw", "timelimit_raw", "req_mem", "ncpus", "nnodes"}
KNOWN = {*_ITS_OWN, *_IDS, "job_name", "submit", "eligible", "start", "end", "elapsed", "time_limit", "node_list"}
KNOWN |= {"state", "account", "exit_code", "partition", "qos", "submit_line"}
_COUNTS = ("cpus", "memory", "nodes", "shards")
_TRES = pl.Struct({"gpus": pl.Int64, "gpu_type": pl.String, **dict.fromkeys(_COUNTS, pl.Int64)})
_NO_GPUS = (
    "NO JOB HAS A GPU. Slurm records GPUs only while slurm.conf has AccountingStorageTRES=gres/gpu, "
    "so a replay of this export says nothing about them."
)


def is_sacct(names: Collection[str]) -> bool:
    return bool({*names} & {*_IDS, "submit"} and {*names} & _ITS_OWN)


def read_sacct(table: Table) -> TraceFile:
    _require(table)
    job_id = _first(table, _IDS)
    is_step = table.cells[job_id].str.contains(r"^[\d_+]+\.").fill_null(False) if job_id else pl.Series([False])
    table = table.where(~is_step)

    requested, allocated = _resources(table, "req"), _resources(table, "alloc")
    used = allocated.select(pl.col(name).fill_null(requested[name]) for name in allocated.columns)
    nodes, cpus = _filled(used["nodes"], table, "nnodes"), _filled(used["cpus"], table, "alloc_cpus", "ncpus")
    start, end = (columns.moments(table, name) if name in table.cells else None for name in ("start", "end"))
    (submit_from, submit), limit = _submission(table, start), _time_limit(table)
    rows = used.select(
        job_id=table.cells[job_id] if job_id else pl.lit(None, pl.String),
        cluster=table.cells["cluster"] if "cluster" in table.cells else pl.lit(None, pl.String),
        submit=submit,
        start=pl.lit(start, pl.Float64),
        duration=_duration(table, start, end),
        limit=pl.lit(limit and limit[1], pl.Float64),
        running=pl.lit(False) if end is None else end.is_null(),
        # Until a fleet says how large a shard is, a job with shards has a whole GPU on each node.
        gpus=pl.max_horizontal("gpus", pl.when(pl.col("shards") > 0).then(nodes.clip(1)), 0),
        shards="shards",
        gpu_type=requested["gpu_type"],
        cpus=cpus,
        memory=_memory(table, used["memory"], cpus, nodes).fill_null(0),
        nodes=nodes,
    )
    # A record that Slurm never closed would hold its GPUs until the day of the export.
    runaway = (pl.col("running") & (pl.col("duration") > pl.col("limit") + DAY)).fill_null(False)
    rows = rows.with_columns(runaway=runaway, duration=pl.when(runaway).then("limit").otherwise("duration"))
    jobs = _with_task_groups(rows.with_row_index("row"))
    table = table.where(pl.int_range(len(rows), eager=True).is_in(jobs["row"].cast(pl.Int64).implode()))
    resources = ", ".join(name for name in _GPUS if name in table.cells)

    notes = count_note(is_step.sum(), "Steps, which are parts of jobs and were passed over")
    arrays = jobs["job_id"].str.contains("[", literal=True)
    notes += count_note(arrays.sum(), "Rows for many array tasks, none of which started")
    notes += count_note((jobs["running"] & jobs["duration"].is_not_null() & ~jobs["runaway"]).sum(), STILL_RUNNING)
    notes += count_note(
        jobs["runaway"].sum(), "Jobs listed as running over a day past their time limit, and ended at it"
    )
    notes += count_note(
        jobs["shards"].count(), "Jobs with shards, which count as whole GPUs unless the fleet has shards"
    )
    if len(jobs) and not jobs["gpus"].sum():
        notes.insert(0, _NO_GPUS)
    made = with_derived_columns(
        "sacct",
        table,
        notes,
        job_id=(job_id, jobs["job_id"]) if job_id else None,
        submit_time=(submit_from, jobs["submit"]),
        start_time=None if start is None else ("start", jobs["start"]),
        duration=(_first(table, ["elapsed_raw", "elapsed"]) or "start, end", jobs["duration"]),
        **{name: (resources, jobs[name]) for name in ("gpus", "cpus", "memory", "task_groups", "shards")},
        gpu_type=("req_tres", jobs["gpu_type"]) if "req_tres" in table.cells else None,
        time_limit=limit and (limit[0], jobs["limit"]),
        user="user",
        team="account",
        name="job_name",
        cluster="cluster",
        partition="partition",
        qos="qos",
    )
    return replace(made, snapshot=True)


def _with_task_groups(rows: pl.DataFrame) -> pl.DataFrame:
    """One row for each job. The components of a heterogeneous job, `12+0` and `12+1`, become the job `12`.

    A job with no node count gets no groups, and so fills whole nodes.
    """
    is_component = pl.col("job_id").str.contains(r"^\d+\+\d+$").fill_null(False)
    rows = rows.with_columns(nodes=pl.max_horizontal("nodes", is_component.cast(pl.Int64)))
    keys = ["gpus", "gpu_type", "cpus", "memory", "nodes"]
    distinct = rows.select(keys).filter(pl.col("nodes") > 0, pl.col("gpus") <= MOST_TASKS).unique()
    found = [
        task_groups(slurm.Tres(int(gpus), alternatives(types or ""), cpus, int(memory), nodes))
        for gpus, types, cpus, memory, nodes in distinct.iter_rows()
    ]
    distinct = distinct.with_row_index("tres").with_columns(
        task_groups=pl.Series(map(format_groups, found), dtype=pl.String)
    )
    rows = rows.join(distinct, keys, "left", nulls_equal=True, maintain_order="left")

    # An id comes again after a requeue, or when ids wrap around. The nth row of each component is of the nth job.
    components = (
        rows.filter(is_component)
        .unique(["cluster", "job_id", "submit", "start"], keep="last", maintain_order=True)
        .with_columns(
            nth=pl.col("row").rank().over("cluster", "job_id"), job_id=pl.col("job_id").str.extract(r"\d+", 0)
        )
    )
    joined = components.group_by("cluster", "job_id", "nth").agg(
        pl.col("row", "start").min(),
        pl.col("submit", "duration", "limit", "running", "runaway").max(),
        pl.col("gpus", "cpus", "memory").sum(),
        pl.col("tres").drop_nulls(),
    )
    texts = [format_groups([group for tres in each for group in found[tres]]) for each in joined["tres"].to_list()]
    joined = joined.drop("tres", "nth").with_columns(task_groups=pl.Series(texts, dtype=pl.String).replace("", None))
    return pl.concat([rows.filter(~is_component), joined], how="diagonal_relaxed").sort("row")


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
    amounts = {name: getattr(tres, name) or None for name in _COUNTS}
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
    # To Slurm a bare number is minutes, but sacct prints none: a spreadsheet has changed the file.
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

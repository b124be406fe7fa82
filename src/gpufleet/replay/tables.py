"""Turns a replay's history into the tables of a run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import polars as pl

from gpufleet.formats.run_tables import SCHEMAS
from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.attempt import Attempt
from gpufleet.model.fleet import Fleet
from gpufleet.model.reason import Reason
from gpufleet.model.speeds import Speeds
from gpufleet.model.units import CPU, GPU
from gpufleet.replay.dependencies import submitted_when_eligible
from gpufleet.replay.driver import History
from gpufleet.replay.network import cross_leaf_runs, link_loads
from gpufleet.replay.outages import Change
from gpufleet.replay.timeline import span_of
from gpufleet.replay.workload import DECIMALS

NEVER_RAN = "it never ran in the trace, which gives it no duration"

_SERIAL = {"serial": pl.Int64()}
_PARTS = SCHEMAS | {
    "allocations": _SERIAL | SCHEMAS["allocations"],
    "rented": _SERIAL | SCHEMAS["allocations"],
    "rentals": _SERIAL | SCHEMAS["rentals"],
    "slowdowns": _SERIAL | {"job_id": pl.String(), "slowdown_seconds": pl.Float64()},
}


class _Begun(NamedTuple):
    serial: int  # in order of starts
    attempt: Attempt
    across_leaves: bool


class Recorder:
    """Keeps the history of each chunk of a replay in columns, which take a fraction of the memory of objects."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._parts = defaultdict[str, list[pl.DataFrame]](list)
        self._running: list[_Begun] = []
        self._begun = 0
        self._rejected: dict[str, Reason] = {}

    def add(self, history: History) -> None:
        self._keep("shares", history.shares)
        self._keep("waits", history.waits)
        self._keep("reasons", [(line, time, reason.cause.value, *reason[1:]) for line, time, reason in history.reasons])
        self._keep("stops", [(*stop[:-1], stop[-1].cause.value, *stop[-1][1:]) for stop in history.stops])
        self._keep("reroutes", [(*row, *cells) for *row, cells in history.reroutes])
        self._keep("speeds", history.speeds)
        self._keep("routes", [(*run, *cells) for *run, cells in history.routes])
        self._rejected |= history.rejected
        across_leaves = {(job, run) for job, run, _ in history.routes}
        begun = self._running + [
            _Begun(serial, attempt, (attempt.job, attempt.number) in across_leaves)
            for serial, attempt in enumerate(history.attempts, self._begun)
        ]
        self._begun += len(history.attempts)
        self._running = [each for each in begun if each.attempt.end == math.inf]
        self._add_attempts([each for each in begun if each.attempt.end < math.inf])

    def tables(self, rows: pl.DataFrame, changes: list[Change], speeds: Speeds | None) -> dict[str, pl.DataFrame]:
        """Once, after the last chunk. `rows` is the arranged trace."""
        tables = {name: self._take(name) for name in list(self._parts)} | _outages(changes, self._fleet)
        tables["shares"] = tables["shares"].with_columns(pl.col("share", "floor") / GPU)
        allocations = _with_rented(tables.pop("allocations"), tables.pop("rented"), rows)
        tables["allocations"] = _at_their_floors(allocations, tables["shares"])
        rows, tables["waits"] = submitted_when_eligible(rows, tables["waits"])
        jobs = tables["jobs"] = _jobs(rows, tables, tables.pop("slowdowns"), self._rejected, None if speeds else 0)
        across = cross_leaf_runs(self._fleet, jobs, tables["allocations"], tables["routes"], tables["reroutes"])
        tables["links"] = link_loads(self._fleet, across, span_of(jobs))
        # Adding zero turns the -0.0 that rounding can leave into 0.0.
        rounded = {name: each.with_columns(pl.col(pl.Float64).round(DECIMALS) + 0.0) for name, each in tables.items()}
        throughputs = pl.DataFrame(speeds.rows if speeds else (), SCHEMAS["throughputs"], orient="row")
        return rounded | {"throughputs": throughputs}

    def _add_attempts(self, ended: list[_Begun]) -> None:
        names = self._fleet.node_names
        tasks = (
            (serial, job, a.number, *names[node], len(devices) * share / GPU, _listed(devices), a.start, a.end, group)
            for serial, a, across_leaves in ended
            for job, node, devices, share, _, _, group in (a.allocation.tasks if across_leaves else _by_group(a))
        )
        self._keep("allocations", tasks)
        self._keep("slowdowns", [(serial, each.job, each.slowdown) for serial, each, _ in ended if each.slowdown])
        rented, rentals = [], []
        for serial, attempt, _ in ended:
            if rental := attempt.allocation.rental:
                run, quote, bill = (serial, attempt.job, attempt.number), rental.quote, rental.bill(attempt.end)
                what = bill.cloud, quote.instance, quote.machines or None, quote.spot
                rented.append((*run, quote.cloud.name, "", None, "", attempt.start, attempt.end, 0))
                rentals.append((*run, *what, bill.start, bill.until, bill.hourly, bill.transfer, bill.cost))
        self._keep("rented", rented)
        self._keep("rentals", rentals)

    def _keep(self, name: str, rows: Iterable[Sequence[object]]) -> None:
        self._parts[name].append(pl.DataFrame(rows, _PARTS[name], orient="row"))

    def _take(self, name: str) -> pl.DataFrame:
        table = pl.concat(self._parts.pop(name), rechunk=True)
        return table.sort("serial", maintain_order=True).drop("serial") if "serial" in table else table


@lru_cache(4096)
def _listed(devices: tuple[int, ...]) -> str:
    return " ".join(map(str, devices))


def _by_group(attempt: Attempt) -> Sequence[TaskAllocation]:
    tasks = attempt.allocation.tasks
    return tasks if len(tasks) < 2 else sorted(tasks, key=attrgetter("group"))


def _with_rented(owned: pl.DataFrame, rented: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    if rented.is_empty():
        return owned
    rented = rented.update(rows.select("job_id", pl.col("gpus") / GPU), on="job_id")
    return owned.vstack(rented).sort("start_time", "run", maintain_order=True)


def _at_their_floors(allocations: pl.DataFrame, shares: pl.DataFrame) -> pl.DataFrame:
    if shares.is_empty():
        return allocations
    floors = shares.select("job_id", "run", "floor").unique()
    joined = allocations.join(floors, on=["job_id", "run"], how="left", maintain_order="left")
    return joined.with_columns(gpus=pl.coalesce("floor", "gpus")).drop("floor")


def _outages(changes: list[Change], fleet: Fleet) -> dict[str, pl.DataFrame]:
    names, down_since = fleet.node_names, {}
    rows: dict[str, list[tuple[object, ...]]] = {"outages": [], "link_outages": []}
    for time, what, up in changes:
        if not up:
            down_since[what] = time
        elif isinstance(what, int):
            rows["outages"].append((*names[what], down_since[what], time))
        else:
            rows["link_outages"].append((what[0], *what[1], down_since[what], time))
    return {name: pl.DataFrame(its, SCHEMAS[name], orient="row") for name, its in rows.items()}


def _jobs(
    rows: pl.DataFrame,
    tables: dict[str, pl.DataFrame],
    slowdowns: pl.DataFrame,
    rejected: dict[str, Reason],
    least: float | None,
) -> pl.DataFrame:
    """`least` bounds delay and slowdown, which are negative only for a job that ran on faster GPUs."""
    ran = tables["allocations"].group_by("job_id").agg(pl.min("start_time"), pl.max("end_time"), restarts=pl.max("run"))
    lost = tables["stops"].group_by("job_id").agg(pl.sum("lost_seconds"))
    billed = tables["rentals"].group_by("job_id").agg(cloud_cost=pl.sum("cost"))
    refusals = {job: str(reason) for job, reason in rejected.items()}
    # A job may be rejected after it has run, once it has outlasted its team's budget.
    ran = ran.with_columns(end_time=pl.when(~pl.col("job_id").is_in(list(refusals))).then("end_time"))
    finished, skipped = pl.col("end_time").is_not_null(), pl.col("duration").is_null()
    return (
        rows.join(ran, on="job_id", how="left", maintain_order="left")
        .join(billed, on="job_id", how="left", maintain_order="left")
        .join(lost, on="job_id", how="left", maintain_order="left")
        .join(slowdowns.group_by("job_id").sum(), on="job_id", how="left", maintain_order="left")
        .with_columns(
            state=pl.when(finished)
            .then(pl.lit("finished"))
            .when(skipped)
            .then(pl.lit("skipped"))
            .otherwise(pl.lit("rejected")),
            reason=pl.when(skipped)
            .then(pl.lit(NEVER_RAN))
            .otherwise(pl.col("job_id").replace_strict(refusals, default="", return_dtype=pl.String)),
            delay=(pl.col("end_time") - pl.col("submit_time") - pl.col("duration")).clip(least),
            gpus=pl.col("gpus") / GPU,
            cpus=pl.col("cpus") / CPU,
            memory_bytes="memory",
            restarts=pl.col("restarts").fill_null(0),
            slowdown_seconds=pl.col("slowdown_seconds").fill_null(0.0).clip(least),
            lost_seconds=pl.col("lost_seconds").fill_null(0.0),
            cloud_cost=pl.col("cloud_cost").fill_null(0.0),
            data_bytes="data",
            workers=pl.col("workers").replace(0, None),
        )
        .select(pl.col(name).cast(kind) for name, kind in SCHEMAS["jobs"].items())
    )

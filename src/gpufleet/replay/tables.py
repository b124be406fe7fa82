"""Turns a replay's history into the tables of a run."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter

import polars as pl

from gpufleet.formats.run_tables import SCHEMAS
from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.attempt import Attempt
from gpufleet.model.cloud import Rental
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


def tables_of(
    history: History, rows: pl.DataFrame, fleet: Fleet, changes: list[Change], speeds: Speeds | None
) -> dict[str, pl.DataFrame]:
    """`rows` is the arranged trace. The attempts, which take most of a replay's memory, are dropped once read."""
    reasons = [(number, time, reason.cause.value, *reason[1:]) for number, time, reason in history.reasons]
    stops = [(*stop[:-1], stop[-1].cause.value, *stop[-1][1:]) for stop in history.stops]
    shares = pl.DataFrame(history.shares, SCHEMAS["shares"], orient="row").with_columns(pl.col("share", "floor") / GPU)
    tables = {
        "allocations": _at_their_floors(_allocations(history, fleet, rows), shares),
        "shares": shares,
        "rentals": _rentals(history),
        "waits": pl.DataFrame(history.waits, SCHEMAS["waits"], orient="row"),
        "reasons": pl.DataFrame(reasons, SCHEMAS["reasons"], orient="row"),
        "stops": pl.DataFrame(stops, SCHEMAS["stops"], orient="row"),
        **_outages(changes, fleet),
        "reroutes": pl.DataFrame(
            [(*row, *cells) for *row, cells in history.reroutes], SCHEMAS["reroutes"], orient="row"
        ),
        "speeds": pl.DataFrame(history.speeds, SCHEMAS["speeds"], orient="row"),
        "routes": pl.DataFrame([(*run, *cells) for *run, cells in history.routes], SCHEMAS["routes"], orient="row"),
    }
    slowed = [(attempt.job, attempt.slowdown) for attempt in history.attempts if attempt.slowdown]
    history.attempts.clear()
    rows, tables["waits"] = submitted_when_eligible(rows, tables["waits"])
    tables["jobs"] = _jobs(rows, tables, slowed, history.rejected, least=None if speeds else 0)
    across = cross_leaf_runs(fleet, tables["jobs"], tables["allocations"], tables["routes"], tables["reroutes"])
    tables["links"] = link_loads(fleet, across, span_of(tables["jobs"]))
    # Adding zero turns the -0.0 that rounding can leave into 0.0.
    rounded = {name: table.with_columns(pl.col(pl.Float64).round(DECIMALS) + 0.0) for name, table in tables.items()}
    return rounded | {"throughputs": pl.DataFrame(speeds.rows if speeds else (), SCHEMAS["throughputs"], orient="row")}


def _allocations(history: History, fleet: Fleet, jobs: pl.DataFrame) -> pl.DataFrame:
    @cache
    def listed(devices: tuple[int, ...]) -> str:
        return " ".join(map(str, devices))

    names, across_leaves = fleet.node_names, {(job, run) for job, run, _ in history.routes}
    tasks = (
        (job, a.number, *names[node], len(devices) * share / GPU, listed(devices), a.start, a.end, group)
        for a in history.attempts
        for job, node, devices, share, _, _, group in _in_order(a, across_leaves)
    )
    owned = pl.DataFrame(tasks, SCHEMAS["allocations"], orient="row")
    if not (rented := _rented(history)):
        return owned
    gpus = dict(jobs.select("job_id", pl.col("gpus") / GPU).iter_rows())
    rows = [(a.job, a.number, paid.quote.cloud.name, "", gpus[a.job], "", a.start, a.end, 0) for a, paid in rented]
    return owned.vstack(pl.DataFrame(rows, owned.schema, orient="row")).sort("start_time", "run", maintain_order=True)


def _in_order(attempt: Attempt, across_leaves: set[tuple[str, int]]) -> Sequence[TaskAllocation]:
    """By task group. Across leaves the order of ranks is kept."""
    tasks = attempt.allocation.tasks
    return (
        tasks
        if len(tasks) < 2 or (attempt.job, attempt.number) in across_leaves
        else sorted(tasks, key=attrgetter("group"))
    )


def _at_their_floors(allocations: pl.DataFrame, shares: pl.DataFrame) -> pl.DataFrame:
    floors = shares.select("job_id", "run", "floor").unique()
    joined = allocations.join(floors, on=["job_id", "run"], how="left", maintain_order="left")
    return joined.with_columns(gpus=pl.coalesce("floor", "gpus")).drop("floor")


def _rented(history: History) -> list[tuple[Attempt, Rental]]:
    return [(attempt, rental) for attempt in history.attempts if (rental := attempt.allocation.rental)]


def _rentals(history: History) -> pl.DataFrame:
    rows = []
    for attempt, rental in _rented(history):
        quote, bill = rental.quote, rental.bill(attempt.end)
        what = bill.cloud, quote.instance, quote.machines or None, quote.spot
        rows.append((attempt.job, attempt.number, *what, bill.start, bill.until, bill.hourly, bill.transfer, bill.cost))
    return pl.DataFrame(rows, SCHEMAS["rentals"], orient="row")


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
    slowed: list[tuple[str, float]],
    rejected: dict[str, Reason],
    least: float | None,
) -> pl.DataFrame:
    """`least` bounds delay and slowdown, which are negative only for a job that ran on faster GPUs."""
    ran = tables["allocations"].group_by("job_id").agg(pl.min("start_time"), pl.max("end_time"), restarts=pl.max("run"))
    lost = tables["stops"].group_by("job_id").agg(pl.sum("lost_seconds"))
    billed = tables["rentals"].group_by("job_id").agg(cloud_cost=pl.sum("cost"))
    slowdowns = pl.DataFrame(slowed, {"job_id": pl.String, "slowdown_seconds": pl.Float64}, orient="row")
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

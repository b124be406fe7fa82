"""One job's story in a finished replay."""

from collections.abc import Iterator
from typing import Any

import hostlist
import polars as pl

from gpufleet.formats.files import PathLike
from gpufleet.formats.run import VERSION, Run
from gpufleet.model.decisions import Outcome
from gpufleet.model.errors import InputError
from gpufleet.model.reason import Cause, Reason
from gpufleet.replay.rewind import Rewind
from gpufleet.report.wording import money
from gpufleet.scheduler.starts.closed_nodes import closed_nodes_awaited
from gpufleet.scheduler.starts.expected import fields_of
from gpufleet.study.inputs import as_run, row_of

_NAMED_JOBS = 10

Row = dict[str, Any]


def why(job: str, run: Run | PathLike, *, at: float | None = None) -> dict[str, Any]:
    """What happened to a job, and its prospects at the time `at`, or else when its longest wait began."""
    run = as_run(run)
    row, waits = row_of(job, run), run.waits.filter(job_id=str(job))
    if at is not None and not (row["state"] == "finished" and row["submit_time"] <= at < row["end_time"]):
        life = "never ran" if row["end_time"] is None else f"was there from {row['submit_time']} to {row['end_time']} s"
        raise InputError(f"--at cannot be {at:g}: job {job} {life}. Give a time of its stay, or leave --at out.")
    if at is None and len(waits):
        at = waits["start_time"][(waits["end_time"] - waits["start_time"]).arg_max() or 0]
    return {
        "version": VERSION,
        "policy": run.summary["policy"],
        "clairvoyant": run.summary["clairvoyant"],
        "job": row,
        "story": _story(run, row, waits),
        "outlook": None if at is None else _outlook(run, row["job_id"], at),
    }


def _story(run: Run, job: Row, waits: pl.DataFrame) -> list[Row]:
    own = pl.col("job_id") == job["job_id"]
    story = [{"time": job["submit_time"], "event": "submitted", "text": "submitted"}]
    if job["state"] != "finished":
        return [*story, {"time": job["submit_time"], "event": job["state"], "text": f"{job['state']}: {job['reason']}"}]

    stops = {stop["run"]: stop for stop in run.stops.filter(own).to_dicts()}
    waits_left = waits.to_dicts()
    for stay in run.allocations.filter(own).partition_by("run"):
        first = stay.row(0, named=True)
        while waits_left and waits_left[0]["end_time"] <= first["start_time"]:
            story += _reasons_during(run, waits_left.pop(0))
        nodes = hostlist.collect_hostlist(stay["node"].to_list(), silently_discard_bad=True) or first["node"]
        for rental in run.rentals.filter(own, run=first["run"]).to_dicts():
            machines = f"{rental['machines']} x {rental['instance']}" if rental["machines"] else "rented GPUs"
            nodes = f"{machines}{' (spot)' * rental['spot']}, for {money(rental['cost'], run.fleet.currency)}"
        event = "resumed" if first["run"] else "started"
        text, changes = f"{event} in {first['cluster']} on {nodes}", run.speeds.filter(own, run=first["run"])
        full = _type_speed(run, changes)
        text += f", at {full:.3g} times its speed on {job['ran_on']}" if full != 1 else ""
        story += [{"time": first["start_time"], "event": event, "text": text}]
        reroutes = run.reroutes.filter(own, pl.col("routed") != "", run=first["run"]).select("time", "part", "outcome")
        told = [{"time": at, "event": how, "text": Outcome(how).told(part)} for at, part, how in reroutes.iter_rows()]
        story += sorted([*told, *_speeds_of(changes, full)], key=lambda step: step["time"])
        if stop := stops.get(first["run"]):
            event = "moved" if stop["moved"] else "stopped"
            loss = f", and {stop['lost_seconds']:,.0f} s of work were lost" if stop["lost_seconds"] else ""
            story.append(_told(stop, stop["time"], event, loss))
    return [*story, {"time": job["end_time"], "event": "finished", "text": "finished"}]


def _type_speed(run: Run, changes: pl.DataFrame) -> float:
    """With speeds, a run's first row is the speed of its type of GPU."""
    return 1.0 if run.throughputs.is_empty() else float(changes["speed"][0])


def _speeds_of(changes: pl.DataFrame, full: float) -> Iterator[Row]:
    before = full
    for time, speed in changes.unique("time", keep="last", maintain_order=True).select("time", "speed").iter_rows():
        if speed != before:
            event = "slowed" if speed < before else "sped up"
            yield {"time": time, "event": event, "text": f"{event} to {speed / full:.1%} of its full speed"}
        before = speed


def _reasons_during(run: Run, wait: Row) -> Iterator[Row]:
    """The reason that the job's request class had when it joined, and each change until it left."""
    reasons = run.reasons.filter(pl.col("line") == wait["line"], pl.col("time") < wait["end_time"])
    joined = pl.col("time").clip(wait["start_time"])
    for reason in reasons.with_columns(time=joined).unique("time", keep="last", maintain_order=True).to_dicts():
        yield _told(reason, reason["time"], "waited")


def _told(row: Row, time: float, event: str, more: str = "") -> Row:
    reason = Reason(Cause(row["cause"]), row["needs"], row["has"], row["other"])
    return {"time": time, "event": event, "cause": row["cause"], "text": f"{event}: {reason}{more}"}


def _outlook(run: Run, job: str, time: float) -> Row | None:
    """Its prospects on owned GPUs. None if it was running or renting then, or if only a cloud could take it."""
    stays = run.allocations.filter(pl.col("job_id") == job, pl.col("end_time") > time)
    actual = stays.select(pl.min("start_time")).item()
    renting = run.rentals.filter(pl.col("start_time") <= time, pl.col("end_time") > time, job_id=job)
    if actual <= time or len(renting):
        return None
    rewind = Rewind(run, until=time)
    scheduler = rewind.advance(time)
    if not (entry := scheduler.state.entries.get(job)):
        return None
    ahead, expected = scheduler.jobs_ahead(job), rewind.starts.ranges([job], time).get(job)
    return {
        "time": time,
        "jobs_ahead": len(ahead),
        "first_ahead": ahead[:_NAMED_JOBS],
        **fields_of(expected),
        "nodes_down": [node.spec.name for node in closed_nodes_awaited(entry, scheduler.state.ledger)],
        "actual_start": actual,
    }

"""One replay from end to end: a trace, a fleet and a recipe in, a `Run` out."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import polars as pl

from gpufleet.chip.model.workload import Workload
from gpufleet.estimate.clairvoyant import Clairvoyant
from gpufleet.formats.chip.profiles import read_profiles
from gpufleet.formats.run import VERSION, Run
from gpufleet.formats.trace import Trace
from gpufleet.ledger.budgets import Budgets
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.fleet import Fleet
from gpufleet.model.garbage import rare_collections
from gpufleet.model.job import LARGE_JOB_GPUS
from gpufleet.model.recipe import Recipe
from gpufleet.model.speeds import Speeds
from gpufleet.model.units import HOUR
from gpufleet.policy import registry
from gpufleet.replay.accuracy import accuracy_of
from gpufleet.replay.arrays import counted_from_eligible
from gpufleet.replay.driver import Progress, Replay
from gpufleet.replay.options import Options
from gpufleet.replay.outages import outage_changes
from gpufleet.replay.site_priorities import with_site_priorities
from gpufleet.replay.speeds import with_speeds
from gpufleet.replay.tables import Recorder
from gpufleet.replay.timeline import Timeline
from gpufleet.replay.warnings import runaways_of, warnings_of
from gpufleet.replay.workload import DECIMALS, arrange, chunks_of
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.view import SchedulerOptions

FIGURES = [
    *(
        "mean_delay",
        "p99_delay",
        "max_delay",
        "large_job_mean_delay",
        "mean_jct",
        "mean_wait",
        "mean_slowdown",
        "delay_share",
    ),
    *("utilization", "fragmentation", "imbalance", "restarts", "cloud_gpu_hours", "cloud_cost", "replay_cpu_seconds"),
]
"""The keys of a summary that vary between repeats."""


def replay(
    trace: Trace,
    fleet: Fleet,
    recipe: Recipe,
    options: Options,
    progress: Progress | None = None,
    prepare: Callable[[Scheduler], None] | None = None,
) -> Run:
    rows = with_site_priorities(arrange(trace, fleet, options), fleet, recipe)
    rows, speeds, about_speeds = with_speeds(rows, fleet, options)
    ran, epoch = rows.drop_nulls("duration"), float(trace.jobs["submit_time"].to_numpy().min())
    clairvoyant, profiles = options.clairvoyant or recipe.clairvoyant, _profiles_for(ran, options, speeds)
    with rare_collections():
        durations: dict[str, float] = {}
        stages = registry.build(recipe, Clairvoyant(durations) if clairvoyant else None)
        changes = outage_changes(trace, fleet, options, rows["submit_time"][-1])
        began = time.process_time()
        settings = SchedulerOptions(
            options.routing, options.restart_cost, options.seed, options.delay_budget, epoch=epoch
        )
        scheduler = Scheduler(fleet, stages, settings, profiles, speeds)
        if prepare:
            prepare(scheduler)
        driver, recorder, guesses = Replay(scheduler, durations, changes), Recorder(fleet), []
        spent = time.process_time() - began
        report = (lambda ended: progress(ended / len(ran))) if progress else None
        for chunk in chunks_of(ran):
            durations.update(zip([job.id for job in chunk.jobs], chunk.durations, strict=True))
            began = time.process_time()
            history = driver.run(chunk.jobs, chunk.until, report)
            spent += time.process_time() - began
            recorder.add(history)
            guesses += history.guesses
            for job in (*history.finished, *history.rejected):
                del durations[job]
    tables = counted_from_eligible(recorder.tables(rows, changes, speeds), rows)

    run = Run({}, fleet=fleet, **tables)
    summary = {
        "version": VERSION,
        "policy": recipe.name,
        **options.model_dump(mode="json"),
        "clairvoyant": clairvoyant,
        "synthetic": trace.synthetic,
        "traces": [source.path.name for source in trace.sources],
        **_figures(Timeline(run), run.waits),
        "currency": fleet.currency,
        "first_submission": epoch,
        "budgets": _budgets(scheduler.state.ledger.budgets),
        "estimates": None if clairvoyant else accuracy_of(guesses),
        "replay_cpu_seconds": spent,
        "recorded": _recorded(run.jobs) if options.compress == 1 else None,
        "warnings": trace.warnings
        + runaways_of(rows)
        + about_speeds
        + warnings_of(run, recipe, stages, bool(profiles), options.routing == "home"),
        "stages": registry.describe(recipe),
    }
    return replace(run, summary=summary)


def _figures(timeline: Timeline, waits: pl.DataFrame) -> dict[str, Any]:
    jobs = timeline.jobs
    done = jobs.filter(pl.col("state") == "finished")
    rented = timeline.allocations.filter(pl.col("node") == "")
    return {
        "jobs": {state: int((jobs["state"] == state).sum()) for state in ("finished", "rejected", "skipped")},
        **_delays(done),
        "mean_jct": (done["end_time"] - done["submit_time"]).mean(),
        "mean_wait": (waits["end_time"] - waits["start_time"]).sum() / len(done) if len(done) else None,
        "mean_slowdown": done["slowdown_seconds"].mean(),
        "delay_share": float(done["delay"].sort().sum()) / work if (work := float(done["duration"].sum())) else None,
        "utilization": timeline.mean(timeline.utilization()),
        "fragmentation": timeline.mean(timeline.fragmentation()),
        "imbalance": timeline.mean(timeline.imbalance()),
        "restarts": done["restarts"].sum(),
        "cloud_gpu_hours": float((rented["gpus"] * (rented["end_time"] - rented["start_time"])).sum()) / HOUR,
        "cloud_cost": jobs["cloud_cost"].sum(),
    }


def _budgets(budgets: Budgets) -> list[dict[str, Any]]:
    """How much of each budget was used, in each period that had any use."""
    return [
        {
            "team": limit.team,
            "unit": limit.unit.value,
            "amount": limit.amount,
            "periods": [
                {"start": start, "end": end, "used": round(used, DECIMALS)}
                for (team, unit, start, end), used in sorted(budgets.spent.items())
                if (team, unit) == (limit.team, limit.unit) and used
            ],
        }
        for limit in budgets.limits
    ]


def _delays(jobs: pl.DataFrame) -> dict[str, Any]:
    delays = jobs["delay"].sort()
    return {
        "mean_delay": delays.mean(),
        "p99_delay": delays[math.ceil(0.99 * len(delays)) - 1] if len(delays) else None,
        "max_delay": delays.max(),
        "large_job_mean_delay": jobs.filter(pl.col("gpus") >= LARGE_JOB_GPUS)["delay"].mean(),
    }


def _recorded(replayed: pl.DataFrame) -> dict[str, Any] | None:
    """How long the jobs that were replayed waited in reality, if the trace says, and how close the replay came."""
    jobs = replayed.filter(pl.col("state") == "finished").drop_nulls("recorded_delay")
    if jobs.is_empty():
        return None
    recorded = _delays(jobs.with_columns(delay="recorded_delay"))
    mean = _delays(jobs)["mean_delay"]
    correlation = jobs.select(pl.corr("recorded_delay", "delay", method="spearman").fill_nan(None).round(6)).item()
    closeness = {"replayed_mean_delay": mean, "gap": mean - recorded["mean_delay"], "rank_correlation": correlation}
    return {"jobs": len(jobs), **recorded, **closeness}


def _profiles_for(jobs: pl.DataFrame, options: Options, speeds: Speeds | None) -> dict[str, Workload]:
    """A job's profile may be in either file. A table of nothing but default ratios is for any profile."""
    known = read_profiles(options.profiles) if options.profiles else {}
    files = {"--profiles": list(known), "--speeds": list(filter(None, speeds.profiles if speeds else ()))}
    names = [name for each in files.values() for name in each]
    if names and len(unknown := jobs.filter(~pl.col("profile").is_in([*names, ""]))):
        job, name = unknown.select("job_id", "profile").row(0)
        lacking = [option for option, each in files.items() if each]
        lacks = f"{' and '.join(lacking)} lack{'s' if len(lacking) == 1 else ''}"
        raise InputError(f"Job {job} has the profile '{name}', which {lacks}. {suggest(name, names)}")
    return known

"""Replay a Slurm site with its rules as they are and as they would be, and see who gains and who loses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import polars as pl

from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet.slurm_changes import with_change
from gpufleet.formats.run import VERSION, Summary
from gpufleet.formats.trace import Trace
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.fleet import Fleet
from gpufleet.replay.driver import Progress
from gpufleet.report.reality import UNPROVEN, gap_of
from gpufleet.study.inputs import FleetLike, Settings, TraceLike, as_fleet, as_recipes, as_trace
from gpufleet.study.repeats import interval, interval_rank, repetitions
from gpufleet.study.runner import open_runner
from gpufleet.study.runner.replays import Placed, ReplayCase, replayed, run_of

GROUPS = {"account": "team", "user": "user", "qos": "qos", "partition": "partition"}
"""What the result is broken down by, and the column of `jobs.csv` that holds it."""

_ALL = pl.lit("")


def what_if(
    trace: TraceLike,
    fleet: FleetLike,
    changes: Mapping[str, object] | None = None,
    policy: PathLike = "slurm",
    *,
    new_fleet: FleetLike | None = None,
    cluster: str = "",
    repeats: int = 5,
    settings: Settings | None = None,
    workers: int | None = None,
    dask: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Compare `fleet` with what `changes` make of it, or of `new_fleet`. `cluster` says whose rules they change.

    `changes` is such as `{"qos.capped.MaxTRESPerUser": "gres/gpu=16", "PriorityWeightAge": 5000}`. Both sides are
    replayed `repeats` times with the same jitter, and each change in delay is the median over those pairs.
    """
    repeated, (recipe,) = repetitions(options, repeats), as_recipes([policy], settings)
    texts = {key: "" if value is None else str(value) for key, value in (changes or {}).items()}
    if not texts and new_fleet is None:
        raise InputError(
            "Nothing would change. Give --change KEY=VALUE, such as PriorityWeightAge=5000, or --new-fleet."
        )
    before = as_fleet(fleet)
    after = _changed(before if new_fleet is None else as_fleet(new_fleet), texts, cluster)
    jobs = as_trace(trace)

    cases = [ReplayCase(each, recipe, how) for how in repeated for each in (before, after)]
    cases.append(ReplayCase(before, recipe, repeated[0].model_copy(update={"jitter": 0.0})))
    with open_runner(jobs, workers, dask) as runner:
        *runs, (as_is, _) = (run for _, run in sorted(replayed(runner, _outcome, jobs, cases, progress)))
    pairs = [_paired(old, new) for (_, old), (_, new) in zip(runs[::2], runs[1::2], strict=True)]
    (total,) = _effects(pairs, _ALL)
    is_by_delay = total["verdict"] in ("gains", "loses") and not (total["newly_rejected"] or total["newly_admitted"])
    if is_by_delay and abs(total["change"]) < gap_of([as_is]):
        total["verdict"] = UNPROVEN
    same = ["The rules are the same after the change as before."] if after == before else []
    return {
        "version": VERSION,
        "policy": recipe.name,
        "clairvoyant": as_is["clairvoyant"],
        "changes": texts,
        "repeats": repeats,
        "jitter": repeated[0].jitter,
        "confidence": interval_rank(repeats)[1],
        "recorded": as_is["recorded"],
        "total": total,
        **{f"by_{group}": _effects(pairs, pl.col(column)) for group, column in GROUPS.items()},
        "warnings": list(dict.fromkeys([*same, *as_is["warnings"], *runs[1][0]["warnings"]])),
    }


def _changed(fleet: Fleet, changes: Mapping[str, str], name: str) -> Fleet:
    if not changes:
        return fleet
    sites = {each.name: each for each in fleet.clusters if each.slurm}
    if not sites:
        raise InputError("The fleet has no Slurm rules to change. Make it with `import-fleet slurm.conf QOS ASSOC`.")
    if name not in sites and (name or len(sites) > 1):
        raise InputError(f"Say with --cluster whose rules to change. {suggest(name, sites)}")
    cluster = sites[name or next(iter(sites))]
    for key, value in changes.items():
        cluster = with_change(cluster, key, value)
    return replace(fleet, clusters=tuple(cluster if each.name == cluster.name else each for each in fleet.clusters))


def _outcome(trace: Trace, placed: Placed, progress: Progress | None = None) -> tuple[Summary, pl.DataFrame]:
    run = run_of(trace, placed, progress)
    ran = run.jobs.filter(pl.col("state") != "skipped")
    delay = pl.when(pl.col("state") == "finished").then("delay")
    return run.summary, ran.select("job_id", pl.col(*GROUPS.values()).fill_null(""), delay=delay)


def _paired(before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    """A job that was rejected has no delay."""
    return before.rename({"delay": "before"}).join(after.select("job_id", after="delay"), "job_id")


def _effects(pairs: Sequence[pl.DataFrame], name: pl.Expr) -> list[dict[str, Any]]:
    """Delays are over the jobs that run on both sides, so that rejecting a slow job is no gain. The best come first."""
    before, after = pl.col("before"), pl.col("after")
    both = before.is_not_null() & after.is_not_null()
    figures = {
        "jobs": pl.len(),
        "newly_rejected": (before.is_not_null() & after.is_null()).sum(),
        "newly_admitted": (before.is_null() & after.is_not_null()).sum(),
        "before": before.filter(both).sort().mean(),
        "after": after.filter(both).sort().mean(),
    }
    by_name: dict[str, list[dict[str, Any]]] = {}
    for pair in pairs:
        for row in pair.with_columns(name=name).group_by("name").agg(**figures).iter_rows(named=True):
            by_name.setdefault(row["name"], []).append(row)
    effects = [_effect(repeats) for repeats in by_name.values()] or [_effect([dict.fromkeys(["name", *figures])])]
    return sorted(effects, key=lambda row: (row["newly_rejected"], row["change"] or 0.0, row["name"]))


def _effect(repeats: list[dict[str, Any]]) -> dict[str, Any]:
    first = repeats[0]
    changes = [each["after"] - each["before"] for each in repeats if each["before"] is not None]
    low, high = interval(changes) if changes else (0.0, 0.0)
    if first["newly_rejected"]:
        verdict = "loses"
    elif low == high == 0:
        verdict = "gains" if first["newly_admitted"] else "same"
    else:
        verdict = "unclear" if len(changes) < 2 or low <= 0 <= high else "gains" if high < 0 else "loses"
    return {key: first[key] for key in ("name", "jobs", "newly_rejected", "newly_admitted")} | {
        "mean_delay_before": median(each["before"] for each in repeats) if changes else None,
        "mean_delay_after": median(each["after"] for each in repeats) if changes else None,
        "change": median(changes) if changes else None,
        "interval": [low, high] if changes else None,
        "verdict": verdict,
    }

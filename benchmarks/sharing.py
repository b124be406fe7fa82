"""Sharing GPUs across a fleet: public traces, with measured curves attached to their jobs of one GPU."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import gpufleet
from benchmarks.data import submit_repeats
from benchmarks.output import span, table, target
from gpufleet.formats.chip.profiles import read_profiles

COMPRESSIONS = {"low": 0.5, "high": 1.1}
AUTO = {"`auto`, not sharing": ("auto", {"split": "none"}), "`auto`": ("auto", {})}
PHILLY_JOBS = 20_000


def curves_in(data):
    return data.folder / "gpu-curves" / "miso-a100-training.csv"


def with_profiles(data, folder, seed=0, trace="venus", last=None):
    """Each job of one GPU gets one of the measured workloads, at random."""
    jobs, names = data.trace(trace).jobs, pl.Series(list(read_profiles(curves_in(data))))
    if last:
        jobs = jobs.sort("submit_time", maintain_order=True).tail(last)
    drawn = names.gather(np.random.default_rng(seed).integers(len(names), size=len(jobs)))
    amounts = pl.col("gpus", "cpus") // 1000
    home = pl.when(pl.col("cluster") == "").then("stem").otherwise("cluster").alias("cluster")
    kept = jobs.select("job_id", "submit_time", "duration", "user", "team", "name", home, amounts)
    path = Path(folder, "profiled.csv")
    kept.with_columns(profile=pl.when(pl.col("gpus") == 1).then(drawn)).write_csv(path)
    return path


def venus(data, pool):
    policies = {**{f"`{name}`": (name, {}) for name in ("fifo", "time-slice", "even-split", "max-sm")}, **AUTO}
    with TemporaryDirectory() as scratch:
        found = _replay(data, pool, with_profiles(data, scratch), "venus", policies, COMPRESSIONS.values())
    load = gpufleet.inspect(data.trace("venus"), data.fleet("venus"))["total"]["load"]
    _report("Venus", [f"Load {load * x:.2f}" for x in COMPRESSIONS.values()], found)


def philly(data, pool):
    """No setting of sharing was chosen on this trace."""
    with TemporaryDirectory() as scratch:
        found = _replay(data, pool, with_profiles(data, scratch, 0, "philly", PHILLY_JOBS), "philly", AUTO, [1.0])
    _report("Philly", [f"Its last {PHILLY_JOBS:,} jobs"], found)


def _replay(data, pool, trace, fleet, policies, compressions):
    how = {"fleet": fleet, "routing": "home", "profiles": curves_in(data)}
    pending = {
        label: [submit_repeats(pool, data, trace, name, settings=changed, compress=x, **how) for x in compressions]
        for label, (name, changed) in policies.items()
    }
    return {label: [medians() for medians in row] for label, row in pending.items()}


def _report(name, cases, found):
    def cell(each):
        return f"{each['mean_delay']:,.0f} ({span(each['range'])}) / {each['mean_slowdown']:,.0f}"

    rows = [[label, *map(cell, row)] for label, row in found.items()]
    table(f"{name} at home: mean delay (its range) / slowdown, in seconds", ["Policy", *cases], rows)
    for case, mine, alone in zip(cases, found["`auto`"], found["`auto`, not sharing"], strict=True):
        spread = max(most - least for least, most in (mine["range"], alone["range"]))
        target(
            f"{name}, {case}: range of the mean delay, against what sharing saves",
            spread,
            "<",
            alone["mean_delay"] - mine["mean_delay"],
        )
        target(
            f"{name}, {case}: mean completion time, against that without sharing",
            mine["mean_jct"],
            "<",
            alone["mean_jct"],
        )

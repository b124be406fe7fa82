"""Sharing GPUs across a fleet: Venus, with measured curves attached to its jobs of one GPU."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import gpufleet
from benchmarks.data import submit_repeats
from benchmarks.output import table, target
from gpufleet.formats.chip.profiles import read_profiles

COMPRESSIONS = {"low": 0.5, "high": 1.1}


def curves_in(data):
    return data.folder / "gpu-curves" / "miso-a100-training.csv"


def with_profiles(data, folder, seed=0):
    """Each job of one GPU gets one of the measured workloads, at random."""
    jobs, names = data.trace("venus").jobs, pl.Series(list(read_profiles(curves_in(data))))
    drawn = names.gather(np.random.default_rng(seed).integers(len(names), size=len(jobs)))
    amounts = pl.col("gpus", "cpus") // 1000
    kept = jobs.select("job_id", "submit_time", "duration", "user", "team", "name", "cluster", amounts)
    path = Path(folder, "profiled.csv")
    kept.with_columns(profile=pl.when(pl.col("gpus") == 1).then(drawn)).write_csv(path)
    return path


def venus(data, pool):
    policies = {
        **{f"`{name}`": (name, {}) for name in ("fifo", "time-slice", "even-split", "max-sm")},
        "`auto`, not sharing": ("auto", {"split": "none"}),
        "`auto`": ("auto", {}),
    }
    with TemporaryDirectory() as scratch:
        trace, how = with_profiles(data, scratch), {"fleet": "venus", "routing": "home", "profiles": curves_in(data)}
        pending = {
            label: [
                submit_repeats(pool, data, trace, name, settings=changed, compress=x, **how)
                for x in COMPRESSIONS.values()
            ]
            for label, (name, changed) in policies.items()
        }
        found = {label: [medians() for medians in row] for label, row in pending.items()}
    load = gpufleet.inspect(data.trace("venus"), data.fleet("venus"))["total"]["load"]
    table(
        "Venus at home: mean completion / queueing / slowdown, in seconds",
        ["Policy", *(f"Load {load * x:.2f}" for x in COMPRESSIONS.values())],
        [
            [
                label,
                *(" / ".join(f"{each[k]:,.0f}" for k in ("mean_jct", "mean_wait", "mean_slowdown")) for each in row),
            ]
            for label, row in found.items()
        ],
    )
    for name, mine, alone in zip(COMPRESSIONS, found["`auto`"], found["`auto`, not sharing"], strict=True):
        target(
            f"auto sharing against not, {name} load",
            mine["mean_jct"],
            "<=" if name == "low" else "<",
            alone["mean_jct"],
        )

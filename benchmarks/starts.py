"""How well the range that a job is given on submission holds its start."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import gpufleet
from benchmarks.output import table, target
from gpufleet.model.units import MINUTE
from gpufleet.replay.rewind import Rewind

# Trace, policy, routing and checkpoints. The settings of the ranges were chosen on cases like those after Venus.
_JUDGED = [("venus", "auto", "home", stops) for stops in ("periodic", "none")]
_OTHERS = [
    *(("venus", "auto", "any", stops) for stops in ("periodic", "none")),
    ("venus", "fifo", "home", "none"),
    ("itp", "auto", "home", "none"),
    ("philly", "auto", "home", "none"),
    *(("generated", "auto", "any", stops) for stops in ("periodic", "none")),
]
_MOST_ASKED = 4000  # of the jobs that waited, in the cases that have no target
_FIRST = 100


def ranges(data, pool):
    cases = [*_JUDGED, *_OTHERS]
    found = dict(zip(cases, pool.map(measure, [data] * len(cases), cases), strict=True))
    header = [
        "Trace",
        "Policy",
        "Routing",
        "Checkpoints",
        "Jobs",
        "Inside",
        "Before",
        "After",
        f"Inside, of the first {_FIRST}",
    ]
    header += ["Median range, s", "One range for all, s", "Median factor off"]
    table("Expected starts of the jobs that waited over a minute", header, [row(*each) for each in found.items()])
    for case in _JUDGED:
        name, figures = f"Venus, checkpoints {case[-1]}", found[case]
        target(f"{name}, share inside the range", figures["inside"], ">=", 0.75)
        target(f"{name}, share inside the range", figures["inside"], "<=", 0.95)
        target(f"{name}, median range against one for all, in seconds", figures["width"], "<", figures["one_range"])


def row(case, figures):
    shares = [f"{figures[key]:.0%}" for key in ("inside", "before", "after", "first")]
    return [*case, figures["jobs"], *shares, figures["width"], figures["one_range"], f"{figures['factor']:.1f}"]


def measure(data, case):
    run = _replayed(data, *case)
    waited = run.jobs.filter(pl.col("start_time") - pl.col("submit_time") > MINUTE).sort("submit_time")
    asked = waited if case in _JUDGED else waited.gather_every(len(waited) // _MOST_ASKED + 1)
    rewind, given = Rewind(run), []
    for job, time in asked.select("job_id", "submit_time").iter_rows():
        rewind.advance(time)
        given.append(np.subtract(rewind.starts.ranges([job], time)[job], time))
    (earliest, likeliest, latest), waits = np.array(given).T, (asked["start_time"] - asked["submit_time"]).to_numpy()
    inside = (earliest <= waits) & (waits <= latest)
    return {
        "jobs": len(waits),
        "inside": inside.mean(),
        "before": np.mean(waits < earliest),
        "after": np.mean(waits > latest),
        "first": inside[:_FIRST].mean(),
        "width": np.median(latest - earliest),
        "one_range": np.ptp(np.quantile(waits, [0.1, 0.9])),
        "factor": np.exp(np.median(np.abs(np.log(np.maximum(likeliest, 1) / waits)))),
    }


def _replayed(data, name, policy, routing, stops):
    options = {"routing": routing, "checkpointable": stops}
    if name != "generated":
        return gpufleet.simulate(data.trace(name), data.fleet(name), policy, **options)
    with TemporaryDirectory() as scratch:
        gpufleet.generate(trace := Path(scratch, "jobs.csv"), jobs=5000, gpus=256, load=0.95, seed=1)
        return gpufleet.simulate(trace, "32x8", policy, **options)

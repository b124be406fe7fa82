"""`auto` on many small workloads, in two parts: one to choose its settings on, and one to judge them by.

Each busy cluster of the public traces, and each whole trace, is cut in two by time. A half is replayed as it is and
with its durations cut short, on a pool of four nodes or more, at a load from 0.6 to 1.1. Synthetic workloads add the
very wide jobs of a supercomputer. Jobs have only a submission time, a duration and GPUs.
"""

import math
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import polars as pl

import gpufleet
from benchmarks.output import table, target
from gpufleet.model.units import HOUR
from gpufleet.study.repeats import REPEAT_JITTER

PARTS = ("tuning", "held out")
_POLICIES = ("greedy", "easy", "auto")
_FIGURES = {"mean_delay": "Mean", "large_job_mean_delay": "32+ GPUs", "max_delay": "Worst"}
_NEGLIGIBLE = 20  # seconds that are added to both delays of a ratio, so that two tiny ones count as level
_COLUMNS = {
    "venus": ("submit_time", "gpu_num", "vc"),
    "itp": ("submission_time", "num_gpu", "file"),
    "philly": ("timestamp", "num_gpus", "cluster"),
}


def judge(part, data, pool):
    chance = np.random.default_rng(1)
    cases = [case[1:] for case in (*_cut_traces(data, chance), *_wide_jobs(chance)) if case[0] == part]
    found = list(pool.map(_replay, *zip(*cases, strict=True)))
    rows = []
    for baseline in _POLICIES[:-1]:
        for key, name in _FIGURES.items():
            pairs = [(each["auto"][key], each[baseline][key]) for each in found if each[baseline][key] is not None]
            ratios = [(ours + _NEGLIGIBLE) / (theirs + _NEGLIGIBLE) for ours, theirs in pairs]
            counts = sum(ratio < 0.99 for ratio in ratios), sum(ratio > 1.01 for ratio in ratios)
            rows.append([f"`{baseline}`", name, f"{geometric_mean(ratios):.2f}", len(ratios), *counts])
            rows[-1] += f"{min(ratios):.2f}", f"{max(ratios):.2f}"
            if key != "max_delay":
                target(f"auto over {baseline}, {part}, {key}", geometric_mean(ratios), "<", 1)
    header = ["Against", "Delay", "Geometric mean", "Workloads", "Better", "Worse", "Lowest ratio", "Highest ratio"]
    table(f"auto's delay over a baseline's, {part}", header, rows)
    costs = [each["auto"]["replay_cpu_seconds"] / each["greedy"]["replay_cpu_seconds"] for each in found]
    print(f"`auto` takes {geometric_mean(costs):.1f} times `greedy`'s CPU time, and at most {max(costs):.0f} times.")


tuning, held_out = (partial(judge, part) for part in PARTS)


def _replay(jobs, nodes):
    with tempfile.TemporaryDirectory() as folder:
        jobs.write_csv(Path(folder, "jobs.csv"))
        trace = gpufleet.read_trace(Path(folder, "jobs.csv"))
    return {name: gpufleet.simulate(trace, f"{nodes}x8", name, jitter=REPEAT_JITTER).summary for name in _POLICIES}


def _cut_traces(data, chance):
    for name in _COLUMNS:
        whole = _read(data, name)
        busy = {key: jobs for (key,), jobs in whole.group_by("cluster") if len(jobs) > 1400}
        for key, jobs in sorted({**busy, "all": whole}.items()):
            middle, most = len(jobs) // 2, 9000 if key == "all" else 5000
            for part, half in zip(PARTS, (jobs[:middle][:most], jobs[middle:][:most]), strict=True):
                for short in (False, True) if (half["gpus"] >= 8).sum() >= 20 else ():
                    longest = chance.choice([3, 12]) * HOUR if short else math.inf
                    cut = half.with_columns(pl.col("duration").clip(upper_bound=longest)).drop("cluster")
                    load = chance.choice([0.6, 0.75, 0.9, 1.1])
                    nodes = max(4, math.ceil(cut["gpus"].max() / 8), round(_mean_gpus(cut) / 8 / load))
                    yield part, _at_load(cut, nodes, load), nodes


def _read(data, name):
    submit_time, gpus, cluster = _COLUMNS[name]
    files = [pl.read_csv(path, infer_schema=False).with_columns(file=pl.lit(path.stem)) for path in data.paths(name)]
    time = pl.col(submit_time).str.to_datetime().dt.epoch("s") if name == "philly" else pl.col(submit_time)
    numbers = {"submit_time": time, "duration": pl.col("duration"), "gpus": pl.col(gpus)}
    jobs = pl.concat(files).select(**{key: each.cast(pl.Float64) for key, each in numbers.items()}, cluster=cluster)
    return jobs.drop_nulls().sort("submit_time", maintain_order=True)


def _wide_jobs(chance):
    """Users submit batches of like jobs, of one GPU up to the whole pool."""
    for part in PARTS:
        for _ in range(14):
            nodes, load = int(chance.choice([4, 8, 24, 24, 64, 128])), chance.choice([0.6, 0.7, 0.8, 0.9])
            longest, small = chance.choice([3, 12, 12, 24, 72]) * HOUR, chance.choice([0.1, 0.4, 0.7])
            sizes = 8 * 2 ** np.arange(int(math.log2(nodes)) + 1)
            odds = chance.choice([0.5, 0.65, 0.8]) ** np.arange(len(sizes))
            rows, now = [], 0.0
            while len(rows) < 4000:
                now += chance.exponential(1)
                is_small = chance.random() < small
                gpus = int(chance.choice([1, 1, 1, 2, 4]) if is_small else chance.choice(sizes, p=odds / odds.sum()))
                rows += _batch(chance, now, gpus, longest)
            jobs = pl.DataFrame(rows, ["submit_time", "duration", "gpus"], orient="row", infer_schema_length=None)
            yield part, _at_load(jobs.filter(pl.col("submit_time") <= now), nodes, load), nodes


def _batch(chance, now, gpus, longest):
    typical = math.exp(chance.normal(7, 2))
    gap, spread = chance.choice([0.002, 0.3, 3]), chance.choice([0.1, 0.7, 1.5])
    for _ in range(min(int(chance.pareto(1.3)) + 1, 60 if gpus <= 16 else 10)):
        yield now, max(5.0, min(longest, typical * math.exp(chance.normal(0, spread)))), gpus
        now += chance.exponential(gap)


def _mean_gpus(jobs):
    return (jobs["duration"] * jobs["gpus"]).sum() / (jobs["submit_time"].max() - jobs["submit_time"].min())


def _at_load(jobs, nodes, load):
    since_first = pl.col("submit_time") - pl.col("submit_time").min()
    return jobs.with_columns(since_first * _mean_gpus(jobs) / (8 * nodes * load))

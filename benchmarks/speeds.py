"""GPUs of different speeds: Gavel's experiment, on its three traces and on others made by its recipe."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import gpufleet
from benchmarks.data import resumed
from benchmarks.output import table, target
from gpufleet.model.units import HOUR, MINUTE

# Mean completion times in hours: Gavel's own, and the best that was published without sharing.
PUBLISHED = {"single-4.0": (16.82, None), "single-5.6": (28.96, 25.32), "multi-2.6": (36.44, 33.90)}
OTHER_SEEDS = (101, 102, 103)  # 101 shaped the design; no setting was chosen on the others
MEASURED = 4000, 4999

POLICIES = {
    "gavel": ("gavel", {"checkpointable": "all", "restart_cost": 0}),
    "auto": ("auto", {"checkpointable": "all"}),
    "auto, no stops": ("auto", {"checkpointable": "none"}),
    "greedy on the fastest free type, no stops": ("gavel", {"checkpointable": "none"}),
}


def speeds_in(data):
    return data.folder / "gavel" / "speeds.csv"


def generated(data, name, seed, folder, jobs=8000):
    """Poisson arrivals. A job lasts 10^U(1.5, 3) minutes on a V100, or one time in five 10^U(3, 4)."""
    random, (kind, rate) = np.random.default_rng(seed), name.split("-")
    gpus = random.choice([1, 2, 4, 8], jobs, p=[0.7, 0.1, 0.15, 0.05]) if kind == "multi" else np.ones(jobs, int)
    powers = np.where(random.random(jobs) < 0.2, random.uniform(3, 4, jobs), random.uniform(1.5, 3, jobs))
    speeds = pl.read_csv(speeds_in(data))
    profiles = {count: sorted(set(speeds.filter(gpus=count)["profile"])) for count in set(gpus.tolist())}
    columns = {
        "job_id": range(jobs),
        "submit_time": random.exponential(HOUR / float(rate), jobs).cumsum().round(),
        "duration": (MINUTE * 10**powers).round(),
        "gpus": gpus,
        "profile": [str(random.choice(profiles[count])) for count in gpus.tolist()],
        "ran_on": "V100",
    }
    path = Path(folder, f"{name}-seed-{seed}.csv")
    pl.DataFrame(columns).write_csv(path)
    return path


def figures(data, trace, label):
    return resumed(data.kept, f"speeds.{trace.stem}.{label}", lambda: _replay(data, trace, label))


def _replay(data, trace, label):
    """The ratio is of a job's completion time to its time alone on its fastest type."""
    policy, options = POLICIES[label]
    run = gpufleet.simulate(trace, data.fleet("gavel"), policy, speeds=speeds_in(data), **options)
    on_v100 = pl.col("throughput").filter(pl.col("gpu_type") == "V100").first()
    fastest = run.throughputs.group_by("profile", pl.col("gpus").cast(float)).agg(best=pl.max("throughput") / on_v100)
    jobs = run.jobs.join(fastest, ["profile", "gpus"]).with_columns(jct=pl.col("end_time") - pl.col("submit_time"))
    jobs = jobs.with_columns(ratio=pl.col("jct") / pl.col("duration") * pl.col("best"))
    measured = jobs.filter(pl.col("job_id").cast(int).is_between(*MEASURED))
    return {
        "hours": measured["jct"].mean() / HOUR,
        "worst": measured["ratio"].max(),
        "worst_of_all": jobs["ratio"].max(),
        "longest_wait": (jobs["start_time"] - jobs["submit_time"]).max() / HOUR,
        "restarts": jobs["restarts"].mean(),
        "cpu": run.summary["replay_cpu_seconds"],
    }


def _compared(data, pool, title, traces, labels):
    pending = {(each.stem, label): pool.submit(figures, data, each, label) for each in traces for label in labels}
    found = {case: each.result() for case, each in pending.items()}
    header = ["Trace", "Policy", "Mean completion, h", "Worst ratio", "The same, of all jobs", "Longest first wait, h"]
    formats = {"hours": ".2f", "worst": ".1f", "worst_of_all": ".1f", "longest_wait": ".1f", "restarts": ".1f"}
    rows = [[*case, *(format(each[k], how) for k, how in formats.items()), each["cpu"]] for case, each in found.items()]
    table(title, [*header, "Restarts a job", "CPU seconds"], rows)
    return found


def _check_fairness(found, name):
    for key in ("worst", "worst_of_all"):
        target(f"{name}: auto's {key} ratio against gavel's", found[name, "auto"][key], "<=", found[name, "gavel"][key])


def published(data, pool):
    traces = [data.folder / "gavel" / f"{name}.csv" for name in PUBLISHED]
    found = _compared(data, pool, "Gavel's experiment", traces, ["gavel", "auto"])
    for name, (hours, best) in PUBLISHED.items():
        target(
            f"{name}: gavel's distance from the published", abs(found[name, "gavel"]["hours"] / hours - 1), "<=", 0.1
        )
        target(f"{name}: auto against the best published", found[name, "auto"]["hours"], "<", best or hours)
        _check_fairness(found, name)


def other_seeds(data, pool):
    with TemporaryDirectory() as scratch:
        traces = [generated(data, name, seed, scratch) for name in ("single-5.6", "multi-2.6") for seed in OTHER_SEEDS]
        found = _compared(data, pool, "Other seeds", traces, ["gavel", "auto"])
    for name in (trace.stem for trace in traces):
        target(f"{name}: auto against gavel", found[name, "auto"]["hours"], "<", found[name, "gavel"]["hours"])
        _check_fairness(found, name)


def no_stops(data, pool):
    traces, labels = [data.folder / "gavel" / f"{name}.csv" for name in PUBLISHED], list(POLICIES)[2:]
    found = _compared(data, pool, "When no job can be stopped", traces, labels)
    for name in PUBLISHED:
        target(f"{name}: auto against greedy", found[name, labels[0]]["hours"], "<", found[name, labels[1]]["hours"])

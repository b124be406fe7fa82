"""The loads that cost a scheduler most: an overloaded fleet, many teams and shapes, and wide jobs on small nodes."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.output import target
from benchmarks.timing import median_seconds, replay_seconds, seconds_table, yardstick_seconds
from gpufleet.model.units import DAY, HOUR

FOUR_NODES = "clusters: [{name: lab, nodes: [{count: 4, gpus: 8, cpus: 96}]}]"
SMALL_NODES = 4360


def overload(data, pool):
    with TemporaryDirectory() as scratch:
        trace = _written(first_of_venus(data), scratch, "jobs")
        stops = "--checkpointable", "all"
        found = median_seconds(
            {
                "On 135 nodes": lambda: replay_seconds([trace], data.fleet("venus-pool"), *stops),
                "On 60 nodes, compressed by 1.5": lambda: replay_seconds([trace], "60x8", *stops, "--compress", 1.5),
            }
        )
    calm, overloaded = found.values()
    seconds_table("auto with checkpoints, the first 6,000 jobs of Venus", found, yardstick_seconds(data))
    target("CPU time of the overloaded fleet ÷ that of the calm one", overloaded / calm, "<=", 5)


def teams(data, pool):
    with TemporaryDirectory() as scratch:
        (fleet := Path(scratch, "fleet.yaml")).write_text(FOUR_NODES)
        few, many = (_written(burst(jobs), scratch, jobs) for jobs in (100, 1000))
        fair = "--set", "share=recent-use"
        found = median_seconds(
            {
                "100 jobs of 25 teams": lambda: replay_seconds([few], fleet, *fair),
                "1,000 jobs of 250 teams": lambda: replay_seconds([many], fleet, *fair),
            }
        )
    small, large = found.values()
    seconds_table(
        "auto with fair share on four nodes, each job with its own CPU request", found, yardstick_seconds(data)
    )
    target("Ten times the teams and shapes, ratio of CPU times", large / small, "<=", 25)


def small_nodes(data, pool):
    with TemporaryDirectory() as scratch:
        trace, fleet = _written(wide_jobs(), scratch, "jobs"), f"{SMALL_NODES}x1"
        found = {
            "`fifo`": replay_seconds([trace], fleet, "--policy", "fifo"),
            "`easy`": replay_seconds([trace], fleet, "--policy", "easy"),
            "`auto`": replay_seconds([trace], fleet),
            "`auto`, checkpoints": replay_seconds([trace], fleet, "--checkpointable", "all"),
        }
    seconds_table(f"Wide jobs on {SMALL_NODES:,} nodes of one GPU", found, yardstick_seconds(data))
    target("Wide jobs on small nodes, CPU-seconds of the slowest", max(found.values()), "<", 180)


def first_of_venus(data):
    return pl.read_csv(data.paths("venus")[0]).sort("submit_time", maintain_order=True).head(6000)


def burst(jobs):
    """All within a minute, four for each team. No two ask for the same CPUs."""
    chance = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "submit_time": np.sort(chance.uniform(0, 60, jobs)).round(),
            "duration": np.ceil(chance.lognormal(math.log(1800), 1, jobs)),
            "gpus": chance.choice([1, 1, 1, 2, 4, 8], jobs),
            "cpus": 1 + chance.choice(12_000, jobs, replace=False) / 1000,
            "team": [f"team-{number % (jobs // 4)}" for number in range(jobs)],
        }
    )


def wide_jobs(jobs=3000):
    """Like a supercomputer's log, at a load of 0.9: tests on a few nodes, and runs on 128 or more for up to a day."""
    chance, users = np.random.default_rng(0), 200
    usual = chance.choice([4, 128, 256, 512, 1024, 2048, 4096], users, p=[0.35, 0.35, 0.13, 0.08, 0.05, 0.03, 0.01])
    user = chance.choice(users, jobs)
    odd = chance.random(jobs) < 0.3
    nodes = np.ceil(usual[user] * np.where(odd, chance.uniform(0.25, 1.06, jobs), 1)).astype(int)
    limit = np.where(usual < 128, HOUR, chance.choice([HOUR, 3 * HOUR, 6 * HOUR, DAY], users))[user]
    duration = np.ceil(limit * chance.beta(0.6, 0.6, jobs))
    span = nodes @ duration / SMALL_NODES / 0.9
    times = np.sort(chance.uniform(0, span, jobs)).round()
    columns = {"submit_time": times, "duration": duration, "gpus": nodes, "time_limit": limit}
    return pl.DataFrame(columns | {"user": [f"user-{each}" for each in user]})


def _written(jobs, folder, name):
    jobs.write_csv(path := Path(folder, f"{name}.csv"))
    return path

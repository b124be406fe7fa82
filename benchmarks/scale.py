"""`auto` on generated workloads far larger than any public trace."""

import json
import math
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import gpufleet
from benchmarks.output import table, target
from benchmarks.timing import yardstick_seconds
from gpufleet.model.cloud import Cloud
from gpufleet.model.events import FleetChanged, NodeAdded, Submitted
from gpufleet.model.fleet import Cluster, Fleet, Node
from gpufleet.policy import registry
from gpufleet.policy.presets import preset
from gpufleet.replay.options import Options
from gpufleet.replay.replay import replay
from gpufleet.replay.workload import arrange, jobs_of
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.snapshot import Snapshot

CLUSTERS, LOAD = 20, 0.9
_SECONDS = "replay_cpu_seconds"
_ONE_REPLAY = """
import json, sys
from benchmarks.memory import peak_megabytes
from benchmarks.scale import fleet_of, gpufleet
summary = gpufleet.simulate(sys.argv[1], fleet_of(int(sys.argv[2]))).summary
print(json.dumps(summary | {"peak": peak_megabytes() / 1024}))
"""


def fleet_of(gpus):
    sizes = [len(each) for each in np.array_split(range(gpus // 8), CLUSTERS)]
    return Fleet(
        tuple(
            Cluster(f"cluster-{number}", tuple(Node.uniform(f"n{index}", 8) for index in range(size)))
            for number, size in enumerate(sizes)
        )
    )


def _replayed(jobs, gpus, seed):
    """In a process of its own, for its peak memory."""
    with TemporaryDirectory() as scratch:
        trace = Path(scratch, "jobs.csv")
        gpufleet.generate(trace, jobs=jobs, gpus=gpus, load=LOAD, clusters=CLUSTERS, seed=seed)
        return json.loads(subprocess.check_output([sys.executable, "-c", _ONE_REPLAY, trace, str(gpus)]))


def _replay_all(sizes, data):
    """Each size is the jobs, the GPUs and the seed."""
    found, yardstick = {size: _replayed(*size) for size in sizes}, yardstick_seconds(data)
    rows = []
    for size, each in found.items():
        each["yardsticks"] = each[_SECONDS] / yardstick
        costs = f"{each[_SECONDS]:.1f}", each["yardsticks"], f"{each['peak']:.2f}"
        rows.append([*size, *costs, each["mean_delay"], each["restarts"]])
    header = ["Jobs", "GPUs", "Seed", "CPU seconds", "Yardsticks", "Peak GB", "Mean delay", "Restarts"]
    table(f"auto in {CLUSTERS} clusters at load {LOAD}; a yardstick took {yardstick:.3f} s", header, rows)
    return found


def _ten_times_the_jobs(found, jobs, gpus, seed):
    times = found[10 * jobs, gpus, seed][_SECONDS] / found[jobs, gpus, seed][_SECONDS]
    target(f"Ten times {jobs:,} jobs on {gpus:,} GPUs, seed {seed}, ratio of CPU times", times, "<=", 12)


def replays(data, pool, seeds=(0, 1, 2)):
    sizes = [(jobs, 4096, seed) for seed in seeds for jobs in (10_000, 100_000)]
    found = _replay_all([*sizes, (100_000, 40_960, seeds[0])], data)
    for seed in seeds:
        _ten_times_the_jobs(found, 10_000, 4096, seed)
    times = found[100_000, 40_960, seeds[0]][_SECONDS] / found[100_000, 4096, seeds[0]][_SECONDS]
    target("Ten times the nodes, ratio of CPU times", times, "<=", 2)


def million(data, pool, seed=0):
    found = _replay_all([(jobs, 100_000, seed) for jobs in (100_000, 1_000_000)], data)
    _ten_times_the_jobs(found, 100_000, 100_000, seed)
    largest = found[1_000_000, 100_000, seed]
    target("A million jobs on 100,000 GPUs, in yardsticks", largest["yardsticks"], "<=", 750)
    target("The same, in GB", largest["peak"], "<=", 1.5)


def passes(data, pool, waiting=10_000, wanted=20_000):
    """An overloaded fleet of 5,000 nodes. Passes are timed while at least 10,000 jobs wait."""
    seconds, step = [], Scheduler.step

    def timed(scheduler, now, events):
        queue = scheduler.queues.of_cluster(scheduler.state.ledger.nodes[0].cluster)
        backlog, began = sum(len(each.keys) for each in queue.classes), time.process_time()
        decisions = step(scheduler, now, events)
        if backlog >= waiting:
            seconds.append(time.process_time() - began)
        if len(seconds) == wanted:
            raise StopIteration
        return decisions

    with TemporaryDirectory() as scratch, patch.object(Scheduler, "step", timed), suppress(StopIteration):
        gpufleet.generate(trace := Path(scratch, "jobs.csv"), jobs=150_000, gpus=40_000, load=4, clusters=CLUSTERS)
        replay(gpufleet.read_trace(trace), fleet_of(40_000), preset("auto"), Options())
    median, p99, worst = 1000 * np.quantile(seconds, [0.5, 0.99, 1])
    table(
        "A pass of auto, in ms of CPU",
        ["Passes", "Median", "p99", "Worst"],
        [[len(seconds), *map("{:.2f}".format, (median, p99, worst))]],
    )
    target("A pass with 5,000 nodes and 10,000 waiting jobs, p99 in ms", p99, "<", 50)


def changes(data, pool, waiting=10_000):
    """Nodes join a busy fleet of 5,000, under `auto` with fair share and a cloud. The cloud is full, so jobs wait."""
    fleet = replace(fleet_of(40_000), clouds=(Cloud("cloud", 2.5, capacity=8),))
    scheduler = Scheduler(fleet, registry.build(registry.amend(preset("auto"), {"share": "recent-use"})))
    with TemporaryDirectory() as scratch:
        gpufleet.generate(trace := Path(scratch, "jobs.csv"), jobs=25_000, gpus=40_000, load=4, clusters=CLUSTERS)
        jobs = jobs_of(arrange(gpufleet.read_trace(trace), fleet, Options(checkpointable="none")))
    entries, now = scheduler.state.entries, 0.0
    while sum(entry.state is WAITING for entry in entries.values()) < waiting and (batch := list(islice(jobs, 1000))):
        scheduler.step(now := batch[-1].submit_time, map(Submitted, batch))

    learned, timings = scheduler.save(), {"Recording it": [], "That and the next pass": [], "A snapshot": []}
    for number in range(21):
        joins = FleetChanged([NodeAdded(f"cluster-{number % CLUSTERS}", Node.uniform(f"new{number}", 8))])
        began = time.process_time()
        scheduler.apply(now, [joins])
        applied = time.process_time()
        if not number:
            target("Learned state changed by adding a node (0 is no)", scheduler.save() != learned, "<=", 0)
            began = applied = math.nan
        scheduler.step(now)
        stepped = time.process_time()
        Snapshot(scheduler, now)
        seconds = applied - began, stepped - began, time.process_time() - stepped
        for times, each in zip(timings.values(), seconds, strict=True):
            times.append(1000 * each)
    rows = [[name, f"{np.nanmedian(times):.1f}", f"{np.nanmax(times):.1f}"] for name, times in timings.items()]
    table(f"A node joins 5,000 that have {len(entries):,} jobs, in ms of CPU", ["What", "Median", "Worst"], rows)
    target("Adding a node to 5,000, median in ms", np.nanmedian(timings["Recording it"]), "<", 10)

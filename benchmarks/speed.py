"""The CPU time of replays of the public traces, and of packing."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import gpufleet
from benchmarks.data import PUBLISHED_PACKING
from benchmarks.output import table, target
from benchmarks.timing import TURNS, median_seconds, reference_seconds, replay_seconds, seconds_of, seconds_table

_YARDSTICK = "`reference.py`, the yardstick"
_FIFO = "`fifo`, Venus as one cluster"
_ACCASIM = "AccaSim 1.1.3, the same FIFO"
_UNCOMPILED = sys.executable, "-E"  # ignores PYTHONPATH, by which `make bench` chooses the compiled build


def replays(data, pool):
    def ours(trace, fleet, *options, **how):
        return partial(replay_seconds, data.paths(trace), data.fleet(fleet), *options, **how)

    home, sending = ["--routing", "home"], ["--comm-share", "0.35", "--collective", "mix"]
    stops, no_stops = ["--checkpointable", "all"], ["--checkpointable", "none"]
    cases = {
        _YARDSTICK: (partial(reference_seconds, data), None),
        _FIFO: (ours("venus", "venus-pool", "--policy", "fifo"), 0.8),
        "`auto`, Venus as one cluster, checkpoints": (ours("venus", "venus-pool", *stops), 8),
        "The same, not compiled": (ours("venus", "venus-pool", *stops, python=_UNCOMPILED), None),
        "`auto`, Venus at home, no checkpoints": (ours("venus", "venus", *home, *no_stops), 20),
        "`auto`, Venus at home, checkpoints": (ours("venus", "venus", *home, *stops), 20),
        "`ecmp`, Venus on a fabric": (ours("venus", "venus-fabric", "--policy", "ecmp", *sending), 100),
    }
    found = median_seconds({name: measure for name, (measure, _) in cases.items()})
    yardstick = found[_YARDSTICK]
    if python := os.environ.get("ACCASIM_PYTHON"):
        found[_ACCASIM] = seconds_of(python, Path(__file__).with_name("accasim_fifo.py"), *data.paths("venus"))
    greedy = [*home, "--policy", "greedy"]
    theirs = found["`reference.py`, greedy, Philly at home"] = reference_seconds(data, "philly", "philly", *greedy)
    mine = found["`greedy`, Philly at home"] = ours("philly", "philly", *greedy)()

    seconds_table("Speed of replays", found, yardstick)
    if _ACCASIM in found:
        print(f"`fifo` is {found[_ACCASIM] / found[_FIFO]:.0f} times as fast as AccaSim.")
    for name, (_, most) in cases.items():
        if most:
            target(f"{name}, in yardsticks", found[name] / yardstick, "<=", most)
    target("greedy on Philly, times faster than reference.py", theirs / mine, ">=", 5)


def packing(data, pool):
    def rate(pods, policy, seed):
        found = data.pack(pods, policy, seed)
        return sum(found["pods"].values()) / found["pack_cpu_seconds"]

    rows = []
    for pods in PUBLISHED_PACKING:
        turns = [(rate(pods, "fgd", seed), rate(pods, "auto", seed)) for seed in range(TURNS)]
        rows.append([pods, *map(median, zip(*turns, strict=True))])
    table("Pods packed in a CPU-second", ["Pod list", "`fgd`", "`auto`"], rows)
    target("auto, pods a CPU-second on its slowest list", min(auto for *_, auto in rows), ">=", 7000)
    target("auto's CPU time ÷ fgd's, at worst", max(fgd / auto for _, fgd, auto in rows), "<=", 2)


def report_size(data, pool):
    with TemporaryDirectory() as scratch:
        trace, fleet = Path(scratch, "trace.csv"), Path(scratch, "fleet.yaml")
        gpufleet.generate(trace, jobs=1_000_000, gpus=40_000, load=0.8)
        fleet.write_text("clusters: [{name: big, nodes: [{count: 5000, gpus: 8}]}]")
        gpufleet.simulate(trace, fleet, "greedy", out=scratch)
        target("report of a million jobs, in MB", Path(scratch, "report.html").stat().st_size / 1e6, "<", 10)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "gpufleet", "demo", "--out", scratch], capture_output=True, check=True)
        target("demo, in seconds of wall time", time.perf_counter() - began, "<", 20)

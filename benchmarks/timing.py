"""CPU time of replays. Machines are noisy, so each is in a fresh process, and takes turns with its peers."""

import json
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.output import table

TURNS = 5


def seconds_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return json.loads(done.stdout)["replay_cpu_seconds"]


def replay_seconds(traces, fleet, *options, python=(sys.executable,)):
    with TemporaryDirectory() as out:
        command = *python, "-m", "gpufleet", "simulate", *traces, "--fleet", fleet
        return seconds_of(*command, *options, "--json", "--no-report", "--out", out)


def reference_seconds(data, trace="venus", fleet="venus-pool", *options):
    """With its defaults, one turn of the yardstick."""
    script = data.shared / "reference.py"
    return seconds_of(sys.executable, "-B", script, *data.paths(trace), "--fleet", data.fleet(fleet), *options)


def yardstick_seconds(data):
    return median(reference_seconds(data) for _ in range(TURNS))


def median_seconds(cases):
    """`cases` maps names to functions that each time one replay."""
    turns = [[measure() for measure in cases.values()] for _ in range(TURNS)]
    return dict(zip(cases, map(median, zip(*turns, strict=True)), strict=True))


def seconds_table(title, found, yardstick):
    rows = [[name, f"{spent:.2f}", f"{spent / yardstick:.1f}"] for name, spent in found.items()]
    table(f"{title}; a yardstick took {yardstick:.3f} s", ["Replay", "CPU seconds", "Yardsticks"], rows)

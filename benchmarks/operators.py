"""What an operator does first: read a large trace, and plan capacity."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import gpufleet
from benchmarks.data import submit_repeats
from benchmarks.output import table, target
from gpufleet.report.plan.sizes import sizes_table
from gpufleet.study.plan.resize import resized

GOAL = 600
_TIMED = """
import json, sys, time, polars
from gpufleet import read_trace
from benchmarks.memory import peak_megabytes as peak
read = read_trace if sys.argv[1] == "gpufleet" else polars.read_csv
read(sys.argv[3])
before, began = peak(), time.process_time()
read(sys.argv[2])
print(json.dumps([time.process_time() - began, peak() - before]))
"""


def reading(data, pool):
    """In fresh processes, after a tiny file has warmed each reader up."""
    with TemporaryDirectory() as scratch:
        paths = {rows: Path(scratch, f"{rows}.csv") for rows in (100, 100_000, 1_000_000)}
        for rows, path in paths.items():
            subprocess.run(
                [sys.executable, "-m", "gpufleet", "generate", f"--jobs={rows}", f"--out={path}"],
                capture_output=True,
                check=True,
            )
        cases = [(reader, rows) for rows in list(paths)[1:] for reader in ("Polars", "gpufleet")]
        turns = [
            [
                json.loads(subprocess.check_output([sys.executable, "-c", _TIMED, reader, paths[rows], paths[100]]))
                for reader, rows in cases
            ]
            for _ in range(5)
        ]
    found = {
        case: [*map(median, zip(*each, strict=True))]
        for case, each in zip(cases, zip(*turns, strict=True), strict=True)
    }
    rows = [
        [f"{reader}, {rows:,} rows", f"{seconds:.3f}", megabytes]
        for (reader, rows), (seconds, megabytes) in found.items()
    ]
    table("Reading a trace", ["Reader", "CPU seconds", "Peak memory added, MB"], rows)
    small, large = found["gpufleet", 100_000], found["gpufleet", 1_000_000]
    target("A million rows, CPU time ÷ that of Polars", large[0] / found["Polars", 1_000_000][0], "<=", 5)
    target("Ten times the rows, ratio of CPU times", large[0] / small[0], "<=", 12)
    target("Ten times the rows, ratio of memory", large[1] / small[1], "<=", 12)


def plan(data, pool):
    fleet = gpufleet.read_fleet(data.fleet("venus-pool"))
    found = gpufleet.plan(data.trace("venus"), fleet, {"mean_delay": GOAL}, out=data.kept and data.kept / "plan")
    header, *rows = sizes_table(found)
    table(f"The fewest nodes for a mean delay of {GOAL} s", header, rows)
    for each in found["sizes"]:
        direct = submit_repeats(pool, data, "venus", each["policy"], fleet=resized(fleet, each["nodes"]))
        target(f"{each['policy']} replayed on {each['nodes']} nodes, mean delay", direct()["mean_delay"], "<=", GOAL)

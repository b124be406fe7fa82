"""Writes a spread of replays into the working directory, for `.ci/check-installs` to compare between builds."""

import json
from itertools import cycle
from pathlib import Path

from golden.workloads import WORKLOADS, jobs_of

from gpufleet import simulate
from gpufleet.policy.presets import PRESETS

SPEEDS = "profile,gpu_type,throughput\nflat,A,3\nflat,B,2\nlinear,A,1\nlinear,B,1.7\nhuge,A,5\nhuge,B,1\n"
OPTIONS = {
    "periodic": {"checkpointable": "periodic", "checkpoint_interval": 700},
    "speeds": {"speeds": "speeds.csv", "ran_on": "A"},
    "overloaded": {"compress": 7.3, "jitter": 30, "checkpointable": "all"},
    "clairvoyant": {"clairvoyant": True},
}


def write(workload, policy, variant="plain"):
    options = WORKLOADS[workload][1] | OPTIONS.get(variant, {})
    out = f"{workload}-{policy}-{variant}"
    simulate(f"{workload}.jsonl", f"{workload}.yaml", policy, out=out, report=False, **options)


def main():
    Path("speeds.csv").write_text(SPEEDS)
    for workload, (fleet, _, scale) in WORKLOADS.items():
        Path(f"{workload}.yaml").write_text(json.dumps({"version": 1, **fleet}))
        Path(f"{workload}.jsonl").write_text("\n".join(map(json.dumps, jobs_of(workload, scale))))
        write(workload, "auto")
    for policy, workload in zip(PRESETS, cycle(WORKLOADS)):
        write(workload, policy, "overloaded")
        write("everything", policy)
    for variant in OPTIONS:
        write("teams", "auto", variant)
    write("two-clusters", "gavel", "speeds")


if __name__ == "__main__":
    main()

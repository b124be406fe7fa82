"""What every preset decides on small seeded workloads that between them use every feature.

A refactoring must leave `decisions.txt` as it is. To change a decision on purpose, run this file with
`GPUFLEET_RECORD=1`, and commit the result by itself with the reason.
"""

import hashlib
import os
from pathlib import Path

import pytest
import yaml
from golden.workloads import WORKLOADS, jobs_of

from gpufleet import read_fleet, simulate
from gpufleet.policy.presets import PRESETS

from support.build import trace_of

RECORDED = Path(__file__).with_name("decisions.txt")
ALLOCATIONS = ("job_id", "run", "cluster", "node", "gpus", "devices", "start_time", "end_time")
TABLES = ("waits", "reasons", "stops", "speeds", "shares", "routes", "rentals")


def inputs_of(workload):
    fleet, options, scale = WORKLOADS[workload]
    Path("fleet.yaml").write_text(yaml.safe_dump({"version": 1, **fleet}))
    return trace_of(jobs_of(workload, scale)), read_fleet("fleet.yaml"), options


def decisions_of(inputs, policy):
    """A digest of every decision, after figures that give a reviewer an idea of what changed."""
    trace, fleet, options = inputs
    run = simulate(trace, fleet, policy, **options)
    tables = [run.allocations.select(ALLOCATIONS), *(getattr(run, table) for table in TABLES)]
    rows = [table.rows() for table in (*tables, run.jobs.select("job_id", "state", "reason"))]
    digest = hashlib.sha256(repr(rows).encode()).hexdigest()[:16]
    summary = run.summary
    return f"delay={summary['mean_delay']:.1f} restarts={summary['restarts']} cost={summary['cloud_cost']:.2f} {digest}"


def recorded():
    return {tuple(line.split()[:2]): line.split(maxsplit=2)[2] for line in RECORDED.read_text().splitlines()}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_preset_decides_as_recorded(workload):
    inputs = inputs_of(workload)
    decided = {(workload, policy): decisions_of(inputs, policy) for policy in PRESETS}
    if os.environ.get("GPUFLEET_RECORD"):
        RECORDED.write_text("".join(f"{w} {p} {line}\n" for (w, p), line in (recorded() | decided).items()))
        pytest.fail("Recorded. Run again without GPUFLEET_RECORD.")
    assert decided == {key: line for key, line in recorded().items() if key[0] == workload}


@pytest.mark.parametrize(
    ("workload", "policy"), [("everything", "auto"), ("fabric", "ecmp"), ("clouds", "auto"), ("two-clusters", "srtf")]
)
def test_a_replay_in_many_chunks_writes_what_one_does(workload, policy, monkeypatch):
    monkeypatch.setattr("gpufleet.replay.workload.JOBS_IN_A_CHUNK", 7)
    assert decisions_of(inputs_of(workload), policy) == recorded()[workload, policy]

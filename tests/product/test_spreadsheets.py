"""No text of a user's becomes a formula in any CSV file that gpufleet writes."""

import csv
import re
from pathlib import Path

import gpufleet
from gpufleet.formats.run import SCHEMAS

from support.build import trace_of, write
from support.serving import saved

FORMULA = re.compile(r"[=+@\t\r]|-(?![\d.]+$)")


def guarded_columns(path):
    """Those in which an apostrophe stands before a formula. No cell may be one, in the header either."""
    header, *rows = csv.reader(Path(path).read_text(encoding="utf-8").splitlines(keepends=True))
    assert not [cell for row in (header, *rows) for cell in row if FORMULA.match(cell)]
    return {name for row in rows for name, cell in zip(header, row, strict=True) if cell.startswith("'")}


def test_every_table_of_a_run():
    fabric = {"leaves": {"=leaf": "=c-[0-1]", "@leaf": "=c-[2-3]"}, "spines": 2}
    cluster = {"name": "=c", "nodes": [{"count": 4, "gpus": 8, "gpu_type": "=type"}], "fabric": fabric}
    fleet = saved({"clusters": [cluster], "clouds": [{"name": "=cloud", "price_per_gpu_hour": 2}]})
    names = {"user": "+user", "team": "-team", "name": "@name", "may_burst": False}
    jobs = [
        ("=wide", 0, 20_000, 32, names),
        ("=waits", 1, 9, 8, names),
        ("=rents", 1, 9, 8, names | {"may_burst": True}),
    ]
    jobs.append(("late", 20_000, 9, 1))  # nodes fail only until the last submission
    gpufleet.simulate(trace_of(jobs), fleet, "no-wait", comm_share=0.3, node_mtbf=2e4, out="out", report=False)

    found = {name: guarded_columns(f"out/{name}.csv") for name in SCHEMAS}
    assert found["jobs"] >= {"job_id", "user", "team", "name"}
    assert found["allocations"] == {"job_id", "cluster", "node"}
    assert found["rentals"] >= {"job_id", "cloud"}
    assert found["links"] >= {"cluster", "leaf"}
    assert {name for name in found if found[name]} >= {"waits", "stops", "outages", "routes"}


def test_a_sweep():
    fleet = saved({"clusters": [{"name": "a", "nodes": [{"count": 1, "gpus": 8}]}]}, "=fleet.yaml")
    policy = saved({"base": "fifo", "name": "@policy"}, "policy.yaml")
    gpufleet.sweep(trace_of([("a", 0, 5, 1)]), fleet, [policy], vary={"fleet": [fleet]}, out="out")
    assert guarded_columns("out/sweep.csv") == {"policy", "fleet"}


def test_usage():
    jobs = trace_of([("a", "2026-01-05 09:00", 5, 1, {"team": "=team", "user": "@user"})])
    gpufleet.usage(jobs, by=["team", "user"], out="out")
    assert guarded_columns("out/usage.csv") == {"team", "user"}


def test_a_generated_trace():
    write("profiles.csv", "workload,share,speed\n=workload,0.5,60\n=workload,1,100")
    gpufleet.generate("jobs.csv", jobs=20, gpus=1, load=0.5, profiles="profiles.csv")
    assert guarded_columns("jobs.csv") == {"profile"}


def test_an_export():
    write("live.yaml", "clusters: [{name: a, backend: {kind: local}, nodes: [{count: 1, gpus: 1}]}]")
    with gpufleet.serve("live.yaml", port=0):
        client = gpufleet.Client()
        client.wait(client.submit(["true"], name="=name")["job"]["id"], 60)
        trace, _ = client.export("history")
    assert guarded_columns(trace) == {"name"}

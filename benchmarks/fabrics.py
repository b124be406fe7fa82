"""Venus on real fabrics: a rail-optimised InfiniBand cluster, and Lingjun's three tiers."""

import json
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import joblib
import polars as pl

import gpufleet
from benchmarks.data import resumed
from benchmarks.output import span, table, target
from gpufleet.formats.topology.infiniband.subnet import read_subnet
from gpufleet.study.repeats import REPEAT_JITTER

PERFECT, OURS = "perfect network", "least-slowdown"
RAIL_JOBS = 8000
LINGJUN_COMPRESSION = 6  # it has 6.2 times the GPUs of Venus


def rails(data, pool):
    dump = data.folder / "fabrics" / "ibnetdiscover-rails.txt"
    hosts = sorted({adapter.host for adapter in read_subnet(dump).adapters if "dgx" in adapter.host})
    fabric = {"topology": {"file": str(dump), "other_nodes": "ignore"}}
    stages = "ecmp", "source-routing", "balanced-routing", "vclos", OURS
    with TemporaryDirectory() as scratch:
        trace = Path(scratch, "venus.csv")
        trace.write_text("".join(data.paths("venus")[0].read_text().splitlines(keepends=True)[: 1 + RAIL_JOBS]))
        found = _measure(data, pool, trace, hosts, fabric, stages)
    _report(f"Venus's first {RAIL_JOBS:,} jobs on {len(hosts)} hosts with rails", found)


def three_tiers(data, pool):
    topology = data.folder / "lingjun" / "topo.csv"
    hosts = pl.read_csv(topology)["ip"].to_list()
    fabric = {"topology": str(topology), "spines": 32, "cores": 8}
    stages = "ecmp", "balanced-routing", OURS
    found = _measure(data, pool, data.paths("venus")[0], hosts, fabric, stages, compress=LINGJUN_COMPRESSION)
    _report(f"Venus on Lingjun's {len(hosts)} hosts in three tiers", found)


def _measure(data, pool, trace, hosts, fabric, stages, **options):
    """Five repeats of `auto` with each network stage, and with no fabric."""
    cluster = {"name": "c", "nodes": [{"names": hosts, "gpus": 8}]}
    cases = {PERFECT: (cluster, OURS)} | {stage: (cluster | {"fabric": fabric}, stage) for stage in stages}
    seeds = [
        {name: pool.submit(_resumed, data.kept, trace, *case, seed=seed, **options) for name, case in cases.items()}
        for seed in range(5)
    ]
    return {name: [runs[name].result() for runs in seeds] for name in cases}


def _resumed(kept, trace, cluster, stage, **options):
    name = stage if "fabric" in cluster else "perfect"
    key = f"{name}.{options['seed']}.{joblib.hash([trace.name, cluster, options])}"
    return resumed(kept, key, lambda: _replay(trace, cluster, stage, **options))


def _replay(trace, cluster, stage, **options):
    with TemporaryDirectory() as scratch:
        Path(scratch, "fleet.yaml").write_text(json.dumps({"clusters": [cluster]}))
        fleet = gpufleet.read_fleet(Path(scratch, "fleet.yaml"))
    options |= {"comm_share": 0.35, "collective": "mix", "jitter": REPEAT_JITTER, "settings": {"network": stage}}
    run = gpufleet.simulate(trace, fleet, "auto", **options)
    spanning = run.allocations.filter(pl.col("node").n_unique().over("job_id", "run") > 1)
    jobs = run.jobs.join(spanning, on="job_id", how="semi")
    slowed = (jobs["gpus"] * jobs["slowdown_seconds"]).sum() / (jobs["gpus"] * jobs["duration"]).sum()
    return {"jct": run.summary["mean_jct"], "slowed": slowed, "rejected": run.summary["jobs"]["rejected"]}


def _report(title, found):
    jct, slowed = (
        {name: median(run[key] for run in runs) for name, runs in found.items()} for key in ("jct", "slowed")
    )
    rows = [
        [
            f"{name}" if name == PERFECT else f"`{name}`",
            jct[name],
            span([run["jct"] for run in runs]),
            f"{jct[name] / jct[PERFECT] - 1:+.2%}",
            f"{slowed[name]:.2%}",
            max(run["rejected"] for run in runs),
        ]
        for name, runs in found.items()
    ]
    header = ["Network stage", "Mean completion, s", "Range", "Over perfect", "Spanning jobs slowed", "Rejected"]
    table(title, header, rows)
    target("auto over auto on a perfect network", jct[OURS] / jct[PERFECT], "<=", 1.03)
    target("auto's slowdown of jobs that span nodes, against a third of ecmp's", slowed[OURS], "<", slowed["ecmp"] / 3)

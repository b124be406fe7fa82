"""Network contention on Venus, and the speed of the search for links."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import gpufleet
from benchmarks.data import submit_repeats
from benchmarks.output import table, target
from benchmarks.subnet_program import has_subnet
from gpufleet.policy.methods.vclos import Vclos
from gpufleet.scheduler.placement import isolation

SHARED = ("ecmp", "source-routing", "balanced-routing")
ISOLATING = ("vclos", "ocs-vclos")
COMPRESSIONS = (0.8, 1.0, 1.15)
AUTOS_ORDER = {"order": "expected-work", "walk.skip": True}
_PARTS = ("mean_jct", "mean_wait", "mean_slowdown")


def venus_with(data, spines):
    """The fleet with that many spines, or with none for a perfect network."""
    fleet = gpufleet.read_fleet(data.fleet("venus-fabric"))
    (cluster,) = fleet.clusters
    return replace(fleet, clusters=(replace(cluster, fabric=spines and replace(cluster.fabric, spines=spines)),))


def _repeats(pool, data, policy, spines=32, comm_share=0.35, **options):
    fleet = venus_with(data, spines)
    return submit_repeats(pool, data, "venus", policy, fleet=fleet, collective="mix", comm_share=comm_share, **options)


def _cell(found):
    return " / ".join(f"{found[key]:,.0f}" for key in _PARTS)


def loads(data, pool):
    rows = [
        ("fifo", None, 0),
        *((policy, 32, share) for policy in SHARED for share in (0.1, 0.35)),
        *((policy, 32, 0.35) for policy in ISOLATING),
        ("auto", None, 0),
        *(("auto", 32, share) for share in (0.1, 0.35)),
    ]
    pending = {row: [_repeats(pool, data, *row, compress=x) for x in COMPRESSIONS] for row in rows}
    found = {row: [medians() for medians in each] for row, each in pending.items()}
    load = gpufleet.inspect(data.trace("venus"), data.fleet("venus-fabric"))["total"]["load"]
    table(
        "Venus on a fabric: mean completion / queueing / slowdown, in seconds",
        ["Policy", "`--comm-share`", *(f"Load {load * x:.2f}" for x in COMPRESSIONS)],
        [
            [
                f"`{policy}`{'' if spines else ', perfect network'}",
                "any" if policy in ISOLATING or not spines else str(share),
                *map(_cell, each),
            ]
            for (policy, spines, share), each in found.items()
        ],
    )
    for share in (0.1, 0.35):
        pairs = zip(found["vclos", 32, 0.35], found["ecmp", 32, share], strict=True)
        gains = ", ".join(f"{1 - mine['mean_jct'] / theirs['mean_jct']:.1%}" for mine, theirs in pairs)
        print(f"With a `--comm-share` of {share}, `vclos`'s mean completion time is below `ecmp`'s by {gains}.")
    for index, x in enumerate(COMPRESSIONS):
        mine, perfect = (found[row][index]["mean_jct"] for row in (("auto", 32, 0.35), ("auto", None, 0)))
        target(f"auto over auto on a perfect network, compress {x}", mine / perfect, "<=", 1.02)
        best = min(found[policy, 32, 0.35][index]["mean_jct"] for policy in (*SHARED, *ISOLATING))
        target(f"auto against the best other preset, compress {x}", mine, "<", best)


def same_order(data, pool):
    """Each way of routing with auto's order, and inside auto itself where links are scarce."""
    cases = {
        name: [
            _repeats(pool, data, name, settings=AUTOS_ORDER)
            if name != "least-slowdown"
            else _repeats(pool, data, "auto"),
            _repeats(pool, data, "auto", spines=8, compress=0.8, settings=stage),
        ]
        for name in (*SHARED, *ISOLATING, "least-slowdown")
        for stage in [{"network": name} | ({"network.compact": True} if name in SHARED else {})]
    }
    found = {name: [medians() for medians in each] for name, each in cases.items()}
    table(
        "The same order for all: mean completion / queueing / slowdown, in seconds",
        ["Network stage", "With `auto`'s order", "In `auto`, on 8 spines at the lowest load"],
        [[f"`{name}`", *map(_cell, row)] for name, row in found.items()],
    )
    mine = found.pop("least-slowdown")[0]["mean_jct"]
    target("auto against the best preset with its order", mine, "<", min(row[0]["mean_jct"] for row in found.values()))


def cost(data, pool):
    """The replay that waits most for links, beside the same one with no fabric."""
    options = {"collective": "mix", "comm_share": 0.35, "settings": {"network": "vclos"}}
    rows = []
    for compress in COMPRESSIONS[:2]:
        runs = [
            gpufleet.simulate(data.trace("venus"), venus_with(data, spines), "auto", compress=compress, **options)
            for spines in (None, 8)
        ]
        plain, wired = (run.summary["replay_cpu_seconds"] for run in runs)
        rows.append([compress, plain, wired, wired / plain])
    header = ["Arrivals compressed by", "No fabric", "vClos on 8 spines", "Ratio"]
    table("`auto` on Venus, in seconds of CPU", header, [[f"{each:.1f}" for each in row] for row in rows])
    for compress, _, _, ratio in rows:
        target(f"auto with vclos on 8 spines over auto with no fabric, compress {compress}", ratio, "<=", 3)


def decisions(data, pool):
    """Every decision of a replay on 8,192 GPUs, and a sample of its searches solved again as programs."""
    connect, find_subnet = Vclos.connect, isolation.find_subnet
    seconds, searches = [], []

    def timed(stage, where):
        began = time.process_time()
        offer = connect(stage, where)
        seconds.append((where.ranks, time.process_time() - began))
        return offer

    def recorded(*arguments):
        searches.append(arguments)
        return find_subnet(*arguments)

    with TemporaryDirectory() as scratch:
        trace, fleet = Path(scratch, "trace.csv"), Path(scratch, "fleet.yaml")
        gpufleet.generate(trace, jobs=30_000, gpus=8192, load=0.95)
        fleet.write_text(
            "clusters: [{name: c, nodes: [{count: 1024, gpus: 8}], fabric: {nodes_per_leaf: 4, spines: 32}}]"
        )
        with patch.object(Vclos, "connect", timed), patch.object(isolation, "find_subnet", recorded):
            gpufleet.simulate(trace, fleet, "vclos", settings={"walk.skip": True})

    def spent(solve, *arguments):
        began = time.process_time()
        solve(*arguments)
        return time.process_time() - began

    sample = searches[:: len(searches) // 100]
    times = {
        "Every decision": [each for _, each in seconds],
        "Decisions for jobs larger than a leaf": [each for ranks, each in seconds if ranks > 32],
        "One search, by bitmasks": [spent(find_subnet, *search) for search in sample],
        "The same, by integer program": [
            spent(has_subnet, dict(rooms), [[mask >> spine & 1 for spine in range(32)] for mask in masks], *wanted)
            for rooms, masks, *wanted in sample
        ],
    }
    rows = [
        [name, len(each), *(f"{1000 * value:.3f}" for value in (median(each), np.quantile(each, 0.99), max(each)))]
        for name, each in times.items()
    ]
    table("vclos on 8,192 GPUs, in milliseconds of CPU", ["What", "Count", "Median", "p99", "Worst"], rows)
    for name in list(times)[:2]:
        target(f"{name}, p99 in ms", 1000 * np.quantile(times[name], 0.99), "<", 10)

"""How full a fleet can be packed, and how evenly its clusters are used."""

from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.data import PUBLISHED_PACKING, submit_repeats
from benchmarks.output import table, target

MCG_CASES = {
    "`mcg`": ("mcg", {}),
    "`mcg`, blind to the queue": ("mcg", {"place.queue_weight": 0}),
    "`mcg`, no balance": ("mcg", {"cluster": "none"}),
    "`mcg`, no window": ("mcg", {"walk": "in-order"}),
    "`fgd`": ("fgd", {}),
    "`best-fit`": ("best-fit", {}),
}


def packing(data, pool):
    policies = ["random", "best-fit", "fgd", "auto"]
    runs = {
        (pods, p): [pool.submit(data.pack, pods, p, seed) for seed in range(10)]
        for pods in PUBLISHED_PACKING
        for p in policies
    }
    found = {case: mean(100 * run.result()["allocation"] for run in each) for case, each in runs.items()}
    rows = [
        [pods, *(f"{found[pods, p]:.2f}" + (f" ({published[p]:.2f})" if p in published else "") for p in policies)]
        for pods, published in PUBLISHED_PACKING.items()
    ]
    table("Percent of GPUs allocated at 130% demand (published)", ["Pod list", *policies], rows)
    for pods, published in PUBLISHED_PACKING.items():
        for policy in ("best-fit", "fgd"):
            target(f"{policy} on {pods}, points off", abs(found[pods, policy] - published[policy]), "<=", 0.3)
        target(f"auto on {pods}, points above FGD", found[pods, "auto"] - published["fgd"], ">=", 0.2)


def mcg(data, pool):
    with TemporaryDirectory() as scratch:
        own = Path(scratch, "mcg.csv")
        jobs = pl.read_csv(data.paths("venus")[0]).filter(pl.col("gpu_num") <= 8, state="COMPLETED")
        jobs.filter(pl.col("submit_time").is_between(3 * 86400, 18 * 86400)).write_csv(own)
        for title, trace, fleet, compress in (
            ("MCG-Sched's setting, compressed 10 times", own, "venus", 10),
            ("MCG-Sched's setting, compressed 15 times", own, "venus", 15),
            ("Venus", "venus", "venus", 1),
            ("ITP", "itp", "itp", 1),
        ):
            _mcg_table(data, pool, title, trace, fleet=fleet, compress=compress)


def _mcg_table(data, pool, title, trace, **options):
    runs = {
        (name, skip): submit_repeats(pool, data, trace, policy, settings=settings | {"walk.skip": skip}, **options)
        for name, (policy, settings) in MCG_CASES.items()
        for skip in (False, True)
        if not settings or trace != "itp"  # the longest trace is spared the variants
    }
    found = {case: medians() for case, medians in runs.items()}

    def cells(each):
        return [f"{each['imbalance']:.4f}", each["mean_delay"], f"{1 - each['utilization']:.1%}"]

    rows = [[name, *cells(found[name, False]), *cells(found[name, True])] for name, skip in found if skip]
    figures = ["Imbalance", "Mean delay", "Idle"]
    table(title, ["Policy", *figures, *(f"{figure}, skipping" for figure in figures)], rows)
    for skip in (False, True):
        others = min(found[name, skip]["imbalance"] for name in ("`fgd`", "`best-fit`"))
        target(f"imbalance of mcg, {title}, skip {skip}", found["`mcg`", skip]["imbalance"], "<", others)

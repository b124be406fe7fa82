"""Cloud cost against delay on three real traces, the learned placer, and the distance from the optimum."""

import math
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import gpufleet
from benchmarks.data import submit_repeats
from benchmarks.output import table, target

# The trace, its fleet's nodes, no-wait's GPU-hours, compute-wait's by k, and the overflow: from an independent replay.
KNOWN = {
    "venus": (96, 157_155, {0.01: 99_573, 0.03: 72_707, 0.06: 66_171}, 96_581),
    "itp/cluster04.csv": (64, 145_044, {0.01: 85_791, 0.03: 63_363, 0.06: 53_098}, 71_400),
    "philly": (64, 220_610, {0.01: 173_245, 0.03: 148_589, 0.06: 132_944}, 132_176),
}
NAMES = dict(zip(KNOWN, ("Venus", "ITP cluster04", "Philly"), strict=True))
BUDGETS, BUDGET = (0.02, 0.058, 0.15), 0.058
SIZES = (0.75, 1.0, 1.25)
_KS = {"compute-wait": (0.012, 0.018, 0.027, 0.04, 0.06, 0.09, 0.14), "star-wait": (100, 300, 1000, 3000, 10_000)}
_CHECKPOINTS = {"checkpointable": "all"}


def hybrid(data, nodes):
    fleet = gpufleet.read_fleet(data.fleet("hybrid-64"))
    (cluster,) = fleet.clusters
    grown = tuple(replace(cluster.nodes[0], name=f"{cluster.name}-{number}") for number in range(nodes))
    return replace(fleet, clusters=(replace(cluster, nodes=grown),))


def known_answers(data, pool):
    rows = [[NAMES[name], nodes, no_wait, overflow] for name, (nodes, no_wait, _, overflow) in KNOWN.items()]
    table("The reference answers, in GPU-hours", ["Trace", "Owned nodes of 8 GPUs", "`no-wait`", "Overflow"], rows)
    for name, (nodes, no_wait, by_k, _) in KNOWN.items():
        fleet = hybrid(data, nodes)
        found = data.replay(name, "no-wait", fleet)["cloud_gpu_hours"]
        target(f"no-wait on {NAMES[name]}, GPU-hours off {no_wait:,}", abs(found - no_wait), "<=", 0.5)
        for k, hours in by_k.items():
            found = data.replay(name, "compute-wait", fleet, settings={"burst.k": k, "burst.queue_cap": 0})
            target(f"compute-wait at k={k}, share off {hours:,}", abs(found["cloud_gpu_hours"] / hours - 1), "<=", 0.01)


def _doubled(data, folder):
    """Venus, with the second half of its time played twice as fast."""
    time = pl.col("submit_time") - pl.min("submit_time")
    jobs = data.trace("venus").jobs.with_columns(submit_time=time, gpus=pl.col("gpus") / 1000)
    faster = pl.min_horizontal("submit_time", (pl.col("submit_time") + pl.max("submit_time") / 2) / 2)
    path = Path(folder, "doubling.csv")
    jobs.select(faster, "duration", "gpus", "user").write_csv(path)
    return path


def budgets(data, pool):
    """One replay a cell. With checkpoints, which take far longer to replay, only the last case."""
    policies = {"`lhrs`": ("lhrs", {}), "`auto`": ("auto", {}), "`auto`, checkpoints": ("auto", _CHECKPOINTS)}
    with TemporaryDirectory() as scratch:
        cases = [(NAMES[name], name, round(KNOWN[name][0] * x), False) for name in KNOWN for x in SIZES]
        cases.append(("Venus, doubling halfway", _doubled(data, scratch), 96, True))
        pending = {
            (title, nodes): [
                [pool.submit(data.replay, name, policy, hybrid(data, nodes), delay_budget=b, **how) for b in BUDGETS]
                if last or not how
                else []
                for policy, how in policies.values()
            ]
            for title, name, nodes, last in cases
        }
        used = {
            case: [[run.result()["delay_share"] / b for run, b in zip(runs, BUDGETS, strict=False)] for runs in row]
            for case, row in pending.items()
        }
    table(
        f"Delay ÷ budget, at budgets of {', '.join(map(str, BUDGETS))}",
        ["Trace", "Nodes", *policies],
        [[*case, *(" / ".join(f"{each:.2f}" for each in cell) for cell in row)] for case, row in used.items()],
    )
    target("The highest delay ÷ budget", max(each for row in used.values() for cell in row for each in cell), "<=", 1.1)


def _curves(pool, data, name, fleet, policy):
    """A function from a delay to the policy's least cost at no more than that, with its queue cap or without."""
    pending = [
        [
            pool.submit(data.replay, name, policy, fleet, settings={"burst.k": k, "burst.queue_cap": cap})
            for k in _KS[policy]
        ]
        for cap in (0, 30)
    ]

    def cost_at(delay):
        costs = []
        for curve in pending:
            delays, hours = zip(
                *sorted((p["delay_share"], p["cloud_gpu_hours"]) for p in (run.result() for run in curve)), strict=True
            )
            if delay >= delays[0]:
                costs.append(float(np.interp(delay, delays, np.minimum.accumulate(hours))))
        return min(costs, default=math.nan)  # if no k waits so little, which misses any target

    return cost_at


def costs(data, pool):
    runs = {
        "`lhrs`, clairvoyant": ("lhrs", {"clairvoyant": True}),
        "`lhrs`": ("lhrs", {}),
        "`auto`": ("auto", {}),
        "`auto`, checkpoints": ("auto", _CHECKPOINTS),
    }
    for name, (nodes, _, _, overflow) in KNOWN.items():
        fleet, title = hybrid(data, nodes), NAMES[name]
        pending = {
            label: submit_repeats(pool, data, name, policy, fleet=fleet, delay_budget=BUDGET, **how)
            for label, (policy, how) in runs.items()
        }
        compute_wait, star_wait = (_curves(pool, data, name, fleet, policy) for policy in _KS)
        found = {
            label: (each["cloud_gpu_hours"], each["delay_share"]) for label, m in pending.items() for each in [m()]
        }
        table(
            f"{title}: cloud GPU-hours at a budget of {BUDGET}",
            ["Policy", "GPU-hours", "Delay", "`compute-wait` at that delay", "`star-wait` at that delay"],
            [[label, hours, f"{at:.2%}", compute_wait(at), star_wait(at)] for label, (hours, at) in found.items()],
        )
        hours, at = found["`lhrs`, clairvoyant"]
        target(f"{title}: clairvoyant lhrs over compute-wait", hours / compute_wait(at), "<=", 1.05)
        target(f"{title}: auto with checkpoints against the overflow", found["`auto`, checkpoints"][0], "<", overflow)
        hours, at = found["`auto`"]
        target(f"{title}: auto against star-wait", hours, "<", star_wait(at))


def _trained(data, name, seed):
    with TemporaryDirectory() as scratch:
        fleet, out = hybrid(data, KNOWN[name][0]), Path(scratch, "placer.yaml")
        return gpufleet.train(data.trace(name), fleet, out, rounds=20, workers=1, delay_budget=BUDGET, seed=seed)


def placer(data, pool):
    found = list(pool.map(_trained, [data] * 3, ["venus"] * 3, range(3)))
    judged = [("Plain `lhrs`", found[0]["rule"]), *((f"Learned, seed {n}", f["learned"]) for n, f in enumerate(found))]
    table(
        "The last 40% of Venus, after training on the rest",
        ["Placer", "GPU-hours", "Delay", "Score"],
        [
            [name, each["cloud_gpu_hours"], f"{each['delay_share']:.2%}", f"{each['score']:.4f}"]
            for name, each in judged
        ],
    )


def _small_case(data, seed):
    """16 jobs on two nodes, with times in ten minutes."""
    random, budget, fleet = Random(seed), 0.1, hybrid(data, 2)
    times = sorted(600 * random.randrange(24) for _ in range(16))
    sizes, lengths = (random.choices(each, k=16) for each in ((1, 1, 2, 4, 4, 8), (600, 1200, 3600, 7200, 14_400)))
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "jobs.csv")
        pl.DataFrame({"submit_time": times, "duration": lengths, "gpus": sizes}).write_csv(path)
        trace = gpufleet.read_trace(path)
    policies = ("no-wait", "constant-wait", "compute-wait", "star-wait", "lhrs", "auto")
    runs = {name: gpufleet.simulate(trace, fleet, name, delay_budget=budget).summary for name in policies}
    best = {
        share: gpufleet.optimum(trace, fleet, delay_budget=share) for share in {s["delay_share"] for s in runs.values()}
    }
    return {name: (s["cloud_cost"], best[s["delay_share"]], s["delay_share"]) for name, s in runs.items()}


def optimum(data, pool):
    cases = list(pool.map(_small_case, [data] * 10, range(10)))
    rows = []
    for name in cases[0]:
        costs, best, delays = zip(*(case[name] for case in cases), strict=True)
        paid, least, proven = (
            sum(costs),
            sum(each["lower_bound"] for each in best),
            sum(each["proven"] for each in best),
        )
        rows.append([f"`{name}`", f"{median(delays):.1%}", paid, least, f"{paid / least:.2f}", proven])
    table(
        "Ten small cases",
        ["Policy", "Median delay", "Cost, $", "The optimum at its delay", "Ratio", "Cases proven"],
        rows,
    )

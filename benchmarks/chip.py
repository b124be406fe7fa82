"""Sharing one GPU: fitted curves, and the online partitioner on the model."""

import random
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from time import thread_time

import numpy as np

from benchmarks.output import table, target
from gpufleet.chip.model.goal import Goal, figures
from gpufleet.chip.model.gpu import PRESETS
from gpufleet.chip.model.slices import PROFILES
from gpufleet.chip.model.tenant import Tenant
from gpufleet.chip.model.workload import Kernel, Series
from gpufleet.chip.online.baselines import CdSearch, EvenSplit, Fixed, TimeSlicing, WholeChiplets
from gpufleet.chip.online.partitioner import MaxSm
from gpufleet.chip.online.running import ScheduledWorkload
from gpufleet.chip.online.simulator import simulate
from gpufleet.chip.static.exhaustive import best_static
from gpufleet.chip.static.mechanisms import Mechanism, best_shares
from gpufleet.chip.static.mig import speed_on
from gpufleet.chip.static.steady import HANDOVER_SECONDS
from gpufleet.formats.chip.profiles import read_profiles

SECONDS = 0.4
STEP = 8
GPUS = ("mcm-gpu", "mi300x")
FAMILIES = ("steady", "Orion")
METHODS = {
    "time slicing": lambda gpu, mix: TimeSlicing(gpu),
    "even split": lambda gpu, mix: EvenSplit(gpu),
    "whole chiplets": lambda gpu, mix: WholeChiplets(gpu),
    "CD-Search": lambda gpu, mix: CdSearch(gpu, STEP),
    "best static": lambda gpu, mix: Fixed(best_static(gpu, mix, STEP, SECONDS)),
    "max-sm, no lending": lambda gpu, mix: MaxSm(gpu, STEP, lend=False),
    "max-sm": lambda gpu, mix: MaxSm(gpu, STEP),
    "max-sm for fairness": lambda gpu, mix: MaxSm(gpu, STEP, Goal.FAIRNESS),
}

_profiles = cache(read_profiles)
_runs = {}


def steady_workloads(gpu, seconds=5e-4):
    """Nine kernels, each launched over and over."""
    return [
        Series(
            f"{bandwidth:.0%} on {sms:.0%}",
            (Kernel(round(sms * gpu.sms), seconds, bandwidth * gpu.bandwidth * seconds),),
        )
        for bandwidth in (0.10, 0.45, 0.85)
        for sms in (0.25, 0.60, 1.0)
    ]


def mixes():
    """Every pair of nine workloads, and 100 seeded mixes each of three and of four."""
    draw = random.Random(0)
    return [*combinations(range(9), 2), *(tuple(sorted(draw.sample(range(9), n))) for n in (3, 4) for _ in range(100))]


def left_out_errors(curves):
    """For each point below the whole GPU, how far off the curve through the others is."""
    return [
        abs(
            replace(curve, shares=_without(curve.shares, at), speeds=_without(curve.speeds, at)).speed(share) / speed
            - 1
        )
        for curve in curves
        if len(curve.shares) > 2
        for at, (share, speed) in enumerate(zip(curve.shares[:-1], curve.speeds[:-1], strict=True))
    ]


def curves(data, pool):
    gpu, folder = PRESETS["a100-40gb"], data.folder / "gpu-curves"
    miso = _profiles(folder / "miso-a100-training.csv")
    pairs = [dict(pair) for pair in combinations(miso.items(), 2)]
    best = [
        best_shares(gpu, {name: Tenant(each) for name, each in pair.items()}, Mechanism.MIG, Goal.THROUGHPUT)
        for pair in pairs
    ]
    stp = np.mean([sum(share.speed for share in shares.values()) for shares in best])
    halves = np.mean([sum(speed_on(gpu, each, PROFILES[2]) for each in pair.values()) for pair in pairs])
    table(f"Mean STP of {len(pairs)} pairs under MIG", ["3g + 3g", "Best layout"], [[f"{halves:.4f}", f"{stp:.4f}"]])
    target("MIG, mean STP", round(stp, 4), ">=", 1.4893)

    inference = [curve for name, curve in _profiles(folder / "parvagpu").items() if "-x" not in name]
    errors = {"MISO": left_out_errors(miso.values()), "ParvaGPU": left_out_errors(inference)}
    rows = [[name, len(each), *(f"{q:.1%}" for q in np.quantile(each, [0.5, 0.9]))] for name, each in errors.items()]
    table("Error on a left-out slice", ["Curves", "Points", "Median", "p90"], rows)
    target("left-out slice, median error", np.median(errors["MISO"]), "<=", 0.06)


def decisions(data, pool):
    rows = []
    for name in GPUS:
        for links in (1, 0.25):
            gpu, times = _with_links(name, links), []
            for family in FAMILIES:
                for mix in mixes()[-5:]:
                    tenants = _tenants(_workloads(data, gpu, family, mix))
                    simulate(gpu, tenants, _Timed(MaxSm(gpu, STEP), times), SECONDS)
            rows.append([name, f"x{links}", *(1e6 * q for q in np.quantile(times, [0.5, 0.99]))])
    table("Microseconds of CPU for a decision on four workloads", ["GPU", "Links", "Median", "p99"], rows)
    target("decision for four workloads, worst median in microseconds", max(row[2] for row in rows), "<", 1000)
    target("decision for four workloads, worst p99 in microseconds", max(row[3] for row in rows), "<", 1000)


def methods(data, pool):
    for family in FAMILIES:
        rows, found = [], {name: _measure(data, pool, name, family, METHODS) for name in GPUS}
        for name, results in found.items():
            best, even = _best_static(results), results["even split"]["stp"]
            for method, each in results.items():
                stp = best if method == "best static" else each["stp"]
                means = [f"{values.mean():.3f}" for values in (stp, each["antt"], each["fairness"])]
                rows.append([name, method, *means, _gain(stp, even), *_of(stp, best)])
        header = ["GPU", "Method", "STP", "ANTT", "Fairness", "Over even", "Of best static", "Worst mix"]
        table(f"{len(mixes())} mixes, {family}", header, rows)
        for name, results in found.items():
            ours, bound = results["max-sm"]["stp"], 0.97 if family == "steady" else 1
            target(f"{name}, {family}, of best static", (ours / _best_static(results)).mean(), ">=", bound)
            target(f"{name}, {family}, STP of CD-Search", results["CD-Search"]["stp"].mean(), "<", ours.mean())


def links(data, pool):
    rows, compared = [], ["even split", "whole chiplets", "best static", "max-sm"]
    for family in FAMILIES:
        for name in GPUS:
            for scale in (1, 0.5, 0.25):
                results = _measure(data, pool, name, family, compared, links=scale)
                even, ours = results["even split"]["stp"], results["max-sm"]["stp"]
                gains = [_gain(stp, even) for stp in (results["whole chiplets"]["stp"], _best_static(results), ours)]
                link = _with_links(name, scale).link_bandwidth / 1e9
                rows.append([family, name, link, f"{even.mean():.3f}", *gains, f"{(ours / even).min() - 1:+.1%}"])
    header = ["Workloads", "GPU", "Link, GB/s", "Even STP", "Whole chiplets", "Best static", "max-sm", "Its worst mix"]
    table("Gain over an even split, where CD-Search published 10.4%", header, rows)


def handover(data, pool):
    best = _best_static(_measure(data, pool, "mcm-gpu", "Orion", ["even split", "whole chiplets", "best static"]))
    rows = [
        [1e6 * cost, *_of(_measure(data, pool, "mcm-gpu", "Orion", ["max-sm"], cost=cost)["max-sm"]["stp"], best)]
        for cost in (HANDOVER_SECONDS, 3e-5, 1e-4)
    ]
    table("The cost of handing an SM over, Orion on mcm-gpu", ["Microseconds", "Of best static", "Worst mix"], rows)


class _Timed:
    def __init__(self, controller, times):
        self.controller, self.times = controller, times

    def decide(self, counters):
        start = thread_time()
        plan = self.controller.decide(counters)
        self.times.append(thread_time() - start)
        return plan


def _measure(data, pool, name, family, compared, links=1, cost=HANDOVER_SECONDS):
    """Each figure of each method, by mix. A mix that is drawn twice, or that two sections need, runs once."""
    cases = {method: [(name, links, family, mix, method, cost) for mix in mixes()] for method in compared}
    new = dict.fromkeys(case for each in cases.values() for case in each if case not in _runs)
    _runs.update(zip(new, pool.map(partial(_run, data), *zip(*new, strict=True)), strict=True))
    return {
        method: {key: np.array([_runs[case][key] for case in each]) for key in ("stp", "antt", "fairness")}
        for method, each in cases.items()
    }


def _run(data, name, links, family, mix, method, cost):
    gpu = _with_links(name, links)
    workloads = _workloads(data, gpu, family, mix)
    outcome = simulate(gpu, _tenants(workloads), METHODS[method](gpu, workloads), SECONDS, cost)
    return figures(list(outcome.speeds.values()))


def _best_static(results):
    """The search goes by mean traffic, so where another static split does better in the simulator, that counts."""
    return np.max([results[method]["stp"] for method in ("best static", "even split", "whole chiplets")], axis=0)


def _workloads(data, gpu, family, mix):
    nine = steady_workloads(gpu) if family == "steady" else [*_profiles(data.folder / "gpu-curves" / "orion").values()]
    return [nine[index] for index in mix]


def _tenants(workloads):
    return [ScheduledWorkload(workload.name, workload, STEP) for workload in workloads]


def _with_links(name, scale):
    return replace(PRESETS[name], link_bandwidth=PRESETS[name].link_bandwidth * scale)


def _without(values, at):
    return values[:at] + values[at + 1 :]


def _gain(stp, even):
    return f"{(stp / even).mean() - 1:+.1%}"


def _of(stp, best):
    return [f"{(stp / best).mean():.1%}", f"{(stp / best).min():.1%}"]

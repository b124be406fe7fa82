"""The search that splits a GPU by profile, beside the best that brute force finds in the same model."""

import random
from functools import cache
from itertools import combinations, product
from time import thread_time

import numpy as np

from benchmarks.chip import STEP, mixes, steady_workloads
from benchmarks.output import table, target
from gpufleet.chip.model.goal import Goal
from gpufleet.chip.model.gpu import PRESETS
from gpufleet.chip.model.slices import PROFILES, WIDE_1G
from gpufleet.chip.model.tenant import Tenant
from gpufleet.chip.static.mig import best_layout, speed_on
from gpufleet.chip.static.split import best_split, even_split, expected_speeds, sms_ranges
from gpufleet.chip.static.steady import divide
from gpufleet.formats.chip.profiles import read_profiles
from gpufleet.model.sharing import Sharing

A100, MPS_STEP = PRESETS["a100-40gb"], 2


def measured_mixes(data):
    """Of each family, 500 seeded pairs or all that there are, and 100 seeded mixes each of three and of four."""
    folder, draw = data.folder / "gpu-curves", random.Random(0)
    inference = [curve for name, curve in read_profiles(folder / "parvagpu").items() if "-x" not in name]
    for family, curves in (
        ("MISO", [*read_profiles(folder / "miso-a100-training.csv").values()]),
        ("ParvaGPU", inference),
    ):
        pairs = list(combinations(curves, 2))
        drawn = [
            *draw.sample(pairs, min(500, len(pairs))),
            *(draw.sample(curves, n) for n in (3, 4) for _ in range(100)),
        ]
        yield family, [[Tenant(curve) for curve in mix] for mix in drawn]


def limit_by_sms(gpu, tenants, step):
    """The highest STP of every split, those that leave SMs idle too."""
    least, _ = sms_ranges(gpu, tenants, step)
    splits = least + step * _extras(len(tenants), (gpu.sms - least.sum()) // step)
    return expected_speeds(gpu, [tenant.workload for tenant in tenants], splits).sum(1).max()


def limit_by_mig(tenants):
    speeds = [{each: min(1, speed_on(A100, t.workload, each)) for each in (*PROFILES, WIDE_1G)} for t in tenants]
    rows = ([of[profile] for of, profile in zip(speeds, layout, strict=True)] for layout in _layouts(len(tenants)))
    return max(sum(row) for row in rows if all(row))


def search(data, pool):
    rows, worst, notes = [], [], []
    for family, drawn in measured_mixes(data):
        for sharing in (Sharing.MPS, Sharing.MIG):
            found = [
                (
                    sum(ours.speeds),
                    limit_by_mig(mix) if sharing is Sharing.MIG else limit_by_sms(A100, mix, MPS_STEP),
                    sum(divide(A100, mix, "even-split", sharing).speeds),
                )
                for mix in drawn
                if (ours := divide(A100, mix, "max-sm", sharing))
            ]
            rows.append([family, f"a100-40gb, {sharing}", *_figures(found)])
            worst.append(min(ours / limit for ours, limit, _ in found))
        layouts = [(mix, best_layout(A100, mix, Goal.FAIRNESS)) for mix in drawn]
        gains = [limit_by_mig(mix) / _stp_on(layout, mix) - 1 for mix, layout in layouts if layout]
        notes.append(f"Under MIG, the limit for {family} is {np.mean(gains):.1%} above the STP of the fairest layout.")
    for gpu in (PRESETS["mcm-gpu"], PRESETS["mi300x"]):
        orion = [*read_profiles(data.folder / "gpu-curves" / "orion").values()]
        for family, nine in ("steady", steady_workloads(gpu)), ("Orion", orion):
            stps = cache(lambda mix, gpu=gpu, nine=nine: _modelled(gpu, [nine[index] for index in mix]))
            rows.append([family, gpu.name, *_figures([*map(stps, mixes())])])
    header = ["Workloads", "GPU", "Mixes", "STP", "Of the limit", "Worst mix", "Over even", "The limit over even"]
    table("The split by profile, where CD-Search published 10.4% over an even split", header, rows)
    print(*notes)
    target("measured curves, worst share of the brute-force limit", min(worst), ">=", 0.99)


def decisions(data, pool):
    """Nothing is remembered of a mix. The tables of each workload are made on its first mix, which counts too."""
    rows = []
    for family, drawn in measured_mixes(data):
        for sharing in (Sharing.MPS, Sharing.MIG):
            times = []
            for mix in drawn:
                start = thread_time()
                divide(A100, mix, "max-sm", sharing)
                times.append(thread_time() - start)
            rows.append([family, sharing, *(1e6 * q for q in np.quantile(times, [0.5, 0.99, 1]))])
    table("Microseconds of CPU for a split by profile", ["Curves", "Mechanism", "Median", "p99", "Most"], rows)
    target("split by profile, worst p99 in microseconds", max(row[3] for row in rows), "<", 1000)


def _stp_on(layout, tenants):
    return sum(min(1, speed_on(A100, t.workload, each.profile)) for t, each in zip(tenants, layout, strict=True))


def _modelled(gpu, workloads):
    tenants = [Tenant(workload) for workload in workloads]
    least, most = sms_ranges(gpu, tenants, STEP)
    splits = best_split(gpu, workloads, least, most, STEP, Goal.THROUGHPUT), even_split(least, gpu.sms, STEP)
    ours, even = expected_speeds(gpu, workloads, np.array(splits)).sum(1)
    return ours, limit_by_sms(gpu, tenants, STEP), even


def _figures(found):
    ours, limit, even = np.array(found).T
    of_limit = [f"{(ours / limit).mean():.2%}", f"{(ours / limit).min():.2%}"]
    return [
        len(found),
        f"{ours.mean():.3f}",
        *of_limit,
        *(f"{(each / even).mean() - 1:+.1%}" for each in (ours, limit)),
    ]


@cache
def _extras(count, spare):
    """Every way to hand out at most `spare` steps."""
    return np.diff([*combinations(range(spare + count), count)], prepend=-1) - 1


@cache
def _layouts(count):
    """Every list of profiles that can be placed without overlap."""
    places = [(profile, range(s, s + profile.memory)) for profile in (*PROFILES, WIDE_1G) for s in profile.starts]
    return {
        tuple(profile for profile, _ in chosen)
        for chosen in product(places, repeat=count)
        if len({index for _, slices in chosen for index in slices}) == sum(len(slices) for _, slices in chosen)
    }

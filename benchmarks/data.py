"""The public traces, and the figures that others found on them."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

import joblib

import gpufleet
from gpufleet.formats.atomic import staged
from gpufleet.model.fleet import Fleet
from gpufleet.replay.replay import FIGURES
from gpufleet.study.repeats import REPEAT_JITTER

_DELAYS = {
    ("venus", "home"): (53_951.3, 4_213.5, 9_325.8),
    ("venus", "any"): (141_536.9, 4_141.1, 3_928.7),
    ("itp", "home"): (68_292.3, 42_233.7, 25_634.6),
    ("itp", "any"): (304.0, 141.0, 155.4),
    ("philly", "home"): (231_980.5, 59_841.4, 21_063.2),
    ("philly", "any"): (1_784.1, 404.8, 419.1),
}
KNOWN_DELAYS = {
    (*case, policy): delay
    for case, delays in _DELAYS.items()
    for policy, delay in zip(("fifo", "greedy", "sjf"), delays, strict=True)
}
"""Mean delays from an independent plain replay."""

PUBLISHED_PACKING = {
    "default": {"random": 87.47, "best-fit": 93.08, "fgd": 95.39},
    "gpushare60": {"random": 83.65, "best-fit": 89.36, "fgd": 91.40},
    "multigpu40": {"random": 90.09, "best-fit": 95.23, "fgd": 96.99},
    "gpuspec33": {"random": 86.46, "best-fit": 93.09, "fgd": 94.55},
}
"""Percent of GPUs allocated, from Weng et al., USENIX ATC 2023."""

VENUS_TARGETS = {
    ("home", "all"): {
        "mean_delay": 800,
        "p99_delay": 32_000,
        "max_delay": 250_000,
        "large_job_mean_delay": 3300,
        "restarts": 23_859 / 4,
    },
    ("home", "periodic"): {"mean_delay": 1400, "large_job_mean_delay": 9000},
    ("home", "none"): {"mean_delay": 3600, "p99_delay": 125_000, "max_delay": 600_000, "large_job_mean_delay": 20_000},
    ("any", "all"): {"mean_delay": 40},
    ("any", "none"): {"mean_delay": 800, "large_job_mean_delay": 10_000},
}
"""The most that `auto` may have, by routing and by which jobs are checkpointable."""

_read_trace = cache(gpufleet.read_trace)


@dataclass(frozen=True)
class Data:
    shared: Path
    kept: Path | None = None  # a folder of finished replays

    @property
    def folder(self):
        return self.shared / "data"

    def paths(self, name):
        return (self.folder / name,) if name.endswith(".csv") else tuple(sorted((self.folder / name).glob("*.csv")))

    def trace(self, name):
        return _read_trace(name if isinstance(name, Path) else self.paths(name))

    def fleet(self, name):
        return self.folder / "fleets" / f"{name}.yaml"

    def pods(self, name):
        return self.folder / "alibaba-2023" / f"openb_pod_list_{name}.csv"

    def replay(self, name, policy, fleet=None, **options):
        fleet = fleet if isinstance(fleet, Fleet) else self.fleet(fleet or name)
        key = joblib.hash([getattr(name, "name", name), repr(fleet), repr(sorted(options.items()))])
        return resumed(
            self.kept, f"{policy}.{key}", lambda: gpufleet.simulate(self.trace(name), fleet, policy, **options).summary
        )

    def pack(self, pods, policy, seed):
        nodes = self.folder / "alibaba-2023" / "openb_node_list_gpu_node.csv"
        return gpufleet.pack(self.pods(pods), nodes, policy, seed=seed)


def resumed(kept, name, measure):
    """The figures of that name in the folder `kept`, which are measured first if it lacks them."""
    path = kept and kept / f"{name}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    figures = measure()
    if path:
        with staged(kept) as scratch:
            (scratch / path.name).write_text(json.dumps(figures))
    return figures


def submit_repeats(pool, data, name, policy, **options):
    """Start what `compare --repeats 5` runs, and return a function that waits for the medians."""
    runs = [pool.submit(data.replay, name, policy, jitter=REPEAT_JITTER, seed=seed, **options) for seed in range(5)]

    def medians():
        found = sorted((run.result() for run in runs), key=lambda summary: summary["mean_delay"])
        figures = {key: median(each[key] for each in found) for key in FIGURES if found[0][key] is not None}
        return found[2] | figures | {"range": (found[0]["mean_delay"], found[-1]["mean_delay"]), "repeats": found}

    return medians

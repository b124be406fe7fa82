"""What moves and packing gain for jobs that want one NVLink domain."""

from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import polars as pl

import gpufleet
from benchmarks.output import span, table
from gpufleet.model.fleet import NVLINK, Cluster, Fleet, Node
from gpufleet.study.repeats import REPEAT_JITTER

JOBS, NODES_PER_DOMAIN, GPUS = 8000, 9, 8
NODES = 13 * NODES_PER_DOMAIN  # the fewest domains that have the 931 GPUs which these jobs ask for on average
ROWS = {  # whether jobs require a domain, the policy, which jobs are checkpointable, and settings
    "`auto`": (True, "auto", "all", {}),
    "`auto`, `room.moves=false`": (True, "auto", "all", {"room.moves": False}),
    "`auto`, nothing checkpointable": (True, "auto", "none", {}),
    "The same, `place.pack=none`": (True, "auto", "none", {"place.pack": "none"}),
    "`greedy`": (True, "greedy", "none", {}),
    "No job requires it: `auto`": (False, "auto", "none", {}),
    "No job requires it: `place.pack=none`": (False, "auto", "none", {"place.pack": "none"}),
}
_FITS_A_DOMAIN = pl.col("gpus").is_between(GPUS + 1, NODES_PER_DOMAIN * GPUS)


def _replay(path, policy, checkpointable, settings, seed):
    domain_of = {f"n{index}": str(index // NODES_PER_DOMAIN) for index in range(NODES)}
    nodes = (replace(Node.uniform(name, GPUS), domains=((NVLINK, domain),)) for name, domain in domain_of.items())
    options = {"checkpointable": checkpointable, "settings": settings, "jitter": REPEAT_JITTER, "seed": seed}
    run = gpufleet.simulate(path, Fleet((Cluster("venus", tuple(nodes)),)), policy, **options)
    gangs = run.jobs.filter(_FITS_A_DOMAIN)
    runs = run.allocations.join(gangs, on="job_id", how="semi").group_by("job_id", "run")
    in_one = runs.agg(in_one=pl.col("node").replace_strict(domain_of).n_unique() == 1)["in_one"].mean()
    return run.summary["mean_delay"], gangs["delay"].mean(), run.summary["restarts"], 100 * in_one


def freeing(data, pool):
    jobs = pl.read_csv(data.paths("venus")[0], n_rows=JOBS).rename({"gpu_num": "gpus"})
    with TemporaryDirectory() as folder:
        paths = {required: Path(folder, f"{required}.csv") for required in (False, True)}
        for required, path in paths.items():
            jobs.with_columns(required_topology=pl.when(_FITS_A_DOMAIN, required).then(pl.lit(NVLINK))).write_csv(path)
        pending = {
            name: [pool.submit(_replay, paths[required], *how, seed) for seed in range(5)]
            for name, (required, *how) in ROWS.items()
        }
        found = {name: [*zip(*(run.result() for run in runs), strict=True)] for name, runs in pending.items()}
    table(
        f"Venus in NVLink domains, with {len(jobs.filter(_FITS_A_DOMAIN))} gangs that fit one",
        [
            "Policy",
            "Mean delay",
            "Of the gangs",
            "Restarts",
            "% of gangs' runs in one domain",
            "Range of the gangs' delay",
        ],
        [[name, *map(median, each), span(each[1])] for name, each in found.items()],
    )

"""Small Slurm sites, and jobs on them."""

from pathlib import Path

import yaml

from gpufleet import read_fleet, simulate

from support.build import column, trace_of, write

NESTED = Path(__file__).parents[1] / "slurm_site" / "nested"
"""What Slurm 22.05 exported of a site with nested accounts."""


def site_of(nodes=2, **rules):
    """Nodes n0, n1 and so on, of 8 GPUs and 64 CPUs. `rules` are the parts of the cluster's `slurm` key."""
    pool = {"names": f"n[0-{nodes - 1}]", "gpus": 8, "gpu_type": "h100", "cpus": 64, "memory": "512Gi"}
    content = {"version": 1, "clusters": [{"name": "hpc", "nodes": [pool], "slurm": rules}]}
    return read_fleet(write("site.yaml", yaml.safe_dump(content)))


def job(name, submit_time, duration, gpus, **columns):
    return name, submit_time, duration, gpus, {"user": "ann", "team": "lab", "time_limit": duration} | columns


def starts(jobs, fleet, policy="slurm"):
    return column(simulate(trace_of(jobs), fleet, policy), "start_time")

"""On a Slurm site, a replay puts higher partition tiers and QOS first, as the service does."""

import polars as pl

from gpufleet.formats.trace.groups import alternatives
from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.slurm.priority import queue_priority
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, Request
from gpufleet.model.recipe import Recipe

_KEYS = ["cluster", "allowed_clusters", "user", "team", "partition", "qos"]  # which settle a job's rules


def with_site_priorities(rows: pl.DataFrame, fleet: Fleet, recipe: Recipe) -> pl.DataFrame:
    """Slurm's own order weighs them itself, and a trace with priorities, such as an export, has them already."""
    has_site = any(cluster.slurm for cluster in fleet.clusters)
    if not has_site or recipe.steps["order"].use == "multifactor" or (rows["priority"] != 0).any():
        return rows
    sites, distinct, priorities = Ledger(fleet, is_empty_copy=True).sites, rows.select(_KEYS).unique(), []
    for cluster, allowed, user, team, partition, qos in distinct.iter_rows():
        job = Job("", 0.0, Request((), alternatives(allowed)), cluster, user, team, partition=partition, qos=qos)
        priorities.append(queue_priority(limits.rules, job) if (limits := sites.of(job)) else 0)
    by_keys = distinct.with_columns(priority=pl.Series(priorities, dtype=pl.Int64))
    return rows.with_columns(rows.select(_KEYS).join(by_keys, _KEYS, "left", maintain_order="left")["priority"])

"""A trace as one replay meets it: compressed, jittered, in order, and split into what a policy may see and not."""

from collections.abc import Iterator
from functools import cache
from itertools import starmap
from typing import Any

import numpy as np
import polars as pl

from gpufleet.formats.trace import Trace
from gpufleet.formats.trace.groups import alternatives, group_defaults, parse_groups
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, Request
from gpufleet.model.units import GPU
from gpufleet.replay.options import Options
from gpufleet.translate.kubernetes.nodes import REPLICAS
from gpufleet.translate.slurm.nodes import SHARDS

DECIMALS = 6  # times are kept to the microsecond

# The fields of `Job` that a trace gives, in order, after its request.
_LABELS = "cluster user team name priority time_limit checkpointable comm_share profile may_burst data".split()  # noqa: SIM905
_REQUEST = ["gpus", "cpus", "memory", "workers", "task_groups", "allowed_clusters", "network", "collective"]
_REQUEST += ["gpu_type", "spread", "required_topology", "preferred_topology"]

_MIX = {"halving-doubling": 0.5, "all-to-all": 0.3, "ring": 0.2}  # for jobs whose GPUs are a power of two


def with_homes(trace: Trace, fleet: Fleet) -> pl.DataFrame:
    """A file with no cluster column belongs to the cluster that its name is."""
    named = pl.col("stem").is_in([cluster.name for cluster in fleet.clusters])
    return trace.jobs.with_columns(cluster=pl.when(named).then("stem").otherwise("cluster"))


def arrange(trace: Trace, fleet: Fleet, options: Options) -> pl.DataFrame:
    """The trace's rows in order of submission, ties in file order, with the first at time 0."""
    rows = _with_fractions(with_homes(trace, fleet), fleet)
    if options.routing == "home":
        _check_homes(rows, fleet)
    times = rows["submit_time"].to_numpy()
    times = (times - times.min()) / options.compress
    if options.jitter:
        times = times + np.random.default_rng(options.seed).uniform(0, options.jitter, len(times)).round(3)
    rows = rows.with_columns(submit_time=(times - times.min()).round(DECIMALS))
    if options.checkpointable:
        rows = rows.with_columns(checkpointable=options.checkpointable == "all")
    rows = rows.with_columns(pl.col("comm_share").fill_null(options.comm_share), _collectives(len(rows), options))
    return rows.sort("submit_time", maintain_order=True)


def _with_fractions(rows: pl.DataFrame, fleet: Fleet) -> pl.DataFrame:
    """Only the fleet says what part of a GPU a Slurm shard is, or a pod's GPU on a time-sliced node."""
    labels = [(node.name, key, value) for node in fleet.nodes for key, value in node.labels if value.isdecimal()]
    shards = min((int(value) for _, key, value in labels if key == SHARDS), default=0)
    replicas = {node: int(value) for node, key, value in labels if key == REPLICAS}
    if not shards and not replicas:
        return rows
    workers, has_shards = pl.col("workers").clip(1), pl.col("shards") > 0
    parts = pl.when(has_shards).then(pl.col("shards")).otherwise(pl.col("gpus") // GPU) / workers
    per_gpu = pl.when(has_shards).then(shards).otherwise(pl.col("ran_on_node").replace_strict(replicas, default=0))
    each = pl.when(parts < per_gpu).then((parts * GPU // per_gpu).clip(1)).otherwise((parts / per_gpu).ceil() * GPU)
    known = (per_gpu > 0) & (pl.col("task_groups") == "")
    return rows.with_columns(gpus=pl.when(known).then(each * workers).otherwise("gpus").cast(pl.Int64))


def _collectives(count: int, options: Options) -> pl.Expr:
    named, gpus = pl.col("collective").replace("", options.collective), pl.col("gpus") // GPU
    drawn = np.random.default_rng([options.seed, 1]).choice(len(_MIX), count, p=list(_MIX.values()))
    mixed = pl.when(gpus.bitwise_count_ones() == 1).then(pl.Series(list(_MIX))[drawn]).otherwise(pl.lit("ring"))
    return pl.when(named == "mix").then(mixed).otherwise(named).alias("collective")


def _check_homes(rows: pl.DataFrame, fleet: Fleet) -> None:
    """A few jobs from unknown clusters are rejected one by one, but all of them means the wrong fleet."""
    names = [cluster.name for cluster in fleet.clusters]
    if not rows["cluster"].is_in(names if len(names) > 1 else [*names, ""]).any():
        example = f"such as '{rows['cluster'][0]}' " if rows["cluster"][0] else ""
        raise InputError(
            f"--routing home needs each job's cluster {example}to be one of the fleet's ({', '.join(names)[:200]}). "
            "Give the trace a cluster column with those names, or use --routing any."
        )


def jobs_of(rows: pl.DataFrame) -> Iterator[Job]:
    labels = rows.select(_LABELS).iter_rows()
    for job_id, time, request, rest in zip(rows["job_id"], rows["submit_time"], requests_in(rows), labels, strict=True):
        yield Job(job_id, time, request, *rest)


def requests_in(rows: pl.DataFrame) -> Iterator[Request]:
    @cache
    def request(gpus: int, cpus: int, memory: int, workers: int, groups: str, clusters: str, *more: Any) -> Request:
        network, collective, *placement = more
        if groups:
            return Request(parse_groups(groups), alternatives(clusters), network, collective)
        rules = group_defaults(*placement)
        request = Request.simple(
            gpus, cpus, memory, workers, rules.gpu_types, alternatives(clusters), network, collective
        )
        fields = {name: getattr(rules, name) for name in ("spread", "topology", "topology_required")}
        return request.map_groups(lambda group: group._replace(**fields))

    return starmap(request, rows.select(_REQUEST).iter_rows())

"""A trace as one replay meets it: compressed, jittered, in order, and split into what a policy may see and not."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from gpufleet.formats.trace import Trace
from gpufleet.formats.trace.groups import (
    DEFAULT_COLUMNS,
    alternatives,
    group_defaults,
    parse_groups,
    parse_limits,
    parse_selector,
)
from gpufleet.formats.trace.importers.sacct.on_fleet import with_requests_on
from gpufleet.formats.trace.importers.sacct.runaways import with_runaways_ended
from gpufleet.ledger.ledger import Ledger
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, Request
from gpufleet.model.units import GPU
from gpufleet.replay.arrays import with_arrays, with_throttles
from gpufleet.replay.dependencies import in_order_of_submission, with_dependencies
from gpufleet.replay.options import Options
from gpufleet.replay.pods import as_on_their_nodes, with_their_teams
from gpufleet.translate.kubernetes.nodes import REPLICAS
from gpufleet.translate.slurm.nodes import PARTITION

DECIMALS = 6  # times are kept to the microsecond
JOBS_IN_A_CHUNK = 20_000  # bounds the memory that jobs and their history take as objects

# The fields of `Job` that a trace gives, in order, after its request.
_LABELS = "cluster user team name priority time_limit checkpointable comm_share profile may_burst data".split()  # noqa: SIM905
_LABELS += ["partition", "qos", "periodic_checkpoints", "checkpoint_interval", "ran_on"]

_MIX = {"halving-doubling": 0.5, "all-to-all": 0.3, "ring": 0.2}  # for jobs whose GPUs are a power of two


class Chunk(NamedTuple):
    """The next jobs of a trace, and the time at which the one after them is submitted."""

    jobs: list[Job]
    durations: list[float]
    until: float


def with_homes(trace: Trace, fleet: Fleet) -> pl.DataFrame:
    """A file with no cluster column belongs to the cluster that its name is."""
    named = pl.col("stem").is_in([cluster.name for cluster in fleet.clusters])
    return trace.jobs.with_columns(cluster=pl.when(named).then("stem").otherwise("cluster"))


def arrange(trace: Trace, fleet: Fleet, options: Options) -> pl.DataFrame:
    """The trace's rows in order of submission, ties in file order, with the first at time 0."""
    rows = with_their_teams(as_on_their_nodes(with_homes(trace, fleet), fleet), fleet)
    rows = _with_partitions(_with_fractions(rows, fleet), fleet)
    rows = with_requests_on(fleet, with_runaways_ended(fleet, rows))
    if options.routing == "home":
        _check_homes(rows, fleet)
    rows = with_throttles(rows, fleet)
    times = rows["submit_time"].to_numpy()
    times = (times - times.min()) / options.compress
    if options.jitter:
        times = times + np.random.default_rng(options.seed).uniform(0, options.jitter, len(times)).round(3)
    rows = rows.with_columns(submit_time=(times - times.min()).round(DECIMALS))
    if options.checkpointable:
        rows = rows.with_columns(
            checkpointable=options.checkpointable != "none", periodic_checkpoints=options.checkpointable == "periodic"
        )
    rows = rows.with_columns(pl.col("checkpoint_interval").fill_null(options.checkpoint_interval))
    rows = rows.with_columns(pl.col("comm_share").fill_null(options.comm_share), _collectives(len(rows), options))
    return in_order_of_submission(rows)


def _with_fractions(rows: pl.DataFrame, fleet: Fleet) -> pl.DataFrame:
    """Only the fleet says what part of a GPU a pod's GPU is on a time-sliced node."""
    labels = ((node.name, key, value) for node in fleet.nodes for key, value in node.labels if value.isdecimal())
    if not (replicas := {node: int(value) for node, key, value in labels if key == REPLICAS}):
        return rows
    workers = pl.col("workers").clip(1)
    parts, per_gpu = pl.col("gpus") // GPU / workers, pl.col("ran_on_node").replace_strict(replicas, default=0)
    each = pl.when(parts < per_gpu).then((parts * GPU // per_gpu).clip(1)).otherwise((parts / per_gpu).ceil() * GPU)
    known = (per_gpu > 0) & (pl.col("task_groups") == "")
    return rows.with_columns(gpus=pl.when(known).then(each * workers).otherwise("gpus").cast(pl.Int64))


def _with_partitions(rows: pl.DataFrame, fleet: Fleet) -> pl.DataFrame:
    """A Slurm job keeps to its partition, if the fleet has that and gives the partitions of all its nodes."""
    if any(cluster.slurm and cluster.slurm.partitions for cluster in fleet.clusters):
        return _within_sites(rows, fleet)
    keys = [{key for key, _ in labels if key.startswith(PARTITION)} for labels in {n.labels for n in fleet.nodes}]
    if not all(keys):
        return rows
    selectors = {key.removeprefix(PARTITION): f"{key}=true" for each in keys for key in each}
    return rows.with_columns(
        node_selector=pl.col("partition").replace_strict(selectors, default=pl.col("node_selector"))
    )


def _within_sites(rows: pl.DataFrame, fleet: Fleet) -> pl.DataFrame:
    """Each job keeps to the partition that its site's rules give it, on top of any selector of its own."""
    sites, keys = Ledger(fleet, is_empty_copy=True).sites, ["cluster", "allowed_clusters", "partition"]
    distinct, selectors = rows.select(keys).unique(), []
    for cluster, allowed, name in distinct.iter_rows():
        job = Job("", 0.0, Request((), alternatives(allowed)), cluster=cluster, partition=name)
        partition = limits.rules.of(job).partition if (limits := sites.of(job)) else None
        selectors.append("=".join(partition.label) if partition and partition.name else "")
    added = rows.select(keys).join(
        distinct.with_columns(added=pl.Series(selectors)), keys, "left", maintain_order="left"
    )
    both = pl.concat_str(pl.col("node_selector"), added["added"], separator=",").str.strip_chars(",")
    # sacct lists several partitions for a job that ran only if its components were in different ones.
    across = (pl.col("slurm_components") != "") & pl.col("partition").str.contains(",", literal=True)
    return rows.with_columns(node_selector=pl.when(across).then("node_selector").otherwise(both))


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
    shared: dict[tuple[object, ...], tuple[Any, ...]] = {}  # or each job would hold its own copy of every label
    labels = (shared.setdefault(row, row) for row in rows.select(_LABELS).iter_rows())
    jobs = (
        Job(job_id, time, request, *rest)
        for job_id, time, request, rest in zip(
            rows["job_id"], rows["submit_time"], requests_in(rows), labels, strict=True
        )
    )
    return with_dependencies(with_arrays(_with_goals(jobs, rows), rows), rows)


def chunks_of(rows: pl.DataFrame) -> Iterator[Chunk]:
    """Jobs are made only as a replay comes to them. Those that are submitted at one time stay together."""
    jobs, times = jobs_of(rows), rows["submit_time"].to_numpy()
    firsts = {0, *np.searchsorted(times, times[::JOBS_IN_A_CHUNK]).tolist()}
    for first, last in pairwise([*sorted(firsts), len(rows)]):
        until = float(times[last]) if last < len(rows) else math.inf
        yield Chunk(list(islice(jobs, last - first)), rows["duration"][first:last].to_list(), until)


def _with_goals(jobs: Iterator[Job], rows: pl.DataFrame) -> Iterator[Job]:
    if "max_latency" not in rows.columns or not (rows["max_latency"].sum() or rows["min_throughput"].sum()):
        return jobs
    goals = zip(jobs, rows["max_latency"], rows["min_throughput"], strict=True)
    return (replace(job, max_latency=latency, min_throughput=throughput) for job, latency, throughput in goals)


class _RequestColumns(NamedTuple):
    gpus: int
    cpus: int
    memory: int
    workers: int
    gpu_type: str
    spread: bool
    required_topology: str
    preferred_topology: str
    segment_size: int
    segment_topology: str
    max_domains: str
    task_groups: str
    allowed_clusters: str
    network: str
    collective: str
    node_selector: str


def requests_in(rows: pl.DataFrame) -> Iterator[Request]:
    """Jobs that request the same share one `Request`."""
    fields = _RequestColumns._fields
    distinct = rows.select(fields).unique()
    requests = [_request(_RequestColumns(*row)) for row in distinct.iter_rows()]
    positions = rows.select(fields).join(distinct.with_row_index(), fields, "left", maintain_order="left")["index"]
    return map(requests.__getitem__, positions.to_list())


def _request(row: _RequestColumns) -> Request:
    if row.task_groups:
        groups = parse_groups(row.task_groups)
    else:
        (sized,) = Request.simple(row.gpus, row.cpus, row.memory, row.workers).groups
        group = group_defaults(*(getattr(row, column) for column in DEFAULT_COLUMNS))
        groups = (
            group._replace(
                count=sized.count, gpus=sized.gpus, cpus=sized.cpus, memory=sized.memory, splits=sized.splits
            ),
        )
    return Request(
        groups,
        alternatives(row.allowed_clusters),
        row.network,
        row.collective,
        parse_selector(row.node_selector),
        parse_limits(row.max_domains),
    )

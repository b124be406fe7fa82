"""A trace as one replay meets it: compressed, jittered, in order, and split into what a policy may see and not."""

from collections.abc import Iterator
from functools import cache
from itertools import starmap

import numpy as np
import polars as pl

from gpufleet.formats.trace import Trace
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, Request
from gpufleet.model.units import GPU
from gpufleet.replay.options import Options

DECIMALS = 6  # times are kept to the microsecond

# The fields of `Job` that a trace gives, in order, after its request.
_LABELS = "cluster user team name priority time_limit checkpointable comm_share profile may_burst data".split()  # noqa: SIM905

_MIX = {"halving-doubling": 0.5, "all-to-all": 0.3, "ring": 0.2}  # for jobs whose GPUs are a power of two


def with_homes(trace: Trace, fleet: Fleet) -> pl.DataFrame:
    """A file with no cluster column belongs to the cluster that its name is."""
    named = pl.col("stem").is_in([cluster.name for cluster in fleet.clusters])
    return trace.jobs.with_columns(cluster=pl.when(named).then("stem").otherwise("cluster"))


def arrange(trace: Trace, fleet: Fleet, options: Options) -> pl.DataFrame:
    """The trace's rows in order of submission, ties in file order, with the first at time 0."""
    rows = with_homes(trace, fleet)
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
    def request(gpus: int, cpus: int, memory: int, workers: int, types: str, clusters: str, *links: str) -> Request:
        network, collective = links
        places = _alternatives(types), _alternatives(clusters)
        return Request.simple(gpus, cpus, memory, workers, *places, network, collective)

    asked = rows.select("gpus", "cpus", "memory", "workers", "gpu_type", "allowed_clusters", "network", "collective")
    return starmap(request, asked.iter_rows())


def _alternatives(text: str) -> tuple[str, ...]:
    return tuple(sorted({part.strip() for part in text.split("|")} - {""}))

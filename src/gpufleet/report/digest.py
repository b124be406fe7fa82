"""Summarises a run into the data that the report draws. Its size does not depend on the number of jobs or nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from gpufleet.formats.run import Run
from gpufleet.ledger.quotas import Quotas
from gpufleet.ledger.transaction import Transaction
from gpufleet.ledger.weights import TypeWeights
from gpufleet.model.arrays import Floats
from gpufleet.model.fleet import Fleet
from gpufleet.model.units import GPU, HOUR
from gpufleet.replay.timeline import StepFunction, Timeline, changes_of
from gpufleet.report.fabric import FabricPicture, fabric_pictures
from gpufleet.report.network import LinkMap, link_map, slowed_jobs
from gpufleet.report.spending import Spending, spending_of

_BINS, _MAP_ROWS, _MOST_GROUPS, _LISTED_JOBS = 240, 96, 20, 10
_SIZES = {0: "no GPU", 0.001: "a share", 1: "1", 2: "2–4", 5: "5–8", 9: "9–31", 32: "32–127", 128: "128+"}  # noqa: RUF001
_MOST_POINTS = 1500

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Recorded:
    """The jobs whose real wait is known. `sample` has the recorded and the replayed delay of some."""

    tail: tuple[Floats, Floats]
    replayed_tail: tuple[Floats, Floats]
    sample: pl.DataFrame


@dataclass(frozen=True)
class RunSeries:
    """Every series has one value for each of `times`, the middles of equal bins."""

    summary: dict[str, Any]
    fleet_size: dict[str, int]
    delay_by_size: dict[str, float]
    grouped_by: str
    groups: Rows
    delay_tail: tuple[Floats, Floats]  # delays, and the share of jobs delayed by more than each
    recorded: Recorded | None
    times: Floats
    series: dict[str, Floats]
    gangs_that_fit: dict[int, Floats]
    cluster_use: dict[str, Floats]
    node_use: dict[str, Floats]
    hours_by_cause: dict[str, float]
    longest_waits: Rows
    left_out: Rows
    slowed_jobs: pl.DataFrame
    link_map: LinkMap | None
    fabrics: list[FabricPicture]
    spending: Spending | None


def digest(run: Run) -> RunSeries:
    timeline = Timeline(run)
    edges = np.linspace(0, timeline.span, _BINS + 1)
    done = run.jobs.filter(pl.col("state") == "finished")
    grouped_by = next((name for name in ("team", "cluster", "user") if done[name].n_unique() > 1), "team")
    series = {
        "utilization": timeline.utilization().means(edges),
        "waiting": StepFunction(changes_of(run.waits, pl.repeat(1, pl.len()))).means(edges),
        "fragmentation": timeline.fragmentation().means(edges),
        "imbalance": timeline.imbalance().means(edges),
    }
    times = (edges[:-1] + edges[1:]) / 2
    gpu_nodes = sum(node.gpus > 0 for node in run.fleet.nodes)
    left_out = run.jobs.filter(pl.col("state") != "finished").group_by("state", "reason", maintain_order=True)
    return RunSeries(
        summary=run.summary,
        fleet_size={"gpus": run.fleet.gpus, "gpu_nodes": gpu_nodes, "clusters": len(run.fleet.clusters)},
        delay_by_size=_delay_by_size(done),
        grouped_by=grouped_by,
        groups=_groups(done, grouped_by, timeline),
        delay_tail=_delay_tail(done["delay"]),
        recorded=_recorded(done) if run.summary.get("recorded") else None,
        times=times,
        series=series,
        gangs_that_fit=timeline.gangs_that_fit(times),
        cluster_use=_use(timeline, edges, pl.col("cluster").rle_id(), pl.col("cluster")),
        node_use=_use(timeline, edges, pl.int_range(pl.len()), _node_label(timeline)),
        hours_by_cause=_hours_by_cause(run),
        longest_waits=done.filter(pl.col("delay") > 0)
        .sort("delay", descending=True, maintain_order=True)
        .head(_LISTED_JOBS)
        .to_dicts(),
        left_out=left_out.agg(jobs=pl.len(), example=pl.first("job_id"))
        .sort("jobs", descending=True, maintain_order=True)
        .head(_LISTED_JOBS)
        .to_dicts(),
        slowed_jobs=slowed_jobs(run),
        link_map=link_map(run),
        fabrics=fabric_pictures(run),
        spending=spending_of(run, grouped_by),
    )


def _delay_by_size(done: pl.DataFrame) -> dict[str, float]:
    size = np.searchsorted(list(_SIZES), done["gpus"].to_numpy(), side="right") - 1
    means = done.with_columns(size=size).group_by("size").agg(pl.mean("delay")).sort("size")
    return {list(_SIZES.values())[size]: delay for size, delay in means.iter_rows()}


def _weighted(allocations: pl.DataFrame, fleet: Fleet) -> tuple[pl.DataFrame, float]:
    """The allocations and the fleet's GPUs, counted as quotas count them."""
    if not (weights := TypeWeights(fleet.gpu_weights)):
        return allocations, fleet.gpus
    rows = [
        (cluster, name, str(index), weights.of_type(device.type))
        for (cluster, name), node in zip(fleet.node_names, fleet.nodes, strict=True)
        for index, device in enumerate(node.devices)
    ]
    devices = pl.DataFrame(rows, ["cluster", "node", "devices", "weight"], orient="row")
    each = allocations.with_columns(pl.col("devices").str.split(" "))
    each = each.with_columns(pl.col("gpus") / pl.col("devices").list.len()).explode("devices")
    each = each.join(devices, on=["cluster", "node", "devices"]).with_columns(pl.col("gpus") * pl.col("weight"))
    return each, sum(row[-1] for row in rows)


def _groups(done: pl.DataFrame, column: str, timeline: Timeline) -> Rows:
    """The groups that ask for most GPU time, with the share of the fleet that each held while jobs were arriving."""
    named = done.with_columns(group=pl.col(column).replace("", "(none)"))
    within = pl.col("end_time").clip(0, timeline.span) - pl.col("start_time").clip(0, timeline.span)
    owned = timeline.allocations.filter(pl.col("node") != "")
    owned, gpus = _weighted(owned, timeline.fleet)
    held = (
        owned.select("job_id", "gpus", "start_time", "end_time")
        .join(named.select("job_id", "group"), on="job_id")
        .group_by("group")
    )
    shares = held.agg(share=(pl.col("gpus") * within).sum() / (gpus * timeline.span))
    tree = Quotas(timeline.fleet.queues if column == "team" else (), Transaction())
    quotas = {team: tree.own_quota(team) / GPU / gpus for team in tree.queues}
    groups = named.group_by("group").agg(
        jobs=pl.len(),
        mean_delay=pl.mean("delay"),
        max_delay=pl.max("delay"),
        asked=(pl.col("gpus") * pl.col("duration")).sum(),
    )
    groups = groups.join(shares, on="group", how="left").with_columns(pl.col("share").fill_null(0.0))
    largest = groups.sort("asked", "group", descending=[True, False]).head(_MOST_GROUPS)
    return [row | {"name": row["group"], "quota": quotas.get(row["group"])} for row in largest.to_dicts()]


def _recorded(done: pl.DataFrame) -> Recorded | None:
    jobs = done.select("job_id", "recorded_delay", "delay").drop_nulls()
    if jobs.is_empty():
        return None
    sample = jobs.gather_every(-(-len(jobs) // _MOST_POINTS))
    return Recorded(_delay_tail(jobs["recorded_delay"]), _delay_tail(jobs["delay"]), sample)


def _delay_tail(of_jobs: pl.Series) -> tuple[Floats, Floats]:
    delays = np.sort(of_jobs.to_numpy())
    points = np.geomspace(1, delays.max(initial=10.0), 120)
    return points, 1 - np.searchsorted(delays, points, side="right") / max(len(delays), 1)


def _node_label(timeline: Timeline) -> pl.Expr:
    return pl.format("{}/{}", "cluster", "node") if timeline.nodes["node"].is_duplicated().any() else pl.col("node")


def _use(timeline: Timeline, edges: Floats, unit: pl.Expr, label: pl.Expr) -> dict[str, Floats]:
    """The share of GPUs held in each unit. Neighbours share a row, under the first one's label, if there are many."""
    nodes = timeline.nodes.filter(pl.col("size") >= GPU).with_columns(unit=unit.cast(pl.Int64), label=label)
    nodes = nodes.with_columns(row=pl.col("unit") // (pl.max("unit") // _MAP_ROWS + 1))
    held = timeline.holdings.join(nodes.select("number", "row"), on="number").partition_by("row", as_dict=True)
    rows = nodes.group_by("row", maintain_order=True).agg(pl.first("label"), pl.sum("size"))
    return {
        label: StepFunction(held.get((row,), timeline.holdings.clear())).means(edges) / size
        for row, label, size in rows.iter_rows()
    }


def _hours_by_cause(run: Run) -> dict[str, float]:
    """How many jobs of each request class waited over time, counted towards its cause at that time."""
    lengths = changes_of(run.waits, pl.repeat(1, pl.len(), dtype=pl.Int64), "line")
    events = pl.concat([run.reasons.select("line", "time", "cause"), lengths], how="diagonal")
    events = events.sort("line", "time", maintain_order=True).select(
        pl.col("cause").forward_fill().over("line"),
        hours=(pl.col("change").fill_null(0).cum_sum() * -pl.col("time").diff(-1)).over("line") / HOUR,
    )
    totals = events.drop_nulls().group_by("cause").agg(pl.sum("hours")).filter(pl.col("hours") > 0)
    return dict(totals.sort("cause").iter_rows())

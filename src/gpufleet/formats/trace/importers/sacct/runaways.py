"""Records that Slurm never closed, known by the later jobs that were given their GPUs."""

import polars as pl

from gpufleet.formats.trace.importers.sacct.on_fleet import hosts_in
from gpufleet.formats.trace.importers.sacct.resources import parse_components
from gpufleet.model.fleet import Fleet


def with_runaways_ended(fleet: Fleet, rows: pl.DataFrame) -> pl.DataFrame:
    """A job that is listed as running ends when its node first holds more GPUs than it has. `runaway` marks those."""
    ends = _ends(_holdings(fleet, rows)) if rows["still_running"].any() else {}
    if not ends:
        return rows.with_columns(runaway=False)
    end = pl.col("job_id").replace_strict(ends, default=None, return_dtype=pl.Float64)
    return rows.with_columns(
        duration=pl.coalesce(end - pl.col("submit_time") - pl.col("recorded_delay"), "duration"),
        runaway=end.is_not_null(),
    )


def _holdings(fleet: Fleet, rows: pl.DataFrame) -> pl.DataFrame:
    """The fewest whole GPUs that each job can have had on each of its nodes, and the node's `size`."""
    known = {text: parse_components(text) for text in rows["slurm_components"].unique() if text}
    gpus = {text: each[0].gpus for text, each in known.items() if len(each) == 1}
    start = pl.col("submit_time") + pl.col("recorded_delay")
    jobs = rows.select(
        "job_id",
        "cluster",
        "still_running",
        "ran_on_node",
        start=start,
        end=start + pl.col("duration"),
        gpus=pl.col("slurm_components").replace_strict(gpus, default=0, return_dtype=pl.Int64),
    ).filter(pl.col("gpus") > 0, pl.col("end") > pl.col("start"))
    jobs = jobs.filter(pl.col("end") > pl.col("start").filter("still_running").min())
    lists = jobs["ran_on_node"].unique()
    hosts = pl.DataFrame([lists, pl.Series("node", map(hosts_in, lists), pl.List(pl.String))])
    held = jobs.join(hosts, "ran_on_node").explode("node").drop_nulls("node")
    # The fleet of a replay may not be the one that the jobs ran on, so no node is smaller than the records prove.
    sizes = {node.name: node.gpus for node in fleet.nodes}
    mean = (pl.col("gpus") / pl.len().over("job_id")).ceil().cast(pl.Int64)
    held = held.with_columns(mean=mean, named=pl.col("node").replace_strict(sizes, default=None, return_dtype=pl.Int64))
    held = held.with_columns(size=pl.coalesce("named", pl.max("mean").clip(max(sizes.values(), default=0))))
    on_others = pl.sum("size").over("job_id") - pl.col("size")
    return held.with_columns(gpus=pl.min_horizontal("mean", pl.col("gpus") - on_others).clip(0))


def _ends(held: pl.DataFrame) -> dict[str, float]:
    node, is_open = ["cluster", "node"], pl.col("still_running")
    changes = pl.concat(
        [
            held.filter(~is_open).with_columns(time="end", change=-pl.col("gpus")),
            held.with_columns(time="start", change="gpus"),
        ]
    ).sort("time", "change", "job_id")
    closed = pl.when(is_open).then(0).otherwise("change").cum_sum().max()
    changes = changes.with_columns(size=pl.max_horizontal("size", closed.over(node), pl.max("gpus").over(node)))
    overfull = changes.filter((pl.col("change").cum_sum() > pl.col("size")).any().over(node))

    ends: dict[str, float] = {}
    for part in overfull.partition_by(node):
        running, total = list[tuple[str, int]](), 0
        for job, time, change, size, opens in part["job_id", "time", "change", "size", "still_running"].iter_rows():
            total += change
            while total > size and running:  # the oldest is the likeliest
                runaway, gpus = running.pop(0)
                ends[runaway], total = min(time, ends.get(runaway, time)), total - gpus
            if opens and change:
                running.append((job, change))
    return ends

"""The report's part on shared links and GPUs: who was slowed, and which links carried the load."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np
import polars as pl

from gpufleet.formats.run import Run, Summary
from gpufleet.model.arrays import Floats
from gpufleet.report.fabric import with_loads
from gpufleet.report.figures import COLOURS, INK, Figure, figure, log_time_axis, named_rows, row, short, text, titled
from gpufleet.report.wording import label, span

_MOST_JOBS, _MOST_ROWS, _MOST_COLUMNS = 1500, 96, 128


@dataclass(frozen=True)
class LinkMap:
    """Where there are too many links, a cell has the busiest of its neighbours."""

    leaves: list[str]
    uplinks: list[str]
    loads: Floats
    measure: str  # of the loads, in words
    merged: bool


def link_map(run: Run) -> LinkMap | None:
    """None if no link of a leaf carried anything, since the chart would be blank."""
    of_leaves, measure = with_loads(run.links.filter(tier=1))
    if not (of_leaves["load"] > 0).any():
        return None
    several = run.links["cluster"].n_unique() > 1
    links = of_leaves.with_columns(
        row=pl.struct("cluster", "leaf").rle_id(),
        column=pl.int_range(pl.len()).over("cluster", "leaf"),
        leaf=pl.format("{}/{}", "cluster", "leaf") if several else "leaf",
        uplink=pl.format("{}.{}", "spine", "link") if run.links["link"].max() else pl.col("spine").cast(pl.String),
    ).with_columns(
        pl.col("row") // (pl.max("row") // _MOST_ROWS + 1),
        pl.col("column") // (pl.max("column") // _MOST_COLUMNS + 1),
    )
    leaves, uplinks = (
        links.unique(axis, keep="first").sort(axis)[name].to_list()
        for axis, name in (("row", "leaf"), ("column", "uplink"))
    )
    loads = np.zeros((len(leaves), len(uplinks)))
    np.maximum.at(loads, (links["row"].to_numpy(), links["column"].to_numpy()), links["load"].to_numpy())
    return LinkMap(leaves, uplinks, loads, measure, merged=loads.size < len(links))


def slowed_jobs(run: Run) -> pl.DataFrame:
    """The jobs that were slowed most, each with the time that it queued."""
    waited = run.waits.group_by("job_id").agg(waited=(pl.col("end_time") - pl.col("start_time")).sum())
    slowed = run.jobs.filter(pl.col("slowdown_seconds") >= 1).sort("slowdown_seconds", "job_id", descending=True)
    chosen = slowed.head(_MOST_JOBS).join(waited, on="job_id", how="left", maintain_order="left")
    return chosen.select("job_id", "gpus", "slowdown_seconds", pl.col("waited").fill_null(0.0))


def delay_parts(summaries: list[Summary]) -> Figure:
    names = list(map(label, summaries))
    parts = {
        "Queueing": [summary["mean_wait"] or 0.0 for summary in summaries],
        "Slowdown": [summary["mean_slowdown"] or 0.0 for summary in summaries],
    }
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            "y": list(map(row, names)),
            "x": short(max(value, 1.0) for value in values),
            "text": [span(value) for value in values],
            "hoverinfo": "y+text+name",
            "marker": {"color": INK, "size": 11, "symbol": symbol},
        }
        for (name, values), symbol in zip(parts.items(), ("circle-open", "diamond"), strict=True)
    ]
    y, height = named_rows(names, least_height=40)
    return figure(traces, log_time_axis("Mean for a job", floor="≤ 1 s"), y, height=height)


def slowdown_against_queueing(summaries: list[Summary], jobs: list[pl.DataFrame]) -> Figure:
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": text(label(summary)),
            "x": short(rows["waited"].clip(1)),
            "y": short(rows["slowdown_seconds"]),
            "text": [f"job {text(job)}, {gpus:g} GPUs" for job, gpus in rows.select("job_id", "gpus").iter_rows()],
            "hoverinfo": "text+name",
            "marker": {"color": colour, "size": 5, "opacity": 0.6},
        }
        for summary, rows, colour in zip(summaries, jobs, cycle(COLOURS))
    ]
    return figure(traces, log_time_axis("Queueing", floor="≤ 1 s"), log_time_axis("Slowdown"))


def link_loads(links: LinkMap) -> Figure:
    """The colours span the loads that there were. On a fixed scale, a quiet fabric would have none."""
    heat = {
        "type": "heatmap",
        "x": links.uplinks,
        "y": list(map(row, links.leaves)),
        "z": list(map(short, links.loads)),
        "zmin": 0,
        "zmax": short([links.loads.max()])[0],
        "colorscale": [[0, "var(--idle)"], [0.5, "var(--warm)"], [1, "var(--alarm)"]],
        "colorbar": {"thickness": 12, "tickformat": ".2~g", "title": {"text": "flows"}},
        "hovertemplate": "%{y} to spine %{x}: %{z} flows<extra></extra>",
    }
    y, height = named_rows(links.leaves, lines=1)
    return figure([heat], titled("Spine", type="category", ticks=""), y, height=min(max(height, 170), 520))

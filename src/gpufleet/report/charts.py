"""The charts of delay and of the fleet's use."""

from collections.abc import Callable
from itertools import cycle

import numpy as np

from gpufleet.model.arrays import Floats
from gpufleet.model.reason import Cause
from gpufleet.report.digest import Recorded, RunSeries
from gpufleet.report.figures import (
    COLOURS,
    FAINT,
    INK,
    Figure,
    clock,
    figure,
    line,
    log_time_axis,
    named_rows,
    row,
    short,
    text,
    titled,
)
from gpufleet.report.wording import label, span

CAUSES = {
    Cause.CAPACITY: ("Too few GPUs free", "var(--accent)"),
    Cause.FRAGMENTATION: ("Free GPUs scattered", "#d55e00"),
    Cause.CPU_OR_MEMORY: ("No CPUs or memory", "#cc79a7"),
    Cause.NETWORK: ("No leaf or links free", "#56b4e9"),
    Cause.NETWORK_DOWN: ("Switch or link down", "var(--full)"),
    Cause.TOPOLOGY: ("No room in one domain", "#5e3c99"),
    Cause.CLOUD_FULL: ("Clouds full", "#b8ab00"),
    Cause.SPENDING_CAP: ("Spending cap", INK),
    Cause.GPU_HOUR_BUDGET: ("Team's budget of GPU-hours", "#e7298a"),
    Cause.MONEY_BUDGET: ("Team's budget of money", "#66a61e"),
    Cause.BEHIND: ("Behind a blocked job", "#7a828c"),
    Cause.RESERVED: ("Reserved for another", "#009e73"),
    Cause.DEPENDENCY: ("Waiting for another job", "#c5cad1"),
    Cause.TEAM_LIMIT: ("Team at its limit", "#e69f00"),
    Cause.WEIGHTED_LIMIT: ("Team at its limit for that type", "#fdb863"),
    Cause.BUDGET_HELD: ("Budget in doubt after a restore", "#bcbd8b"),
    Cause.ARRAY_LIMIT: ("Array at its throttle", "#5ab4ac"),
    Cause.QOS_LIMIT: ("QOS at its limit", "#8c510a"),
    Cause.ASSOCIATION_LIMIT: ("Account or user at its limit", "#762a83"),
    Cause.NEXT_SAVE: ("Waiting for a job to save", "#a6d96a"),
    Cause.FASTER_GPU: ("Waiting for a better type of GPU", "#1b7837"),
    Cause.NEXT_ROUND: ("Waiting for the next round", "#bf812d"),
    Cause.DRAINING: ("Waiting for jobs to stop", "#f4a582"),
    Cause.AFFINITY: ("Must be near other pods", "#9e9ac8"),
    Cause.ANTI_AFFINITY: ("Must keep from other pods", "#c51b7d"),
    Cause.SPREAD: ("Must spread evenly", "#01665e"),
    Cause.IN_USE: ("Port or volume in use", "#dfc27d"),
    Cause.NODE_LIMIT: ("Node at a limit", "#b2182b"),
}


def mean_delays(
    digests: list[RunSeries], values_of: Callable[[RunSeries], dict[str, float]], title: str = ""
) -> Figure:
    """Dots, because delays differ a thousandfold and a bar's length means nothing on a log scale."""
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": text(label(one.summary)),
            "orientation": "h",
            "y": list(map(row, values_of(one))),
            "x": short(max(value, 1.0) for value in values_of(one).values()),
            "text": [span(value) for value in values_of(one).values()],
            "hoverinfo": "y+text+name",
            "marker": {"color": colour, "size": 10},
        }
        for one, colour in zip(digests, cycle(COLOURS))
    ]
    names = list(dict.fromkeys(name for one in digests for name in values_of(one)))
    y, height = named_rows(names, least_height=max(26, 7 * len(digests)))
    x, y = (
        log_time_axis("Mean delay", floor="≤ 1 s"),
        titled(title, tickson="boundaries", gridcolor="var(--rule)", showgrid=True, **y),
    )
    return figure(traces, x, y, scattermode="group", scattergap=0.4, height=max(height, 160))


def delay_tails(digests: list[RunSeries]) -> Figure:
    traces = [line(label(one.summary), *one.delay_tail, colour) for one, colour in zip(digests, cycle(COLOURS))]
    return figure(traces, log_time_axis("Delay"), titled("Jobs delayed longer", tickformat=".0%", rangemode="tozero"))


def recorded_tails(policy: str, recorded: Recorded) -> Figure:
    real = line("as recorded", *recorded.tail, COLOURS[-1])
    real["line"]["dash"] = "dot"
    y = titled("Jobs that waited longer", tickformat=".0%", rangemode="tozero")
    return figure([real, line(policy, *recorded.replayed_tail, COLOURS[0])], log_time_axis("Wait"), y)


def recorded_against_replayed(recorded: Recorded) -> Figure:
    real, replayed = (recorded.sample[name].clip(1).to_numpy() for name in ("recorded_delay", "delay"))
    ends = 1.0, max(real.max(), replayed.max(), 10.0)
    points = {
        "type": "scatter",
        "mode": "markers",
        "name": "a job",
        "x": short(real),
        "y": short(replayed),
        "text": [text(job) for job in recorded.sample["job_id"]],
        "hovertemplate": "%{text}: %{x} s recorded, %{y} s replayed<extra></extra>",
        "marker": {"color": COLOURS[5], "size": 5, "opacity": 0.5},
    }
    x, y = (log_time_axis(title, floor="≤ 1 s") for title in ("Recorded wait", "Replayed wait"))
    return figure([line("equal waits", ends, ends, FAINT) | {"hoverinfo": "skip"}, points], x, y)


def over_time(digests: list[RunSeries], series: str, title: str, tickformat: str = "") -> Figure:
    traces = [
        line(label(one.summary), _clock(one)[0], one.series[series], colour)
        for one, colour in zip(digests, cycle(COLOURS))
    ]
    y = titled(title, tickformat=tickformat, rangemode="tozero")
    return figure(traces, _clock(digests[0])[1], y, hovermode="x unified")


def gangs_that_fit(one: RunSeries) -> Figure:
    """A row for each size. The scale is steep at first, because the difference between none and one matters most."""
    times, x = _clock(one)
    counts = np.array(list(one.gangs_that_fit.values())).astype(int).reshape(-1, len(times))
    shades = [f"var(--{shade})" for shade in ("none", "low", "middle", "high", "full")]
    heat = {
        "type": "heatmap",
        "x": short(times),
        "y": [str(gpus) for gpus in one.gangs_that_fit],
        "z": np.searchsorted([1, 2, 4, 16], counts, side="right").tolist(),
        "customdata": counts.tolist(),
        "zmin": -0.5,
        "zmax": len(shades) - 0.5,
        "ygap": 2,
        "colorscale": [[(n + edge) / len(shades), shade] for n, shade in enumerate(shades) for edge in (0, 1)],
        "colorbar": {"tickvals": [0, 1, 2, 3, 4], "ticktext": ["none", "1", "2-3", "4-15", "16+"], "thickness": 12},
        "hovertemplate": "%{customdata} of %{y} GPUs<extra></extra>",
    }
    y = titled("GPUs in the gang", type="category", ticks="")
    return figure([heat], x | {"ticks": ""}, y, height=max(190, 70 + 24 * len(counts)))


def use_map(one: RunSeries, rows: dict[str, Floats]) -> Figure:
    times, x = _clock(one)
    heat = {
        "type": "heatmap",
        "x": short(times),
        "y": list(map(row, rows)),
        "z": np.rint(100 * np.array(list(rows.values()))).astype(int).tolist(),
        "zmin": 0,
        "zmax": 100,
        "colorscale": [[0, "var(--idle)"], [0.5, "var(--middle)"], [1, "var(--full)"]],
        "colorbar": {"ticksuffix": "%", "thickness": 12, "title": {"text": "held"}},
        "hovertemplate": "%{y}: %{z}% held<extra></extra>",
    }
    y, height = named_rows(list(rows), lines=1)
    return figure([heat], x | {"ticks": ""}, y, height=min(max(height, 170), 480))


def causes(digests: list[RunSeries]) -> Figure:
    totals = [sum(one.hours_by_cause.values()) for one in digests]
    names = [
        f"{label(one.summary)}: {total:,.{0 if total >= 10 else 1}f} h"
        for one, total in zip(digests, totals, strict=True)
    ]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": list(map(row, names)),
            "x": short(
                one.hours_by_cause.get(cause, 0) / (total or 1) for one, total in zip(digests, totals, strict=True)
            ),
            "marker": {"color": colour},
        }
        for cause, (name, colour) in CAUSES.items()
        if any(cause in one.hours_by_cause for one in digests)
    ]
    x = titled("Share of the hours that jobs spent waiting", tickformat=".0%", range=[0, 1])
    y, height = named_rows(names, least_height=34)
    return figure(traces, x, y, barmode="stack", showlegend=True, height=height)


def packing(policy: str, demand: list[float], allocation: list[float]) -> tuple[Figure, Figure]:
    """Allocation against demand, and how far it falls short of a fleet with no fragments."""
    ideal, colour = np.minimum(demand, 1.0), COLOURS[5]
    x = titled("GPUs asked for, as a share of the fleet", tickformat=".0%")
    both = [line("no fragments", demand, ideal, COLOURS[0]), line(policy, demand, allocation, colour)]
    gap = [line(policy, demand, ideal - allocation, colour)]
    return (
        figure(both, x, titled("GPUs allocated", tickformat=".0%")),
        figure(gap, x, titled("Asked for and free, yet unused", tickformat=".1%", rangemode="tozero"), showlegend=True),
    )


def _clock(one: RunSeries) -> tuple[Floats, Figure]:
    unit, axis = clock(one.times[-1])
    return one.times / unit, axis

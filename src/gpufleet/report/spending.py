"""The report's part on clouds: what was spent, by whom and when, and what delay it bought."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np
import polars as pl

from gpufleet.formats.run import Run, Summary
from gpufleet.model.arrays import Floats
from gpufleet.model.units import HOUR
from gpufleet.replay.timeline import StepFunction, changes_of
from gpufleet.report.figures import COLOURS, INK, Figure, clock, figure, line, named_rows, row, short, text, titled
from gpufleet.report.wording import label

_POINTS, _MOST_GROUPS = 240, 15


@dataclass(frozen=True)
class Spending:
    times: Floats
    totals: Floats  # spent until each of `times`
    by_group: dict[str, float]


def spending_of(run: Run, grouped_by: str) -> Spending | None:
    if not run.fleet.clouds:
        return None
    end = max(run.jobs.select(pl.max("submit_time")).item(), run.rentals.select(pl.max("end_time")).item() or 1.0)
    times = np.linspace(0, end, _POINTS)
    machines = StepFunction(changes_of(run.rentals, pl.col("hourly_price") / HOUR)).area_until(times)
    transfers = np.histogram(run.rentals["start_time"], times, weights=run.rentals["transfer_cost"])[0].cumsum()
    groups = run.jobs.group_by(pl.col(grouped_by).replace("", "(none)")).agg(pl.sum("cloud_cost"))
    by_group = dict(groups.filter(pl.col("cloud_cost") > 0).iter_rows())
    return Spending(times, machines + np.append(0.0, transfers), by_group)


def over_time(summaries: list[Summary], spent: list[Spending]) -> Figure:
    unit, x = clock(max(each.times[-1] for each in spent))
    traces = [
        line(label(summary), each.times / unit, each.totals, colour)
        for summary, each, colour in zip(summaries, spent, cycle(COLOURS))
    ]
    return figure(traces, x, titled(f"Spent so far, in {summaries[0]['currency']}", rangemode="tozero"))


def by_group(summaries: list[Summary], spent: list[Spending]) -> Figure:
    names = sorted({name for each in spent for name in each.by_group})
    names = sorted(names, key=lambda name: -sum(each.by_group.get(name, 0.0) for each in spent))[:_MOST_GROUPS]
    traces = [
        {
            "type": "bar",
            "name": text(label(summary)),
            "orientation": "h",
            "y": list(map(row, names)),
            "x": short(each.by_group.get(name, 0.0) for name in names),
            "marker": {"color": colour},
        }
        for summary, each, colour in zip(summaries, spent, cycle(COLOURS))
    ]
    y, height = named_rows(names, least_height=max(26, 9 * len(traces)))
    return figure(traces, titled(f"Spent, in {summaries[0]['currency']}"), y, height=max(height, 120))


def cost_against_delay(summaries: list[Summary]) -> Figure:
    """Each policy as it was run, on the line that other degrees of patience give, where those were replayed."""
    traces: list[Figure] = []
    for summary, colour in zip(summaries, cycle(COLOURS)):
        own = [summary["delay_share"] or 0.0, summary["cloud_cost"]]
        points = sorted([own, *([p["delay_share"] or 0.0, p["cloud_cost"]] for p in summary.get("curve", []))])
        trace = line(label(summary), [delay for delay, _ in points], [cost for _, cost in points], colour)
        traces.append(
            trace
            | {
                "mode": "lines+markers",
                "cliponaxis": False,
                "marker": {"color": colour, "size": [13 if p is own else 6 for p in points]},
            }
        )
    x = titled("Total delay, as a share of total duration", tickformat=".1~%", rangemode="tozero")
    if max(trace["x"][-1] for trace in traces) > 1:  # or a policy that never rents would squash all the others
        ticks = {0.001: "≤ 0.1%", **{10.0**power: f"{10.0**power:,.0%}" for power in range(-2, 5)}}
        x |= {"type": "log", "tickvals": list(ticks), "ticktext": list(ticks.values())}
        traces = [trace | {"x": [max(delay, min(ticks)) for delay in trace["x"]]} for trace in traces]
    budget = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"dash": "dot", "width": 1, "color": INK}}
    shapes = [budget | dict.fromkeys(("x0", "x1"), summaries[0]["delay_budget"])]
    return figure(
        traces,
        x,
        titled(f"Cloud cost, in {summaries[0]['currency']}", rangemode="tozero"),
        shapes=shapes,
        showlegend=True,
        height=340,
    )

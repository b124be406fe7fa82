"""Usage in words, as a table and as a page."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from gpufleet.report.figures import COLOURS, Figure, figure, named_rows, row, titled
from gpufleet.report.page import fill
from gpufleet.report.wording import money, shortened, span

Summary = dict[str, Any]

UNKNOWN = "unknown"
_MOST_BARS, _MOST_MONTHS, _MOST_ROWS = 12, 24, 500


def headline(summary: Summary) -> str:
    total = summary["total"]
    if not total["jobs"] and not total["cost"]:
        return "No job ran in this period."
    jobs = f"{total['jobs']:,} job{'s' * (total['jobs'] != 1)}"
    cost = f", which cost {money(total['cost'], summary['currency'])}" if total["cost"] else ""
    said = f"{jobs} used {_hours(total['gpu_hours'])} GPU-hours{cost}."
    if total["gpu_hours"] and len(hours := _hours_by(summary, group := _main_group(summary))) > 1:
        name, most = next(iter(hours.items()))
        who = f"{group.capitalize()} {shortened(name, 40)}" if name else f"Jobs with no {group}"
        said += f" {name if group == 'month' else who} had the most, {most / total['gpu_hours']:.0%}."
    return said


def about(summary: Summary) -> str:
    """The source, the period and its time zone."""
    if not (summary["since"] and summary["until"]):
        return f"From {summary['source']}."
    since, until = (datetime.fromisoformat(summary[key]) for key in ("since", "until"))
    last_day = max(since, until - timedelta(seconds=1))
    days = " to ".join(dict.fromkeys([f"{since:%Y-%m-%d}", f"{last_day:%Y-%m-%d}"]))
    return f"From {summary['source']}: {days}. Days and months are in {summary['timezone']}."


def table(summary: Summary, most_rows: int | None = None) -> tuple[list[str], list[list[str]]]:
    """The titles and the cells, with the total last. The clouds have columns only if one was used."""
    price, by, total = partial(money, currency=summary["currency"]), summary["by"], summary["total"]
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "jobs": ("Jobs", "{:,}".format),
        "gpu_hours": ("GPU-hours", _hours),
        "share": ("Share", "{:.1%}".format),
        "cost": ("Cost", price),
        "mean_wait": ("Mean wait", span),
        "p90_wait": ("p90 wait", span),
        "lost_gpu_hours": ("Lost GPU-hours", _hours),
    }
    if total["cloud_gpu_hours"] or total["cloud_cost"]:
        columns |= {"cloud_gpu_hours": ("Cloud GPU-hours", _hours), "cloud_cost": ("Cloud cost", price)}

    def figures(values: Summary) -> list[str]:
        return [UNKNOWN if values[key] is None else write(values[key]) for key, (_, write) in columns.items()]

    rows = [[*(_name(each[group]) for group in by), *figures(each)] for each in summary["rows"][:most_rows]]
    titles = [*map(str.capitalize, by), *(title for title, _ in columns.values())]
    return titles, [*rows, ["All", *[""] * (len(by) - 1), *figures(total)]]


def notes(summary: Summary) -> list[str]:
    """With the reasons for figures that are unknown."""
    rows, said = summary["rows"], list(summary["notes"])
    if any(each["mean_wait"] is None for each in rows):
        said.append("A row's waits are unknown if its jobs started earlier, or the source does not say when.")
    reasons = {
        "lost_gpu_hours": "Lost work is unknown, since the source does not say what a stopped job kept.",
        "cost": "Cost is unknown, since the owned GPUs have no price. Give gpu_prices in the fleet file, or --price.",
    }
    return said + [why for key, why in reasons.items() if rows and all(each[key] is None for each in rows)]


def render_usage(summary: Summary) -> str:
    group, charts = _main_group(summary), dict[str, tuple[str, Figure]]()
    if group != "month" and (hours := _hours_by(summary, group)):
        most = f", the {_MOST_BARS} largest of {len(hours):,}" if len(hours) > _MOST_BARS else ""
        bars = {_name(name): amount for name, amount in list(hours.items())[:_MOST_BARS]}
        charts["groups"] = f"By {group}{most}", _bars(bars, COLOURS[5])
    if len(months := summary["months"]) > 1:
        bars = {each["month"]: each["gpu_hours"] for each in months[-_MOST_MONTHS:]}
        charts["months"] = (
            "By month" + f", the last {_MOST_MONTHS}" * (len(months) > _MOST_MONTHS),
            _bars(bars, COLOURS[4]),
        )
    titles, rows = table(summary, _MOST_ROWS)
    return fill(
        "usage.html",
        {name: chart for name, (_, chart) in charts.items()},
        summary=summary,
        headline=headline(summary),
        about=about(summary),
        charts={name: title for name, (title, _) in charts.items()},
        titles=titles,
        rows=rows,
        notes=notes(summary),
    )


def _bars(hours: dict[str, float], colour: str) -> Figure:
    axis, height = named_rows(list(hours))
    bars = {
        "type": "bar",
        "name": "GPU-hours",
        "orientation": "h",
        "x": list(hours.values()),
        "y": list(map(row, hours)),
    }
    style = {"marker": {"color": colour}, "hovertemplate": "%{x:,.1f} GPU-hours<extra></extra>"}
    return figure([bars | style], titled("GPU-hours", rangemode="tozero"), axis, height=height)


def _main_group(summary: Summary) -> str:
    return str(next((group for group in summary["by"] if group != "month"), "month"))


def _hours_by(summary: Summary, group: str) -> dict[str, float]:
    """The largest first."""
    hours: defaultdict[str, float] = defaultdict(float)
    for each in summary["rows"]:
        hours[each[group]] += each["gpu_hours"]
    return dict(sorted(hours.items(), key=lambda item: -item[1]))


def _name(name: str | None) -> str:
    return UNKNOWN if name is None else name or "(none)"


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 or not hours else f"{hours:.1f}" if hours >= 1 else f"{hours:.3f}"

"""Goals and money as words, and the parts of charts that every plan has."""

from collections.abc import Callable, Sequence
from typing import Any

from gpufleet.formats.run import Summary
from gpufleet.report.figures import INK, Figure, line, short
from gpufleet.report.wording import money, span

Table = list[list[str]]
"""The first row is the header."""

Charts = dict[str, tuple[str, Figure]]
"""Each with its title."""

_GOALS = {  # a title, and the words for a goal
    "mean_delay": ("Mean delay", "a mean delay"),
    "p99_delay": ("p99 delay", "a p99 delay"),
    "max_delay": ("Worst delay", "a worst delay"),
    "large_job_mean_delay": ("Large jobs' delay", "large jobs' mean delay"),
    "delay_share": ("Delay / duration", "a delay, as a share of run time,"),
    "mean_jct": ("Mean completion time", "a mean completion time"),
}


def title_of(key: str) -> str:
    return _GOALS[key][0]


def written(key: str, value: float) -> str:
    return f"{value:,.1%}" if key == "delay_share" else "-" * (value <= -0.5) + span(abs(value))


def in_words(figures: dict[str, float]) -> str:
    return " and ".join(f"{_GOALS[key][1]} of {written(key, value)}" for key, value in figures.items())


def amount(plan: Summary, value: float) -> str:
    return money(value, plan["currency"])


def goal_line(limit: float) -> Figure:
    style = {"dash": "dot", "width": 1, "color": INK}
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": limit, "y1": limit, "line": style}


def with_bars(name: str, items: Sequence[Any], point: Callable[[Any], tuple[float, ...]], colour: str) -> Figure:
    """A point is x, y, and the ends of y's interval."""
    points = list(map(point, items))
    bars = {
        "array": short(high - y for _, y, _, high in points),
        "arrayminus": short(y - low for _, y, low, _ in points),
        "thickness": 1,
        "width": 2,
    }
    trace = line(name, [], [each[1] for each in points], colour)
    return trace | {"x": [each[0] for each in points], "mode": "lines+markers", "error_y": bars}

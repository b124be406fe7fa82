"""What every chart is made of. A figure is Plotly's, as plain dictionaries, with the labels that page.js adds.

A colour may be a variable of page.css, such as `var(--text)`, which follows the reader's theme.
"""

import math
import textwrap
from collections.abc import Iterable, Sequence
from html import escape, unescape
from typing import Any

from gpufleet.model.units import DAY, HOUR, MINUTE
from gpufleet.report.wording import shortened

Figure = dict[str, Any]

INK, FAINT = "var(--text)", "var(--faint)"
# Okabe and Ito's colours, which colour-blind readers can tell apart, after a grey for the baseline.
COLOURS = ["#7a828c", "#e69f00", "#56b4e9", "#cc79a7", "#009e73", "var(--accent)", "#d55e00", "#b8ab00", INK]

_TIME_TICKS = {1: "1 s", 10: "10 s", MINUTE: "1 min", 600: "10 min", HOUR: "1 h", 6 * HOUR: "6 h", DAY: "1 day"}
_TIME_TICKS |= {7 * DAY: "1 week", 60 * DAY: "60 days"}
_MARKS = {"circle-open": "○", "diamond": "◆", "dot": "┄", "bar": "■"}
_LABEL_WIDTH = 18  # characters, which leave a phone room for the chart
_LINE_HEIGHT = 16  # pixels
_LOG_MARGIN = 0.08  # powers of ten
_MOST_TICKS_ON_A_PHONE = 4


def text(users: str) -> str:
    """Plotly reads labels as a kind of HTML."""
    return escape(shortened(users, 60), quote=False)


def figure(traces: list[Figure], x: Figure, y: Figure, showlegend: bool = False, **layout: Any) -> Figure:
    """Several traces always have a legend."""
    axis = {
        "automargin": True,
        "gridcolor": "var(--grid)",
        "zeroline": False,
        "ticks": "outside",
        "ticklen": 3,
        "tickcolor": "var(--grid)",
    }
    base = {
        "xaxis": {key: value for key, value in (axis | _fitted(x, traces, "x")).items() if key != "title"},
        "yaxis": axis | _fitted(y, traces, "y"),
        "height": 280,
        "minreducedheight": 10,  # or a chart of one row has no room for its ticks
        "margin": {"l": 10, "r": 24, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "paper_bgcolor": "var(--page)",
        "plot_bgcolor": "var(--page)",
        "hoverlabel": {"bgcolor": "var(--panel)", "font": {"color": INK}, "namelength": -1},
        "showlegend": False,
    }
    return {
        "data": traces,
        "layout": base | layout,
        "legend": [_legend_entry(trace) for trace in traces if showlegend or len(traces) > 1],
        "x_title": x.get("title", {}).get("text", ""),
        "narrow_x": _fewer_ticks(x, traces),
    }


def _legend_entry(trace: Figure) -> dict[str, str]:
    style = trace.get("line", {}) | trace.get("marker", {})
    mark = _MARKS.get(style.get("symbol") or style.get("dash") or trace["type"], "●")
    return {"name": unescape(trace["name"]), "colour": style["color"], "mark": mark}


def titled(title: str, **axis: Any) -> Figure:
    return {"title": {"text": title, "standoff": 8}, **axis}


def line(name: str, x: Iterable[float], y: Iterable[float], colour: str) -> Figure:
    style = {"color": colour, "width": 1.6}
    return {"type": "scatter", "mode": "lines", "name": text(name), "x": short(x), "y": short(y), "line": style}


def row(name: str) -> str:
    """A value on an axis of names. The space keeps a name such as `constructor` from being a property in Plotly."""
    return f"{escape(name[:200], quote=False)} "


def named_rows(names: Sequence[str], lines: int = 3, least_height: int = 26) -> tuple[Figure, int]:
    """The y axis for these names, from the top, with each on at most so many lines; and the chart's height."""
    wrapped = {name: textwrap.wrap(shortened(name, lines * _LABEL_WIDTH), _LABEL_WIDTH) for name in names}
    labels = {row(name): "<br>".join(map(row, parts)) for name, parts in wrapped.items()}
    axis = {"type": "category", "categoryarray": list(labels), "labelalias": labels, "ticks": ""}
    tallest = max(map(len, wrapped.values()), default=1)
    height = 50 + len(names) * max(least_height, _LINE_HEIGHT * tallest + 4 * (tallest > 1))
    return axis | {"range": [len(labels) - 0.5, -0.5]}, height


def clock(span: float) -> tuple[float, Figure]:
    """The unit for an axis of time that covers `span`, and the axis."""
    name, unit = ("Days", DAY) if span > 3 * DAY else ("Hours", HOUR) if span > 2 * HOUR else ("Minutes", MINUTE)
    return unit, titled(f"{name} from the first submission")


def log_time_axis(title: str, floor: str = "1 s") -> Figure:
    ticks = _TIME_TICKS | {1: floor}
    return titled(title, type="log", tickvals=list(ticks), ticktext=list(ticks.values()))


def _fitted(axis: Figure, traces: list[Figure], name: str) -> Figure:
    """A log axis with fixed ticks takes in two of them, or a narrow range would show none."""
    if axis.get("type") != "log" or not (values := [value for trace in traces for value in trace[name]]):
        return axis
    ticks, least, most = axis["tickvals"], min(values), max(values)
    if sum(least <= tick <= most for tick in ticks) >= 2:
        return axis
    low = max((tick for tick in ticks[:-1] if tick <= least), default=ticks[0])
    high = min((tick for tick in ticks if tick >= most and tick > low), default=most)
    return axis | {"range": [math.log10(low) - _LOG_MARGIN, math.log10(high) + _LOG_MARGIN]}


def _fewer_ticks(x: Figure, traces: list[Figure]) -> Figure:
    """Every other tick of a wide log axis, for a phone. Plotly would turn crowded labels, and may then cut them off."""
    if x.get("type") != "log" or not (values := [value for trace in traces for value in trace["x"]]):
        return {}
    least, most = min(values), max(values)
    is_crowded = sum(least <= tick <= most for tick in x["tickvals"]) > _MOST_TICKS_ON_A_PHONE
    return {key: x[key][::2] for key in ("tickvals", "ticktext")} if is_crowded else {}


def short(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.4g}") for value in values]

"""What every chart is made of. A figure is Plotly's, as plain dictionaries."""

from collections.abc import Iterable
from html import escape
from typing import Any

from gpufleet.model.units import DAY, HOUR, MINUTE

Figure = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart, after a grey for the baseline.
COLOURS = ["#7a828c", "#e69f00", "#56b4e9", "#cc79a7", "#009e73", "#0072b2", "#d55e00", "#b8ab00", "#222222"]
_TIME_TICKS = {1: "1 s", 10: "10 s", MINUTE: "1 min", 600: "10 min", HOUR: "1 h", 6 * HOUR: "6 h", DAY: "1 day"}
_TIME_TICKS |= {7 * DAY: "1 week", 60 * DAY: "60 days"}


def text(users: str) -> str:
    """Plotly reads labels as a kind of HTML."""
    return escape(users[:60], quote=False)


def figure(traces: list[Figure], x: Figure, y: Figure, **layout: Any) -> Figure:
    axis = {"automargin": True, "gridcolor": "#e8eaed", "zeroline": False}
    base = {
        "xaxis": axis | x,
        "yaxis": axis | y,
        "height": 320,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#30353b"},
        "showlegend": len(traces) > 1,
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
    }
    return {"data": traces, "layout": base | layout}


def titled(title: str, **axis: Any) -> Figure:
    return {"title": {"text": title, "standoff": 8}, **axis}


def line(name: str, x: Iterable[float], y: Iterable[float], colour: str) -> Figure:
    style = {"color": colour, "width": 1.6}
    return {"type": "scatter", "mode": "lines", "name": text(name), "x": short(x), "y": short(y), "line": style}


def clock(span: float) -> tuple[float, Figure]:
    """The unit for an axis of time that covers `span`, and the axis."""
    name, unit = ("Days", DAY) if span > 3 * DAY else ("Hours", HOUR) if span > 2 * HOUR else ("Minutes", MINUTE)
    return unit, titled(f"{name} from the first submission")


def log_time_axis(title: str, floor: str = "1 s") -> Figure:
    ticks = _TIME_TICKS | {1: floor}
    return titled(title, type="log", tickvals=list(ticks), ticktext=list(ticks.values()))


def short(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.4g}") for value in values]

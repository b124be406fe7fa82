"""The page about one shared GPU, and its charts."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import numpy as np

from gpufleet.chip.online.recording import PartitionRecording
from gpufleet.model.units import HOUR
from gpufleet.report.figures import COLOURS, Figure, figure, line, titled
from gpufleet.report.page import fill
from gpufleet.report.wording import percent, span

_STARVED = 0.15
_CAVEATS = {
    "made-up": "These workloads are made-up examples. Name your own with --profiles.",
    "measured": "Each speed was measured alone on a MIG instance of this size, on the GPU that the profile came from.",
    "modelled": "The speeds are modelled from the profiles, and were not measured together.",
}


def headline(summary: Mapping[str, Any]) -> str:
    work = "Split by {mechanism}, the {gpu} does {stp:.2f} times the work of taking turns".format(**summary)
    if round(summary["stp"], 2) <= 1:
        return f"{work}, and so saves nothing."
    saved = 1 - 1 / summary["stp"]
    return f"{work}, which saves {span(saved * HOUR)} of every GPU-hour ({percent(saved)})."


def services(summary: Mapping[str, Any]) -> list[str]:
    """What each workload with a goal is expected to give."""
    return [
        f"{name} meets its goal, with a throughput of {each['throughput']:,.1f}"
        + (f" and a latency of {each['latency'] * 1000:,.1f} ms." if each["latency"] else ".")
        for name, each in summary["serving"].items()
    ]


def caveat(summary: Mapping[str, Any]) -> str:
    """How far to trust the speeds, and whether the split is worth having."""
    sentences = [_CAVEATS[summary["basis"]]]
    if summary["serving"]:  # it needs no more than it has, however slow that is beside a whole GPU
        return sentences[0]
    if len(summary["speeds"]) > 1 and summary["stp"] < 1:
        sentences.append("These workloads are better run one after another.")
    elif summary["fairness"] < _STARVED and summary["goal"] == "throughput":
        slowest = min(summary["speeds"], key=summary["speeds"].get)
        sentences.append(f"{slowest} all but stops: give it a --floor, or try --goal fairness.")
    return " ".join(sentences)


def render_partition(summary: Mapping[str, Any], recording: PartitionRecording) -> str:
    colours = dict(zip(summary["shares"], cycle(COLOURS[1:])))
    # The last plan that has them all together is the one that knows most about them.
    _, fullest = max(reversed(recording.plans), key=lambda timed: len(timed[1].sms))
    owned = {name: [sum(plan.sms.get(name, ())) for _, plan in recording.plans] for name in colours}
    bins = np.linspace(0, recording.seconds, len(next(iter(recording.busy.values()))), endpoint=False)
    figures = {
        "owned": _stacked([time for time, _ in recording.plans], owned, "SMs owned", recording, summary, colours),
        "busy": _stacked(bins, recording.busy, "SMs busy", recording, summary, colours),
    }
    words = {"headline": headline(summary), "caveat": " ".join([*services(summary), caveat(summary)])}
    return fill("partition.html", figures, summary=summary, colours=colours, limits=fullest.limits, **words)


def _stacked(
    starts: Iterable[float],
    sms: Mapping[str, Iterable[float]],
    title: str,
    recording: PartitionRecording,
    summary: Mapping[str, Any],
    colours: Mapping[str, str],
) -> Figure:
    """Each count holds from its start to the next."""
    edges = np.repeat([*starts, recording.seconds], 2)[1:-1] * 1000
    traces = [
        line(name, edges, np.repeat(list(counts), 2), colours[name])
        | {"stackgroup": "sms", "fillcolor": colours[name], "line": {"width": 0, "color": colours[name]}}
        for name, counts in sms.items()
    ]
    y = titled(title, range=[0, summary["sms"]])
    return figure(traces, titled("Milliseconds"), y, hovermode="x unified", showlegend=True, height=280)

"""Puts tables and charts into one HTML file that works offline."""

from functools import cache
from importlib.metadata import version
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from gpufleet.formats.run import Summary
from gpufleet.report import charts, network, spending, wording
from gpufleet.report.digest import RunSeries
from gpufleet.report.figures import COLOURS, Figure
from gpufleet.report.reality import what_happened
from gpufleet.report.verdict import verdict, winner


def render(digests: list[RunSeries], comparison: Summary | None = None) -> str:
    """The report on one run, or on the runs of a comparison."""
    summaries = list(comparison["policies"].values()) if comparison else [digests[0].summary]
    first = digests[0]
    figures = {
        "sizes": charts.mean_delays(digests, lambda one: one.delay_by_size, "GPUs in the job"),
        "tails": charts.delay_tails(digests),
        "causes": charts.causes(digests),
        "utilization": charts.over_time(digests, "utilization", "GPUs held", ".2~%"),
        "waiting": charts.over_time(digests, "waiting", "Jobs waiting"),
        "fragmentation": charts.over_time(digests, "fragmentation", "Free GPUs on partly used nodes", ".1%"),
        "imbalance": charts.over_time(digests, "imbalance", "Variance of the clusters' use"),
    }
    if has_groups := any(len(one.groups) > 1 for one in digests):
        figures["groups"] = charts.mean_delays(digests, lambda one: {g["name"]: g["mean_delay"] for g in one.groups})
    if first.recorded:
        figures["recorded-jobs"] = charts.recorded_against_replayed(first.recorded)
        figures["recorded-tails"] = charts.recorded_tails(wording.label(first.summary), first.recorded)
    if any(len(one.slowed_jobs) or one.link_map for one in digests):
        figures["parts"] = network.delay_parts(summaries)
    if any(len(one.slowed_jobs) for one in digests):
        figures["slowed"] = network.slowdown_against_queueing(summaries, [one.slowed_jobs for one in digests])
    if wording.rented(summaries):
        spent = [one.spending for one in digests if one.spending]
        figures["curve"] = spending.cost_against_delay(summaries)
        figures["spent"] = spending.over_time(summaries, spent)
        if has_groups:
            figures["spenders"] = spending.by_group(summaries, spent)
    for index, one in enumerate(digests):
        if one.link_map:
            figures[f"links-{index}"] = network.link_loads(one.link_map)
        figures[f"nodes-{index}"] = charts.use_map(one, one.node_use)
        figures[f"clusters-{index}"] = charts.use_map(one, one.cluster_use)
        figures[f"gangs-{index}"] = charts.gangs_that_fit(one)
    return fill(
        "report.html",
        figures,
        what_happened=what_happened(summaries),
        verdict=verdict(summaries),
        columns=wording.columns(summaries),
        rows=list(zip(summaries, cycle(COLOURS))),
        best=winner(summaries) or summaries[0],
        comparison=comparison,
        digests=digests,
        first=first,
        warnings=list(dict.fromkeys(warning for summary in summaries for warning in summary["warnings"])),
    )


def render_packing(summary: Summary) -> str:
    figures = dict(zip(("allocation", "lost"), charts.packing(summary["policy"], **summary["curve"]), strict=True))
    return fill("pack.html", figures, summary=summary, headline=wording.packing_verdict(summary))


def fill(template: str, figures: dict[str, Figure], **values: Any) -> str:
    return _environment().get_template(template).render(figures=figures, **values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "plotly": get_plotlyjs(), "version": version("gpufleet")}
    environment.filters |= {"span": wording.span, "count": "{:,}".format, "percent": "{:.1%}".format}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment

"""The commands that replay: demo, simulate and compare."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import gpufleet
from gpufleet.cli import options as o
from gpufleet.cli.completion import presets


def demo(out: o.Out = o.DEFAULT_OUT, json: o.Json = False) -> None:
    """Compare policies on a synthetic workload."""
    from gpufleet.cli.terminal import progress_bar

    with progress_bar("Replaying", then="Writing") as progress:
        result = gpufleet.demo(out, progress=progress)
    _show(result.summary, json, out, report=True)


@o.taking(trace=o.trace, how=o.replaying)
def simulate(
    trace: Any,
    how: dict[str, Any],
    fleet: o.Fleet,
    policy: o.Policy = "auto",
    out: o.Out = o.DEFAULT_OUT,
    no_report: o.NoReport = False,
    json: o.Json = False,
) -> None:
    """Replay a trace under one policy."""
    from gpufleet.cli.terminal import progress_bar

    with progress_bar("Replaying", then="Writing") as progress:
        how |= {"progress": progress, "write_progress": progress}
        run = gpufleet.simulate(trace, fleet, policy, out=out, report=not no_report, **how)
    _show(run.summary, json, out, report=not no_report)


@o.taking(trace=o.trace, how=o.replaying)
def compare(
    trace: Any,
    how: dict[str, Any],
    fleet: o.Fleet,
    policy: Annotated[
        list[str],
        Option(
            metavar="NAME",
            help="A preset or a YAML file, once for each. The first is the baseline.",
            autocompletion=presets,
        ),
    ] = ["fifo", "greedy", "auto"],  # noqa: B006 (Typer shows it, and nothing changes it)
    repeats: o.Repeats = None,
    curve: Annotated[
        bool, Option("--curve", help="Also replay each policy that rents with less and more patience.")
    ] = False,
    out: o.Out = o.DEFAULT_OUT,
    workers: o.Workers = None,
    dask: o.Dask = None,
    no_report: o.NoReport = False,
    json: o.Json = False,
) -> None:
    """Replay a trace under several policies."""
    from gpufleet.cli.terminal import progress_bar

    how |= {"repeats": repeats, "curve": curve, "workers": workers, "dask": dask}
    with progress_bar("Replaying", then="Writing") as progress:
        how |= {"progress": progress, "write_progress": progress}
        result = gpufleet.compare(trace, fleet, policy, out=out, report=not no_report, **how)
    _show(result.summary, json, out, report=not no_report)


def _show(result: dict[str, Any], json: bool, out: Path, report: bool) -> None:
    """Print the summary of a run or of a comparison."""
    from gpufleet.cli.terminal import print_json, print_table, say, warn
    from gpufleet.report import wording
    from gpufleet.report.reality import what_happened
    from gpufleet.report.verdict import verdict

    summaries = list(result["policies"].values()) if "policies" in result else [result]
    warn(warning for summary in summaries for warning in summary["warnings"])
    if json:
        print_json(result)
        return
    answer, *details = verdict(summaries)
    say(answer, *what_happened(summaries), *details)
    rows, columns = [], wording.columns(summaries)
    for summary in [*wording.as_recorded(summaries), *summaries]:
        values, intervals = zip(*(wording.cell(summary, key) for key in columns), strict=True)
        rows += [[wording.label(summary), *values], ["", *intervals]][: 1 + any(intervals)]
    print_table(["Policy", *columns.values()], rows)
    if "policies" in result:
        say(wording.SYNTHETIC if result["synthetic"] else wording.about_repeats(result))
    say(f"Report: {out / 'report.html'}" if report else f"Results: {out}")

"""The pack command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gpufleet
from gpufleet.cli import options as o


def pack(
    pods: Annotated[Path, Argument(metavar="PODS", help="A list of pods, or any trace.")],
    fleet: Annotated[Path, Option(metavar="FILE", help="A fleet file, or a CSV list of nodes.")],
    policy: o.Policy = "auto",
    demand: Annotated[float, Option(metavar="X", help="Stop when pods have asked for X times the GPUs.")] = 1.3,
    seed: o.Seed = 0,
    settings: o.Set = None,
    out: o.Out = o.DEFAULT_OUT,
    no_report: Annotated[bool, Option("--no-report", help="Write no files.")] = False,
    json: o.Json = False,
) -> None:
    """See how much of a fleet a placement policy can fill."""
    from gpufleet.cli.terminal import print_json, progress_bar, say
    from gpufleet.report.wording import packing_verdict

    folder = None if no_report else out
    with progress_bar("Packing") as progress:
        summary = gpufleet.pack(
            pods,
            fleet,
            policy,
            demand=demand,
            seed=seed,
            settings=o.settings_of(settings),
            out=folder,
            progress=progress,
        )
    if json:
        print_json(summary)
        return
    say(packing_verdict(summary), "{placed:,} pods were placed and {dropped:,} dropped.".format(**summary["pods"]))
    if folder:
        say(f"Plot: {folder / 'pack.html'}")

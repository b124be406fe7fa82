"""The partition command."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gpufleet
from gpufleet.cli import options as o
from gpufleet.model.errors import InputError


def partition(
    workloads: Annotated[
        list[str], Argument(metavar="WORKLOAD...", help="Names in the profiles. To try it: train serve embed finetune.")
    ],
    profiles: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A table of curves or kernels, or a folder of them.")
    ] = None,
    gpu: Annotated[
        str, Option(metavar="NAME", help="A card such as a100-80gb, h100, h100-pcie or mi300x, or a YAML file.")
    ] = "a100-40gb",
    mechanism: Annotated[
        str | None, Option(metavar="NAME", help="mig, mps, green-context or cu-mask.  [default: mps; cu-mask on AMD]")
    ] = None,
    goal: Annotated[
        str, Option(metavar="throughput|fairness", help="Most work, or the best worst speed.")
    ] = "throughput",
    floor: Annotated[
        list[str] | None, Option(metavar="NAME=SHARE", help="Promise a workload a share of the SMs, as in serve=0.25.")
    ] = None,
    max_latency: Annotated[
        list[str] | None,
        Option(metavar="NAME=TIME", help="Give a workload the least that meets this, as in chat=50ms."),
    ] = None,
    min_throughput: Annotated[
        list[str] | None, Option(metavar="NAME=RATE", help="Likewise, in the unit of its profile's speeds.")
    ] = None,
    out: o.Out = o.DEFAULT_OUT,
    no_report: Annotated[bool, Option("--no-report", help="Write no files.")] = False,
    json: o.Json = False,
) -> None:
    """Split one GPU among workloads, and print settings to paste."""
    from gpufleet.cli.terminal import print_json, print_table, progress_bar, say
    from gpufleet.formats.quantities import parse_number, parse_seconds
    from gpufleet.report.partition import caveat, headline, services

    folder = None if no_report else out
    with progress_bar("Partitioning"):
        summary = gpufleet.partition(
            workloads,
            profiles,
            gpu=gpu,
            mechanism=mechanism,
            goal=goal,
            floors=_by_name("--floor", floor, _share, "NAME=SHARE, as in serve=0.25 or serve=25%"),
            max_latency=_by_name(
                "--max-latency", max_latency, parse_seconds, "NAME=TIME, as in chat=50ms or chat=0.05"
            ),
            min_throughput=_by_name("--min-throughput", min_throughput, parse_number, "NAME=RATE, as in chat=400"),
            out=folder,
        )
    if json:
        print_json(summary)
        return
    say(headline(summary))
    rows = ([name, str(sms), f"{summary['speeds'][name]:.0%}"] for name, sms in summary["shares"].items())
    print_table(["Workload", "SMs", "Of its speed alone"], rows)
    say(
        *services(summary),
        "STP {stp:.2f}, ANTT {antt:.2f}, fairness {fairness:.2f}.".format(**summary),
        caveat(summary),
    )
    say("", *summary["settings"].splitlines())
    if folder:
        say("", f"Picture: {folder / 'partition.html'}")


def _by_name(option: str, pairs: list[str] | None, parse: Callable[[str], float], form: str) -> dict[str, float]:
    found = {}
    for pair in pairs or ():
        name, _, value = (part.strip() for part in pair.rpartition("="))
        try:
            found[name] = parse(value)
        except ValueError:
            raise InputError(f"{option} cannot be '{pair}'. Write {form}.") from None
    return found


def _share(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)

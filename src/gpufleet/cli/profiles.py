"""The profile command."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

import gpufleet
from gpufleet.cli import options as o
from gpufleet.model.errors import InputError


class ProfileCommand(TyperCommand):
    """What follows the command's first word is that command's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        return super().parse_args(ctx, args)


def profile(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="A short run of the job.")],
    name: Annotated[str, Option(metavar="TEXT", help="For submit --profile.  [default: the program's]")] = "",
    out: Annotated[Path | None, Option(metavar="FILE", help="The profile.  [default: NAME.csv]")] = None,
    shares: Annotated[str, Option(metavar="F,F,...", help="Those to run it on.")] = "0.125,0.25,0.5,0.75,1",
    speed: Annotated[
        str, Option(metavar="REGEX", help="Finds its speed in its output.  [default: its runs are timed]")
    ] = "",
    latency: Annotated[str, Option(metavar="REGEX", help="Finds its latency, such as 12ms, in its output.")] = "",
    memory: Annotated[str | None, Option(metavar="SIZE", help="Its GPU memory.  [default: the most seen]")] = None,
    repeats: Annotated[int, Option(metavar="N", help="Runs on each share, whose median counts.")] = 1,
    device: Annotated[str, Option(metavar="ID", help="An idle GPU's index or UUID.  [default: the first]")] = "",
    gpu_type: Annotated[str, Option(metavar="NAME", help="Declare the GPU, real or not.  [default: ask NVML]")] = "",
    json: o.Json = False,
) -> None:
    """Measure a command's speed on several shares of a GPU, and write its profile."""
    from gpufleet.cli.terminal import print_json, print_table, progress_bar, say

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the command and MPS are ended too
    try:
        with progress_bar("Measuring") as progress:
            found = gpufleet.profile(
                command,
                out,
                name=name,
                shares=[_share(each.strip()) for each in shares.split(",")],
                speed=speed,
                latency=latency,
                memory=memory,
                repeats=repeats,
                device=device,
                gpu_type=gpu_type,
                on_run=lambda share: print(f"Running on {share:.1%} of the GPU.", file=sys.stderr),
                progress=progress,
            )
    finally:
        signal.signal(signal.SIGTERM, before)
    if json:
        print_json(found)
        return
    points = zip(found["shares"], found["speeds"], strict=True)
    rows = ([f"{share:.1%}", f"{each:.4g}", f"{each / found['speeds'][-1]:.0%}"] for share, each in points)
    print_table(["Share", "Speed", "Of its speed alone"], rows)
    say(*found["warnings"], f"The profile {found['name']} is in {found['file']}.")


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise InputError(f"--shares cannot have '{text}'. Write a list such as 0.25,0.5,1 or 25%,50%.") from None

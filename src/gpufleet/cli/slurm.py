"""The hand-back command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from gpufleet.cli import options as o


def hand_back(
    fleet: Annotated[
        Path | None, Option(metavar="FILE", help="The service's fleet file.  [default: this host's Slurm]")
    ] = None,
    cluster: Annotated[str, Option(metavar="NAME", help="Only this cluster of the fleet.")] = "",
    dry_run: Annotated[bool, Option("--dry-run", help="Count the jobs, and change nothing.")] = False,
    json: o.Json = False,
) -> None:
    """Give the jobs that wait for gpufleet to Slurm's own scheduler. The service need not be up."""
    from gpufleet.backends.slurm import hand_back
    from gpufleet.cli.terminal import print_json, say, warn

    results = hand_back(fleet, cluster=cluster, dry_run=dry_run)
    if json:
        print_json(
            {"version": 1, "dry_run": dry_run, "clusters": {name: asdict(each) for name, each in results.items()}}
        )
    else:
        verb = "would hand back" if dry_run else "handed back"
        for name, each in results.items():
            say(f"{name}: {verb} {len(each.released):,} waiting, and left {len(each.running):,} running.")
    warn(problems := [f"{name}: {problem}" for name, each in results.items() for problem in each.problems])
    if problems:
        raise Exit(1)

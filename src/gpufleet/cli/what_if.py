"""The what-if command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import gpufleet
from gpufleet.cli import options as o

_EXAMPLE = "qos.capped.MaxTRESPerUser=gres/gpu=16"


@o.taking(trace=o.trace, how=o.replaying)
def what_if(
    trace: Any,
    how: dict[str, Any],
    fleet: o.Fleet,
    change: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help=f"Such as PriorityWeightAge=5000 or {_EXAMPLE}.")
    ] = None,
    new_fleet: Annotated[Path | None, Option(metavar="FILE", help="An edited copy of the fleet file.")] = None,
    cluster: Annotated[str, Option(metavar="NAME", help="Whose rules to change, if several clusters have any.")] = "",
    policy: o.Policy = "slurm",
    repeats: o.Repeats = 5,
    workers: o.Workers = None,
    dask: o.Dask = None,
    json: o.Json = False,
) -> None:
    """Change a Slurm site's limits, weights or partitions, and see who gains and who loses."""
    from gpufleet.cli.terminal import print_json, print_table, progress_bar, say, warn
    from gpufleet.report import what_if as words

    changes = dict(o.pairs_of("--change", change, _EXAMPLE))
    how |= {"new_fleet": new_fleet, "cluster": cluster, "repeats": repeats, "workers": workers, "dask": dask}
    with progress_bar("Replaying") as progress:
        found = gpufleet.what_if(trace, fleet, changes, policy, progress=progress, **how)
    warn(found["warnings"])
    if json:
        print_json(found)
        return
    say(words.verdict(found), *words.reality(found))
    for header, *rows in words.tables(found):
        print_table(header, rows, text_columns=2)
    say(words.method(found))

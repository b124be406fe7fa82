"""The commands about input files: inspect, import-fleet and generate."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gpufleet
from gpufleet.cli import options as o

_MOST_ROWS = 30
_MOST_PARTS = 5


@o.taking(trace=o.optional_trace)
def inspect(
    trace: Any,
    fleet: Annotated[
        Path | None, Option(metavar="FILE", help="The fleet to check the jobs against, or what ibnetdiscover prints.")
    ] = None,
    routing: o.Routing = "any",
    json: o.Json = False,
) -> None:
    """Show what a trace holds and the load that it offers, a fleet's levels, and what is odd about a fabric."""
    from gpufleet.cli.terminal import print_json, progress_bar, say

    with progress_bar("Inspecting"):
        found = gpufleet.inspect(trace, fleet, routing=routing)
    if json:
        print_json(found)
        return
    if "jobs" in found:
        _say_trace(found, with_load=found["total"]["fleet_gpus"] is not None)
    elif not found["fabrics"]:
        say("The fleet has no fabric, so its network counts as perfect. Give a trace to see the load on it.")
    for name, levels in found["levels"].items():
        say("", f"Levels of {name}, from the top:", *map(_level_in_words, levels))
    for name, fabric in found["fabrics"].items():
        _say_fabric(name, fabric)


def _level_in_words(level: dict[str, Any]) -> str:
    sizes = " to ".join(f"{size:,}" for size in sorted({level["least_nodes"], level["most_nodes"]}))
    outside = f", nodes in none {level['nodes_outside']:,}" if level["nodes_outside"] else ""
    return f"  {level['level']}: domains {level['domains']:,}, nodes in each {sizes}{outside}"


def _say_fabric(name: str, fabric: dict[str, Any]) -> None:
    from gpufleet.cli.terminal import say

    sizes = {
        "hosts": "hosts",
        "nics": "NICs",
        "leaves": "leaves",
        "spines": "spines",
        "cores": "cores",
        "links": "links between switches",
    }
    say("", f"Fabric of {name}: " + ", ".join(f"{what} {fabric[key]:,}" for key, what in sizes.items() if fabric[key]))
    for oddity in fabric["oddities"]:
        parts = oddity["parts"]
        say(f"  {oddity['text']}: {len(parts):,}", *(f"    {part}" for part in parts[:_MOST_PARTS]))
        if len(parts) > _MOST_PARTS:
            say(f"    and {len(parts) - _MOST_PARTS:,} more, which --json lists")
    if not fabric["oddities"]:
        say("  Nothing is odd about it.")


def _say_trace(found: dict[str, Any], with_load: bool) -> None:
    from gpufleet.cli.terminal import print_table, say
    from gpufleet.report.wording import span

    for file in found["files"]:
        read = [field if field == name else f"{name} as {field}" for field, name in file["read"].items()]
        say(f"{file['path']}: {file['layout']}, {file['rows']:,} rows", f"  read: {', '.join(read)}")
        if file["ignored"]:
            say(f"  not used: {', '.join(file['ignored'])}")
        say(*(f"  {note}" for note in file["notes"]))
    jobs, users = found["jobs"], f" by {found['users']:,} users" if found["users"] else ""
    say("", f"{jobs['read']:,} jobs{users} over {span(found['span_seconds'])}. {jobs['replayable']:,} can be replayed.")
    for row in found["left_out"][:_MOST_ROWS]:
        say(f"  {row['jobs']:,} {row['state']}, such as job {row['example']}: {row['reason']}")

    amounts = ["Jobs", "GPU-hours", "Mean GPUs", *(["Fleet GPUs", "Load"] if with_load else [])]
    for title, parts, unnamed in (
        ("Cluster", found["by_cluster"], "(none)"),
        ("GPU type", found["by_gpu_type"], "(any)"),
    ):
        rows = [[name or unnamed, *_amounts(demand)] for name, demand in [*parts.items(), ("All", found["total"])]]
        print_table([title, *amounts], [row[: 1 + len(amounts)] for row in rows])


def _amounts(demand: dict[str, Any]) -> list[str]:
    layouts = {"jobs": ",", "gpu_hours": ",.0f", "mean_gpus": ",.1f", "fleet_gpus": ",", "load": ".2f"}
    return ["" if demand[key] is None else format(demand[key], layout) for key, layout in layouts.items()]


def import_fleet(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="SOURCE...",
            help="slurm.conf, its topology and sacctmgr's QOS and associations, or a list of nodes.",
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The fleet file to write.")] = Path("fleet.yaml"),
    json: o.Json = False,
) -> None:
    """Write a fleet file to edit, with a cluster for each source."""
    from gpufleet.cli.terminal import print_json, say

    found = gpufleet.import_fleet(sources, out)
    if json:
        print_json(found)
        return
    for source in found["sources"]:
        say(f"{source['path']}: {source['layout']}", *(f"  {note}" for note in source["notes"]))
        say(*(f"  not modelled: {setting}" for setting in source["not_modelled"]))
    for name, cluster in found["clusters"].items():
        types = f" ({', '.join(cluster['gpu_types'])})" if cluster["gpu_types"] else ""
        say(f"Cluster {name}: {cluster['nodes']:,} nodes, {cluster['gpus']:,} GPUs{types}")
        if levels := cluster.get("levels"):
            say(f"  levels: {', '.join(levels)}")
        if rules := cluster.get("slurm"):
            say("  " + ", ".join(f"{'QOS' if what == 'qos' else what}: {count:,}" for what, count in rules.items()))
    say(f"Wrote {out}.")


def generate(
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    jobs: Annotated[int, Option(metavar="N", help="How many jobs.")] = 10_000,
    gpus: Annotated[int, Option(metavar="N", help="The size of the fleet that they are meant for.")] = 512,
    load: Annotated[float, Option(metavar="X", help="GPU time asked for, over GPU time on offer.")] = 0.8,
    clusters: Annotated[int, Option(metavar="N", help="Give teams homes named cluster-0, cluster-1 and so on.")] = 1,
    profiles: Annotated[list[Path] | None, Option(metavar="FILE", help="Workloads for the jobs of one GPU.")] = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Write a synthetic trace that behaves like real ones."""
    from gpufleet.cli.terminal import print_json, progress_bar, say

    with progress_bar("Generating") as progress:
        gpufleet.generate(
            out, jobs=jobs, gpus=gpus, load=load, seed=seed, clusters=clusters, profiles=profiles, progress=progress
        )
    if json:
        print_json({"path": str(out), "jobs": jobs, "gpus": gpus, "load": load, "seed": seed, "synthetic": True})
    else:
        say(f"Wrote {jobs:,} synthetic jobs to {out}.")

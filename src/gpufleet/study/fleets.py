"""Turns what Slurm or Kubernetes says of its nodes into a fleet file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.formats.fleet.sources import find_fleet
from gpufleet.formats.output import Output
from gpufleet.formats.run import VERSION
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Cluster, Fleet
from gpufleet.study.inputs import listed


def import_fleet(sources: PathLike | Iterable[PathLike], out: PathLike | None = None) -> dict[str, Any]:
    """Join the clusters of whatever `read_fleet` reads. With `out`, write them as a fleet file."""
    named = listed(sources)
    found = [find_fleet(source) for source in named]
    if not found:
        raise InputError("No source was given. Name at least one file.")
    clusters = tuple(cluster for each in found for cluster in each.fleet.clusters)
    if (commonest := Counter(cluster.name for cluster in clusters).most_common(1)[0])[1] > 1:
        raise InputError(f"Two clusters are named '{commonest[0]}'. Rename a file, since a cluster is named after it.")
    if any(each.fleet != Fleet(each.fleet.clusters) for each in found[1:]):
        raise InputError("Only the first source can have teams or clouds. Name that fleet file first.")
    text = fleet_as_yaml(replace(found[0].fleet, clusters=clusters))
    if out is not None:
        path = Path(out)
        inputs = (file for each in found for file in each.fleet.files)
        with Output(path.parent, [], inputs, kind="imported-fleet").writing() as scratch:
            (scratch / path.name).write_bytes(text.encode())
    return {
        "version": VERSION,
        "sources": [
            {"path": str(source), "layout": each.layout, "notes": each.notes}
            for source, each in zip(named, found, strict=True)
        ],
        "clusters": {cluster.name: _totals(cluster) for cluster in clusters},
        "text": text,
    }


def _totals(cluster: Cluster) -> dict[str, Any]:
    types = dict.fromkeys(device.type for node in cluster.nodes for device in node.devices if device.type)
    return {"nodes": len(cluster.nodes), "gpus": cluster.gpus, "gpu_types": list(types)}

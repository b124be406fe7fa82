"""Hands a distributed job's ranks and routes to the operator's command, before it starts and after it has left."""

import json
import subprocess
from collections.abc import Sequence
from typing import Any

from gpufleet.backends.errors import RefusedError
from gpufleet.fabric.traffic import layout_of, traffic_of
from gpufleet.formats.backends.base import BackendSection
from gpufleet.formats.routes.addresses import ListedAddresses, MadeUpAddresses
from gpufleet.formats.routes.commands import SYNTAXES
from gpufleet.formats.routes.job import JobRoutes, Rank, as_json, job_routes, patches_of
from gpufleet.formats.routes.rules import switches_of
from gpufleet.formats.routes.stored import StoredWiring, cells_of
from gpufleet.model.allocation import Allocation
from gpufleet.model.fleet import Cluster
from gpufleet.model.job import Job
from gpufleet.model.units import GPU
from gpufleet.model.wiring import Routed

_TIMEOUT = 30.0


def documents(
    job: Job, allocation: Allocation, cluster: Cluster, first: int, settings: BackendSection
) -> dict[str, dict[str, Any]]:
    """What the command reads, by its action. `first` is the number of the cluster's first node."""
    routes, told = _routes(job, allocation, cluster, first), dict[str, dict[str, Any]]()
    for action in ("add", "remove"):
        told[action] = as_json(routes, remove=action == "remove") | {"cluster": cluster.name}
        if settings.routes_format in SYNTAXES:
            told[action]["switches"] = []
    # Rules on the address of a shared GPU would steer other jobs' traffic too.
    pinned = (routes.routes or routes.spine_routes) and all(slot.share == GPU for slot in allocation.tasks)
    if pinned and (fabric := cluster.fabric) and (dialect := SYNTAXES.get(settings.routes_format)):
        path = settings.routes_addresses
        cables = ListedAddresses(cluster, fabric, path) if path else MadeUpAddresses(cluster, fabric)
        for switch in switches_of(routes, cables):
            for action, document in told.items():
                text = dialect.script(job.id, switch, action == "remove", cables.made_up)
                document["switches"].append({"leaf": switch.leaf, "spine": switch.spine, "text": text})
    return told


def _routes(job: Job, allocation: Allocation, cluster: Cluster, first: int) -> JobRoutes:
    fabric, placement, wiring = cluster.fabric, allocation.tasks, allocation.wiring
    ranks = tuple(
        Rank(
            cluster.nodes[slot.node - first].name,
            device,
            fabric.leaves[fabric.leaf_of[slot.node - first]] if fabric else None,
        )
        for slot in placement
        for device in slot.devices
    )
    if not (fabric and wiring):
        return JobRoutes(job.id, ranks)
    leaves, layout = layout_of(placement, lambda node: fabric.leaf_of[node - first])
    traffic = traffic_of(job.request.collective, layout)
    if traffic.sampled:  # only some of its flows are modelled, so the switches are left to route them all
        return JobRoutes(job.id, ranks, Routed.HASHED)
    names = [fabric.leaves[leaf] for leaf in leaves]
    patches = patches_of(names, wiring.own, wiring.patched_to) if wiring.routed is Routed.PATCHED else []
    paths = StoredWiring(cells_of(wiring), fabric, leaves, traffic).paths()
    return job_routes(job.id, ranks, fabric, traffic, paths, wiring.routed, patches)


def hand_over(command: Sequence[str], document: dict[str, Any]) -> None:
    """The document goes to the command's standard input, so nothing that a user typed is ever an argument."""
    try:
        done = subprocess.run(command, input=json.dumps(document).encode(), capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RefusedError(f"the routes command failed: {error}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-300:]
        raise RefusedError(f"the routes command exited with {done.returncode}: {said}".removesuffix(": "))

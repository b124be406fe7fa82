"""Checks of the nodes that a backend would report, whatever its kind."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpufleet.backends.base import NodeReport
from gpufleet.controller.wording import listed
from gpufleet.formats.backends.live_fleet import BackendConfig
from gpufleet.formats.fleet.gpu_weights import unused_weights
from gpufleet.model.fleet import Cluster, Fleet, Node
from gpufleet.service.checks.findings import Finding, failure, logged_warnings, passed, warning

_NODES_UNDER_ONE_LEAF = 8  # fewer nodes with GPUs are likely to need no topology


def check_nodes(
    reports: Sequence[NodeReport], config: BackendConfig, to_add_gpus: str, to_add_types: str, to_add_leaves: str
) -> Iterator[Finding]:
    """The remedies are the backend's."""
    with_gpus = [each for each in reports if each.node.gpus]
    if not with_gpus:
        yield (warning if config.clouds else failure)("labels", "No owned node offers a GPU.", to_add_gpus)
        return
    types = Counter(device.type or "of no known type" for each in with_gpus for device in each.node.devices)
    counts = ", ".join(f"{count:,} {name}" for name, count in types.most_common())
    yield passed("labels", f"Nodes with GPUs: {len(with_gpus):,}. GPUs: {counts}.")
    if untyped := [each.node.name for each in with_gpus if not all(device.type for device in each.node.devices)]:
        text = f"The type of GPU is unknown on {listed(untyped)}, so a job that names a type does not run there."
        yield warning("labels", text, to_add_types)
    if closed := [f"{each.node.name} ({each.closed})" for each in with_gpus if each.closed]:
        yield warning("reachability", f"No job starts on {listed(closed)}.", "Repair the nodes, and open them again.")
    yield from _check_topology(reports, config, to_add_leaves)


def _check_topology(reports: Sequence[NodeReport], config: BackendConfig, remedy: str) -> Iterator[Finding]:
    with logged_warnings() as faults:
        fabric = config.fabric_for([(each.node, each.leaf) for each in reports])
    for fault in faults:
        yield warning("labels", fault, "Make the cluster's `fabric` in the fleet file agree with its nodes.")
    with_gpus = [each for each in reports if each.node.gpus]
    leaves, unplaced = {each.leaf for each in with_gpus} - {""}, [each.node.name for each in with_gpus if not each.leaf]
    if leaves and unplaced:
        yield warning("labels", f"The leaf switch of {listed(unplaced)} is unknown, so no node counts as near.", remedy)
    elif leaves:
        yield passed("labels", f"Every node with GPUs has a leaf switch. Leaves: {len(leaves):,}.")
    elif not fabric and len(with_gpus) > _NODES_UNDER_ONE_LEAF:
        yield warning(
            "labels", "No node's leaf switch is known, so gangs are placed with no regard to the network.", remedy
        )


def check_selectors(fleet: Fleet, nodes: Sequence[Node]) -> Iterator[Finding]:
    """`nodes` are those of all clusters."""
    for team in fleet.queues:
        if team.node_selector and not any(set(team.node_selector) <= set(node.labels) for node in nodes):
            labels = ", ".join(f"{key}={value}" for key, value in team.node_selector)
            text = f"No node has {labels}, which the team {team.name} selects, so its jobs get no owned node."
            yield failure("labels", text, "Correct the team's `node_selector`, or label its nodes.")
    if unused := unused_weights(replace(fleet, clusters=(Cluster("all", tuple(nodes)),))):
        types = listed(sorted({device.type for node in nodes for device in node.devices} - {""})) or "none"
        text = f"`gpu_weights` names {listed(unused)}, and no GPU is of that type."
        yield warning("labels", text, f"Correct or remove it. The types that were found: {types}.")

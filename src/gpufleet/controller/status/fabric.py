"""What is wrong with the clusters' fabrics, for those who look at the fleet."""

from collections.abc import Iterator

from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.wording import listed


def fabric_faults(state: ControllerState) -> dict[str, tuple[str, ...]]:
    """Of each cluster that has a fabric."""
    clusters = [cluster.name for cluster in state.nodes.fleet.clusters if cluster.fabric]
    rerouted = [each for each in state.records.values() if each.run and each.run.rerouted] if clusters else []
    return {cluster: tuple(_faults(state, cluster, rerouted)) for cluster in clusters}


def _faults(state: ControllerState, cluster: str, rerouted: list[JobRecord]) -> Iterator[str]:
    known, loader = state.subnets.get(cluster), state.table_loaders.get(cluster)
    if known and (down := known.faults()):
        yield f"down: {listed(down)}"
    if touched := [each.id for each in rerouted if each.cluster == cluster]:
        yield f"jobs that lost links: {listed(touched)}"
    if loader and loader.error:
        yield f"the forwarding tables are not loaded, so no job of several nodes can start: {loader.error}"

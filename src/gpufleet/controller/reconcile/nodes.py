"""Gives the running scheduler every change of nodes, fabrics, teams, clouds and the cap."""

import logging
from collections.abc import Collection

from gpufleet.controller.reconcile.evictions import Evictor
from gpufleet.controller.reconcile.subnets import SubnetReconciler
from gpufleet.controller.state.constraints import PlacementConstraints
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.state.usage import load_budgets
from gpufleet.model.events import FleetChanged, NodeAdded, NodeRemoved, SettingsChanged
from gpufleet.model.job import NodeName

log = logging.getLogger("gpufleet.live")


class NodeReconciler:
    def __init__(self, state: ControllerState, evictor: Evictor, subnets: SubnetReconciler) -> None:
        self._state, self._evictor, self._subnets = state, evictor, subnets
        self._warned: set[str] = set()

    def reconcile(self, outdated: Collection[str]) -> None:
        """`outdated` are the clusters whose nodes may have changed."""
        state, declared = self._state, self._state.settings.fleet
        fabrics = {name: self._subnets.fabric_builder(name) for name in outdated}
        changes = state.nodes.discover(declared, state.workers, fabrics)
        if changes:
            state.events.add(FleetChanged(changes))
            state.constraints = PlacementConstraints(declared, state.nodes)
            added = {(each.cluster, each.node.name) for each in changes if isinstance(each, NodeAdded)}
            self._update_jobs(added | {(each.cluster, each.node) for each in changes if isinstance(each, NodeRemoved)})
        if state.events:
            state.events.apply(state.now)  # new nodes have no numbers until then
        if any(isinstance(each, SettingsChanged) for each in changes):
            load_budgets(state)
        if state.speeds:
            state.speeds.follow_fleet()
        if changes:
            self._warn_of_unknown_types()
        for name in outdated:
            clouds = declared.backends[name].clouds
            for event in state.nodes.availability_events(state.workers[name], clouds, state.drained):
                state.events.add(event)
            self._subnets.report_links(name)

    def _warn_of_unknown_types(self) -> None:
        """A replay would refuse these. A live fleet must go on."""
        weights, speeds = self._state.ledger.quotas.weights, self._state.speeds
        if not weights and not speeds:
            return
        types = {device.type for node in self._state.nodes.fleet.nodes for device in node.devices}
        warnings = {f"gpu_weights does not list '{name}', so it counts as 1" for name in types if weights.lacks(name)}
        if speeds:
            unlisted = (name for name in types if not speeds.is_listed(name))
            warnings |= {f"--speeds does not list '{name}', so its speed is a guess at first" for name in unlisted}
        for warning in sorted(warnings - self._warned):
            log.warning("%s", warning)
        self._warned = warnings

    def _update_jobs(self, nodes: Collection[NodeName]) -> None:
        """A new or changed node starts empty, so its jobs are booked again. Waiting jobs may have other options."""
        state = self._state
        for record in state.records.values():
            if record.run and any((record.cluster, task.node) in nodes for task in record.run.tasks):
                self._evictor.abandon_plan(record)
                if not record.real_run:
                    state.events.withdraw(record)
                    record.run = None
                elif record.scheduled_as:
                    state.events.adopt(record)
                state.queue.add(record)
            if not record.run:
                record.rejected, record.read_at = None, 0.0
                record.avoids.clear()
                state.queue.add(record)

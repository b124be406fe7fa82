"""When the operator's routes command runs: before a job of several nodes starts, and after it has left."""

from typing import Any

from gpufleet.backends.errors import RefusedError
from gpufleet.controller.clusters import routes
from gpufleet.controller.clusters.worker import Failure, Operation
from gpufleet.controller.records import JobRecord, Run
from gpufleet.controller.state.controller_state import ControllerState

_PENDING_REMOVALS = "unwiring"


class RouteHooks:
    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self._removals: list[tuple[str, dict[str, Any]]] = []
        for cluster, document in state.store.get(_PENDING_REMOVALS, []):
            self.remove(cluster, document)

    def prepare(self, record: JobRecord, run: Run) -> None:
        """Give the run its routes, if it needs any. Raises `InputError` if they cannot be written."""
        state, nodes = self._state, self._state.ledger.nodes
        settings, entry = state.workers[record.cluster].backend.setup.settings, state.entries.get(record.id)
        if settings.routes_command and not run.routes and entry and len({t.node for t in entry.allocation.tasks}) > 1:
            names = {task.node: nodes[task.node].spec.name for task in entry.allocation.tasks}
            cluster = state.nodes.cluster(record.cluster)
            run.routes = routes.documents(record.job, entry.allocation, cluster, names, settings)

    def remove(self, cluster: str, document: dict[str, Any]) -> None:
        """It runs before any later start, which may be on the same GPUs. For that reason it is not tried again."""
        state, removal = self._state, (cluster, document)
        if cluster not in state.workers or not state.workers[cluster].backend.setup.settings.routes_command:
            return

        def done(failure: Failure | None) -> None:
            if isinstance(failure, RefusedError):
                state.store.add_warning(state.now, document["job"], "routes-left", f"its routes may be left: {failure}")
            elif failure:
                return  # this replica no longer leads, and the next one will see to it
            self._removals.remove(removal)
            state.store.set(_PENDING_REMOVALS, self._removals)

        self._removals.append(removal)
        state.store.set(_PENDING_REMOVALS, self._removals)
        state.outbox.add(cluster, Operation(lambda backend: routes.run_command(backend, document), done, first=True))

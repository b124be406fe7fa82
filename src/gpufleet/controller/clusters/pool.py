"""One worker for each backend of the fleet file."""

import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from urllib.parse import quote

from gpufleet.backends.base import Backend, Setup
from gpufleet.controller.clusters.shadow import ShadowBackend
from gpufleet.controller.clusters.worker import BackendWorker
from gpufleet.formats.backends.live_fleet import LiveFleet
from gpufleet.model.fleet import Fleet, Node


class WorkerPool:
    def __init__(self, folder: Path, shadow: bool, leading: Callable[[], bool], on_result: Callable[[], None]) -> None:
        self.workers: dict[str, BackendWorker] = {}  # replaced and never changed, so any thread may read it
        self._folder, self._shadow, self._leading, self._on_result = folder, shadow, leading, on_result
        self._configs: dict[str, object] = {}
        self._started, self._label_keys = False, frozenset[str]()
        self._fleet = Fleet(())

    def changed_by(self, fleet: LiveFleet) -> set[str]:
        """The backends that this fleet adds, removes or gives other settings."""
        configs = _configs_of(fleet)
        return {name for name in {*configs, *self._configs} if configs.get(name) != self._configs.get(name)}

    def configure(self, fleet: LiveFleet) -> None:
        """After an `InputError` nothing has changed."""
        changed, before = self.changed_by(fleet), self.workers
        wakes = {name: before[name].wake if name in before else threading.Event() for name in fleet.backends}
        backends = {name: self._backend(name, fleet, wake) for name, wake in wakes.items() if name in changed}
        self._configs, self._fleet = _configs_of(fleet), fleet.fleet
        self._label_keys = frozenset(key for queue in fleet.fleet.queues for key, _ in queue.node_selector)
        self.workers = {
            name: before.get(name) or BackendWorker(backends[name], wake, self._on_result)
            for name, wake in wakes.items()
        }
        for name, backend in backends.items():
            if name in before:
                before[name].replace_backend(backend)
            elif self._started:
                self.workers[name].start()
        for name in before.keys() - self.workers.keys():
            before[name].stop()

    def start(self) -> None:
        self._started = True
        for worker in self.workers.values():
            worker.start()

    def stop(self) -> None:
        for worker in self.workers.values():
            worker.stop()
        for worker in self.workers.values():
            worker.join()

    def _backend(self, name: str, fleet: LiveFleet, wake: threading.Event) -> Backend:
        config, folder = fleet.backends[name], cluster_folder(self._folder, name)
        nodes = _declared_nodes(fleet, name)
        setup = Setup(
            name,
            config.settings,
            folder,
            nodes,
            config.clouds,
            self._shadow,
            wake.set,
            self._leading,
            lambda: self._label_keys,
            lambda: self._fleet,
        )
        kind = config.settings.kind  # imported late, since each kind has libraries of its own
        backend: Backend = getattr(import_module(f"gpufleet.backends.{kind}"), f"{kind.title()}Backend")(setup)
        return ShadowBackend(backend) if self._shadow else backend


def cluster_folder(state: Path, cluster: str) -> Path:
    return state / quote(cluster, safe="").replace(".", "%2E")


def _configs_of(fleet: LiveFleet) -> dict[str, object]:
    return {name: (each.settings, each.clouds, _declared_nodes(fleet, name)) for name, each in fleet.backends.items()}


def _declared_nodes(fleet: LiveFleet, name: str) -> tuple[Node, ...]:
    return next((cluster.nodes for cluster in fleet.fleet.clusters if cluster.name == name), ())

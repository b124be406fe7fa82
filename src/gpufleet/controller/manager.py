"""The controller's process: leader election, threads, the lock around the control loop, and reloading settings."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from itertools import chain
from pathlib import Path

from gpufleet.backends.election import Election, FolderLock
from gpufleet.backends.errors import DiskFullError, UnavailableError
from gpufleet.backends.local.gpu_locks import GpuLocks
from gpufleet.backends.local.logs import prune_logs
from gpufleet.controller.clusters.pool import WorkerPool, cluster_folder
from gpufleet.controller.fleet_check import StoredState, check_fleet, describe_backends, local_gpus_of
from gpufleet.controller.loop import ControlLoop
from gpufleet.controller.settings import Settings
from gpufleet.controller.status.teams import JobTotals
from gpufleet.controller.storage import disk
from gpufleet.controller.storage.archive import apply_retention
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.job_store import JobStore
from gpufleet.controller.storage.recovery import recover
from gpufleet.controller.storage.team_samples import SECONDS_BETWEEN_SAMPLES, add_sample
from gpufleet.controller.views import Health
from gpufleet.controller.webhooks.sender import Senders
from gpufleet.controller.wording import listed
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.formats.backends.live_fleet import LiveFleet
from gpufleet.formats.backends.local import LocalSection
from gpufleet.model.errors import InputError
from gpufleet.model.garbage import rare_collections
from gpufleet.model.units import HOUR
from gpufleet.policy import registry

log = logging.getLogger("gpufleet.live")

_LONGEST_SLEEP = 1.0
_HUNG_AFTER = 300.0  # seconds in which the control loop has not run to its end
_RELOAD_TIMEOUT, _RELOAD_PAUSE = 30.0, 0.05
# With Python's default, what pages keep for a few seconds ages so fast that it brings on full garbage collections.
# In a large fleet each of those stops every thread for a second.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class ControllerManager:
    """Every method is for any thread."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        if settings.recipe.clairvoyant:
            name = settings.recipe.name
            raise InputError(
                f"{name} is told how long jobs will run, which only a replay knows. Choose another policy."
            )
        registry.build(settings.recipe)
        self.settings, self.folder = settings, folder
        self.failure = ""  # why it ended by itself
        self._lock = threading.RLock()
        self._wake, self._ready, self._closing, self._ended = (threading.Event() for _ in range(4))
        self._election, self._gpu_locks = self._choose_election(), GpuLocks()
        self.pool = WorkerPool(folder, settings.shadow, self._election.leading, self._wake.set)
        self.pool.configure(settings.fleet)
        self._senders = Senders(self._election.leading)
        self._thread = threading.Thread(target=self._run, name="gpufleet-controller", daemon=True)
        self._database: Database | None = None
        self._loop: ControlLoop | None = None
        self._ran_at, self._next_cleanup, self._next_sample = math.inf, 0.0, 0.0

    def start(self) -> None:
        """With a Lease this returns at once, and the replica stands by until it leads."""
        if not self._election.contested:
            self._take_over()
        self._thread.start()

    def wait_ready(self, timeout: float | None = None) -> bool:
        return self._ready.wait(timeout) and not self._closing.is_set()

    def has_ended(self) -> bool:
        return self._ended.is_set()

    def close(self) -> None:
        """Jobs go on running."""
        self._closing.set()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def health(self) -> Health:
        alive = not self._closing.is_set() and time.monotonic() < self._ran_at + _HUNG_AFTER
        leading = alive and self._election.leading()
        return Health(alive, leading, leading and self._ready.is_set())

    @property
    def database(self) -> Database:
        if self._database is None or not self.health().leading:
            raise UnavailableError("This replica does not lead. Ask the one that does.")
        return self._database

    @contextmanager
    def locked(self) -> Iterator[ControlLoop]:
        """No job is scheduled while the block runs, so it must be short."""
        with self._lock:
            if self._loop is None or not self.health().ready:
                raise UnavailableError("This replica is not ready: it is starting, standing by or stopping.")
            self._loop.state.now = max(self._loop.state.now, time.time())
            yield self._loop

    def run_once(self, loop: ControlLoop) -> float:
        """With the lock held. A run that fails leaves memory ahead of the disk, so it is the last."""
        try:
            if self._closing.is_set():
                raise UnavailableError("it is closing")
            if not self._election.leading():
                raise UnavailableError("this replica has lost its Lease")
            next_run = loop.run_once(time.time())
        except Exception as error:
            self._fail(error)
            raise UnavailableError(f"The scheduler has stopped: {error}.") from error
        self._ran_at = time.monotonic()
        if loop.ready:
            self._ready.set()
        return next_run

    def reload(self, fleet: LiveFleet) -> None:
        """Take up an edited fleet file, or raise `InputError` and change nothing."""
        if _lease_address(fleet) != _lease_address(self.settings.fleet):
            raise InputError("The lease, or the cluster that holds it, changes only when the service is restarted.")
        deadline = time.monotonic() + _RELOAD_TIMEOUT
        while True:
            with self._lock:
                if self._closing.is_set():
                    return
                # A start that is on its way was planned for the old settings, and the check would not see it.
                changed, records = self.pool.changed_by(fleet), self._loop.state.records if self._loop else {}
                busy = changed & {record.cluster for record in records.values() if record.pending_operations}
                if not busy:
                    self._apply(fleet)
                    return
            if time.monotonic() > deadline:
                raise InputError(f"Calls to {listed(sorted(busy))} have not returned. Save the file again later.")
            time.sleep(_RELOAD_PAUSE)

    def _apply(self, fleet: LiveFleet) -> None:
        loop = self._loop
        if loop:  # a standby checks the file when it takes over
            records = () if self.settings.shadow else loop.state.records.values()
            jobs = [record for record in records if record.managed or record.submission]
            check_fleet(StoredState(self.folder, jobs, loop.state.store.get("backends", {}), loop.state.drained), fleet)
        with self._gpu_locks.changing_to(chain(*local_gpus_of(fleet).values()) if loop else ()):
            self.pool.configure(fleet)
        self.settings = replace(self.settings, fleet=fleet)
        if loop:
            self._remember_backends(loop.state.store)
            loop.reconfigure(self.settings, self.pool.workers)
            self.run_once(loop)

    def _choose_election(self) -> Election:
        """A shadow changes nothing, so it takes no Lease from the service that leads."""
        leased = _leased(self.settings.fleet)
        if len(leased) > 1:
            raise InputError("Several backends name a lease, but there is one leader. Keep one of them.")
        if not leased or self.settings.shadow:
            return FolderLock(self.folder)
        election: Election = import_module("gpufleet.backends.kubernetes.lease").Lease(leased[0])
        return election

    def _take_over(self) -> None:
        if not self._election.win(self._closing):
            return
        try:
            with self._lock:
                disk.release_space(self.folder)
                self._database = Database(self.folder)
                JobStore.prepare(self._database)
                recover(self._database, time.time())
                store, settings = JobStore(self._database), self.settings
                jobs = [] if settings.shadow else store.records({})
                stored = StoredState(self.folder, jobs, store.get("backends", {}), store.get("drained", []))
                check_fleet(stored, settings.fleet, settings.forget_clusters)
                with self._gpu_locks.changing_to(chain(*local_gpus_of(settings.fleet).values())):
                    store.become_only_writer()
                self._remember_backends(store)
                self._loop = ControlLoop(settings, store, self.pool.workers)
        except OSError as error:
            self._release()
            raise InputError(f"{self.folder} cannot be used: {error.strerror}.") from None
        except BaseException:
            self._release()
            raise

    def _remember_backends(self, store: JobStore) -> None:
        if not self.settings.shadow:
            store.set("backends", describe_backends(self.settings.fleet))
            store.set("keep_logs", store.get("keep_logs", {}) | _keep_logs_of(self.settings.fleet))

    def _prune_former_clusters(self) -> None:
        """A local cluster that was renamed or removed has no backend to prune its logs."""
        with self._lock:
            assert self._loop
            for name, keep_seconds in self._loop.state.store.get("keep_logs", {}).items():
                if name not in _keep_logs_of(self.settings.fleet):
                    with suppress(OSError):  # it is gone, or not yet empty
                        prune_logs(folder := cluster_folder(self.folder, name), (), keep_seconds)
                        if name not in self.settings.fleet.backends:
                            folder.rmdir()

    def _run(self) -> None:
        with rare_collections(_OBJECTS_BETWEEN_COLLECTIONS):
            self._run_until_closed()
        self._ready.set()
        self._ended.set()

    def _run_until_closed(self) -> None:
        try:
            if self._election.contested:
                self._take_over()
            with self._lock:
                if self._loop:
                    self.pool.start()
            while self._loop and not self._closing.is_set():
                self._wake.clear()
                with self._lock:
                    next_run = self.run_once(self._loop)
                self._sample_teams(self._loop)
                self._senders.follow(self._loop.state.webhooks.backlogs.values())
                self._clean_up()
                self._wake.wait(min(next_run - time.time(), _LONGEST_SLEEP))
        except Exception as error:
            self._fail(error)
        self._senders.stop()
        with self._lock, suppress(UnavailableError):
            if self._loop and not self.failure and self._election.leading():
                self._loop.commit(closing=True)
        self.pool.stop()
        with self._lock:
            self._release()

    def _sample_teams(self, loop: ControlLoop) -> None:
        assert self._database
        if loop.ready and (now := time.time()) >= self._next_sample:
            self._next_sample = (now // SECONDS_BETWEEN_SAMPLES + 1) * SECONDS_BETWEEN_SAMPLES
            with self._lock:
                teams = JobTotals(loop.state).teams
            with suppress(DiskFullError):  # the charts have a gap
                add_sample(self._database, now, teams)

    def _clean_up(self) -> None:
        assert self._database
        self._database.flush()
        if (now := time.time()) >= self._next_cleanup:
            self._next_cleanup = now + HOUR
            self._prune_former_clusters()
            try:
                if apply_retention(self._database, now, self.settings.keep_history):
                    self._next_cleanup = now + _LONGEST_SLEEP
                disk.reserve_space(self.folder)
            except (OSError, DiskFullError) as error:
                log.warning("old history cannot be archived: %s", error)

    def _fail(self, error: Exception) -> None:
        if not self._closing.is_set():
            foreseen = isinstance(error, UnavailableError | InputError)
            self.failure = str(error) if foreseen else repr(error)
            log.error("the scheduler stops: %s", self.failure, exc_info=None if foreseen else error)
            self._closing.set()
            self._wake.set()

    def _release(self) -> None:
        if self._database:
            self._database.flush()
            self._database.close()
            if self._election.leading():
                disk.reserve_space(self.folder, even_the_last=True)
        self._gpu_locks.release()
        self._election.resign()


def _keep_logs_of(fleet: LiveFleet) -> dict[str, float]:
    sections = ((name, backend.settings) for name, backend in fleet.backends.items())
    return {name: section.keep_logs for name, section in sections if isinstance(section, LocalSection)}


def _leased(fleet: LiveFleet) -> list[KubernetesSection]:
    sections = (backend.settings for backend in fleet.backends.values())
    return [each for each in sections if isinstance(each, KubernetesSection) and each.lease]


def _lease_address(fleet: LiveFleet) -> list[object]:
    return [(each.lease, each.kubeconfig, each.context) for each in _leased(fleet)]

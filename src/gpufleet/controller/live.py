"""A running scheduler, as its service and its users' programs see it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Self
from urllib.parse import quote

from gpufleet.backends.base import Backend, Phase, Setup, Submission
from gpufleet.backends.election import Election, FolderLock
from gpufleet.backends.errors import DiskFullError, ForbiddenError, NoSuchError, UnavailableError
from gpufleet.controller import disk, queries
from gpufleet.controller.admission import asks_of, job_from
from gpufleet.controller.archive import apply_retention
from gpufleet.controller.describe import job_view
from gpufleet.controller.desk import Settings
from gpufleet.controller.driver import Driver
from gpufleet.controller.fleet_check import StoredState, check_fleet, describe_backends
from gpufleet.controller.journal import Journal
from gpufleet.controller.overview import snapshot_of
from gpufleet.controller.recovery import recover
from gpufleet.controller.site import Site
from gpufleet.controller.store import Store
from gpufleet.controller.views import Health, JobView, Snapshot, Why
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.formats.backends.reach import LiveFleet
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.job import Job
from gpufleet.model.recipe import Recipe
from gpufleet.model.units import DAY, HOUR
from gpufleet.policy import registry
from gpufleet.scheduler import forecast

log = logging.getLogger("gpufleet.live")

DRY_RUN = "dry-run"
_LONGEST_SLEEP = 1.0
_LONGEST_TURN = 300.0  # after which the driver counts as hung
_ESTIMATES_KEPT = 5.0  # seconds at least, and ten times what they took


class Live:
    """Every method blocks, and is for any thread. Those that ask or act raise `UnavailableError` unless it is ready."""

    def __init__(
        self,
        fleet: LiveFleet,
        recipe: Recipe,
        folder: Path,
        *,
        shadow: bool = False,
        restart_cost: float = 60.0,
        delay_budget: float = 0.05,
        seed: int = 0,
        max_stops: int = 8,
        keep_history: float = 90 * DAY,
        forget_clusters: Sequence[str] = (),
    ) -> None:
        if recipe.clairvoyant:
            raise InputError(
                f"{recipe.name} is told how long jobs will run, which only a replay knows. Choose another policy."
            )
        registry.build(recipe)
        self.failure = ""
        self._settings = Settings(
            fleet, recipe, shadow, restart_cost, delay_budget, seed, max_stops, tuple(forget_clusters)
        )
        self._keep_history, self._next_cleanup = keep_history, 0.0
        self._folder = Path(folder)
        self._lock, self._estimating = threading.RLock(), threading.Lock()
        self._wake, self._ready, self._closing, self._ended = (threading.Event() for _ in range(4))
        self._election = self._choose_election()
        self._sites = {name: self._site(name) for name in fleet.backends}
        self._thread = threading.Thread(target=self._run, name="gpufleet-driver", daemon=True)
        self._store: Store | None = None
        self._driver: Driver | None = None
        self._turned_at = math.inf
        self._estimates: tuple[float, dict[str, float]] = -math.inf, {}

    # Its life.

    def start(self) -> None:
        """With a Lease this returns at once, and the replica stands by until it leads."""
        if not self._election.contested:
            self._take_over()
        self._thread.start()

    def wait_ready(self, timeout: float | None = None) -> bool:
        return self._ready.wait(timeout) and not self._closing.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended: by `close`, or by itself, with the cause in `failure`."""
        return self._ended.wait(timeout)

    def close(self) -> None:
        """Jobs go on running."""
        self._closing.set()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def __enter__(self) -> Self:
        self.start()
        self.wait_ready()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def health(self) -> Health:
        alive = not self._closing.is_set() and time.monotonic() < self._turned_at + _LONGEST_TURN
        leading = alive and self._election.leading()
        trouble = {name: site.trouble for name, site in self._sites.items() if site.heard and site.trouble}
        return Health(alive, leading, leading and self._ready.is_set(), trouble)

    @property
    def store(self) -> Store:
        if self._store is None or not self.health().leading:
            raise UnavailableError("This replica does not lead. Ask the one that does.")
        return self._store

    def backend(self, name: str) -> Backend:
        return self._sites[name].backend

    # What users do.

    def submit(
        self, submission: Submission, dry_run: bool = False, check: Callable[[Job, set[str]], None] | None = None
    ) -> Why:
        """The job is on disk when this returns. Only a dry run has an expected start; for a real job, ask `why`.

        `check` may refuse the job as each cluster reads it. It is also given the fleet's teams that the cluster
        does not grant to this user as a namespace or an account.
        """
        if self._settings.shadow and not dry_run:
            raise InputError(
                "This service runs in shadow mode, and starts nothing. Use --dry-run, or submit as before."
            )
        with self._driving() as driver:
            if first := self._submitted_before(driver, submission, dry_run):
                return first
        asks = asks_of(submission, self._sites, vet=True)
        if check:
            teams = {team.name for team in self._settings.fleet.fleet.queues}
            for site, ask in asks.items():
                granted = self.backend(site).setup.settings.teams_granted(submission.user)
                check(job_from(ask, "", 0.0, submission), teams.difference(granted))
        with self._driving() as driver:
            if first := self._submitted_before(driver, submission, dry_run):
                return first
            desk, record = driver.desk, driver.draft(submission, asks, DRY_RUN if dry_run else "")
            queries.refuse_if_hopeless(desk, record)
            if not dry_run:
                disk.check_room(self._folder)
                driver.accept(record)
                self._turn(driver)
                return queries.why_of(desk, record)
            trial = queries.trial_desk(desk, record)
            why = queries.why_of(trial, record)
        return _with_start(why, forecast.expected_starts(forecast.Snapshot(trial.scheduler, trial.now), {DRY_RUN}))

    def cancel(self, id: str, user: str | None) -> JobView:
        """No `user` means an administrator. A user may cancel only what they submitted."""
        with self._driving() as driver:
            desk, view = driver.desk, self._view(driver, id)
            if user is not None and not (view.submitted and view.user == user):
                raise ForbiddenError(f"Job {id} was not submitted by you. Ask an administrator to cancel it.")
            if record := desk.records.get(id):
                if self._settings.shadow or not record.managed:
                    raise InputError(f"Job {id} belongs to another scheduler. Cancel it in {record.site}.")
                record.cancelled_by = record.cancelled_by or user or "an administrator"
                desk.due[record] = None
                desk.journal.save(record)
                self._turn(driver)
                if not record.report:  # or its cluster keeps the cancellation
                    self._check_recorded(driver, "cancellation")
            return self._view(driver, id)

    def release(self, ids: Sequence[str] | None, renting: bool = False) -> list[JobView]:
        """Let jobs run that a restore has held. None means all of them."""
        with self._driving() as driver:
            held = {id: record for id, record in driver.desk.records.items() if record.held}
            for id in ids or ():
                if id not in held:
                    raise InputError(f"Job {self._view(driver, id).id} is not held because of a restore.")
            chosen = list(held if ids is None else dict.fromkeys(ids))
            driver.release([held[id] for id in chosen], renting)
            self._turn(driver)
            self._check_recorded(driver, "release")
            return [self._view(driver, id) for id in chosen]

    def drain(self, cluster: str, node: str, drained: bool = True) -> None:
        """A drained node takes no new jobs. Checkpointable ones are stopped and wait again, and the rest finish."""
        with self._driving() as driver:
            desk, clusters = driver.desk, [each.name for each in self._settings.fleet.fleet.clusters]
            if cluster not in clusters:
                raise NoSuchError(f"There is no cluster '{cluster}'. {suggest(cluster, clusters)}")
            if (cluster, node) not in desk.atlas.numbers and (cluster, node) not in desk.drained:
                raise NoSuchError(f"{cluster} has no node '{node}'. {suggest(node, desk.atlas.nodes_of(cluster)[:50])}")
            driver.drain(cluster, node, drained)
            self._turn(driver)
            self._check_recorded(driver, "change")

    def _check_recorded(self, driver: Driver, what: str) -> None:
        if driver.desk.disk_full:
            raise DiskFullError(
                f"The service's disk is full, so this {what} is in force but not yet recorded. "
                "Repeat it if the service restarts before space is freed."
            )

    # What users ask.

    def job(self, id: str) -> JobView:
        with self._driving() as driver:
            return self._view(driver, id)

    def why(self, id: str) -> Why:
        with self._driving() as driver:
            why, desk = self._why(driver, id), driver.desk
            if why.job.phase is not Phase.WAITING or id not in desk.scheduler.state.entries:
                return why
            snapshot = forecast.Snapshot(desk.scheduler, desk.now)
        return _with_start(why, forecast.expected_starts(snapshot, {id}))

    def ended(self, limit: int = 100, user: str | None = None) -> list[JobView]:
        """The newest first."""
        with self._driving() as driver:
            return driver.desk.journal.ended(limit, user)

    def snapshot(self, estimates: bool = False) -> Snapshot:
        """With `estimates`, waiting jobs have expected starts, which may be some seconds old."""
        starts = self._expected_starts() if estimates else {}
        with self._driving() as driver:
            snapshot = snapshot_of(driver)
        jobs = (
            replace(job, expected_start=starts[job.id]) if job.phase is Phase.WAITING and job.id in starts else job
            for job in snapshot.jobs
        )
        return replace(snapshot, jobs=tuple(jobs))

    def _expected_starts(self) -> dict[str, float]:
        with self._estimating:
            if (began := time.monotonic()) >= self._estimates[0]:
                with self._driving() as driver:
                    snapshot = forecast.Snapshot(driver.desk.scheduler, driver.desk.now)
                starts = forecast.expected_starts(snapshot)
                self._estimates = began + max(_ESTIMATES_KEPT, 10 * (time.monotonic() - began)), starts
            return self._estimates[1]

    def _view(self, driver: Driver, id: str) -> JobView:
        desk = driver.desk
        if view := job_view(desk, desk.records[id]) if id in desk.records else desk.journal.ended_job(id):
            return view
        raise NoSuchError(f"There is no job '{id}'. `gpufleet status` lists them, and `export` has archived ones.")

    def _why(self, driver: Driver, id: str) -> Why:
        desk = driver.desk
        if id in desk.records:
            return queries.why_of(desk, desk.records[id])
        return queries.why_ended(desk, self._view(driver, id))

    def _submitted_before(self, driver: Driver, submission: Submission, dry_run: bool) -> Why | None:
        first = submission.key and not dry_run and driver.desk.journal.job_with_key(submission.user, submission.key)
        return self._why(driver, first) if first else None

    # Its threads.

    def _choose_election(self) -> Election:
        """A shadow changes nothing, so it takes no Lease from the service that leads."""
        reaches = self._settings.fleet.backends.values()
        leased = [
            each.settings for each in reaches if isinstance(each.settings, KubernetesSection) and each.settings.lease
        ]
        if len(leased) > 1:
            raise InputError("Several backends name a lease, but there is one leader. Keep one of them.")
        if not leased or self._settings.shadow:
            return FolderLock(self._folder)
        election: Election = import_module("gpufleet.backends.kubernetes.lease").Lease(leased[0])
        return election

    def _site(self, name: str) -> Site:
        fleet, wake = self._settings.fleet, threading.Event()
        reach = fleet.backends[name]
        nodes = next((cluster.nodes for cluster in fleet.fleet.clusters if cluster.name == name), ())
        folder = self._folder / quote(name, safe="").replace(".", "%2E")
        setup = Setup(
            name, reach.settings, folder, nodes, reach.clouds, self._settings.shadow, wake.set, self._election.leading
        )
        kind = reach.settings.kind  # imported late, since each kind has libraries of its own
        return Site(
            getattr(import_module(f"gpufleet.backends.{kind}"), f"{kind.title()}Backend")(setup), wake, self._wake.set
        )

    def _take_over(self) -> None:
        if not self._election.win(self._closing):
            return
        try:
            disk.release_space(self._folder)
            self._store = Store(self._folder)
            Journal(self._store)  # refuses the database of a later release
            recover(self._store, time.time())
            journal, fleet = Journal(self._store), self._settings.fleet
            jobs = [] if self._settings.shadow else journal.records({})
            state = StoredState(self._folder, jobs, journal.get("backends", {}))
            check_fleet(state, fleet, self._settings.forget_clusters)
            journal.take_charge()
            if not self._settings.shadow:
                journal.set("backends", describe_backends(fleet))
            self._driver = Driver(self._settings, journal, self._sites)
        except OSError as error:
            self._let_go()
            raise InputError(f"{self._folder} cannot be used: {error.strerror}.") from None
        except BaseException:
            self._let_go()
            raise

    def _run(self) -> None:
        threads = [
            threading.Thread(target=site.serve, args=(self._closing,), name=f"gpufleet-{name}", daemon=True)
            for name, site in self._sites.items()
        ]
        try:
            if self._election.contested:
                self._take_over()
            for thread in threads:
                thread.start()
            while self._driver and not self._closing.is_set():
                self._wake.clear()
                with self._lock:
                    next_turn = self._turn(self._driver)
                self._clean_up()
                self._wake.wait(min(next_turn - time.time(), _LONGEST_SLEEP))
        except Exception as error:
            self._fail(error)
        for site in self._sites.values():
            site.wake()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        with self._lock:
            self._let_go()
        self._ready.set()
        self._ended.set()

    def _clean_up(self) -> None:
        assert self._store
        self._store.flush()
        if (now := time.time()) >= self._next_cleanup:
            self._next_cleanup = now + HOUR
            try:
                if apply_retention(self._store, now, self._keep_history):
                    self._next_cleanup = now + _LONGEST_SLEEP
                disk.reserve_space(self._folder)
            except (OSError, DiskFullError) as error:
                log.warning("old history cannot be archived: %s", error)

    def _turn(self, driver: Driver) -> float:
        """But for a full disk, a turn that fails leaves memory ahead of the disk, so it is the last."""
        try:
            if self._closing.is_set():
                raise UnavailableError("it is closing")
            if not self._election.leading():
                raise UnavailableError("this replica has lost its Lease")
            next_turn = driver.turn(time.time())
        except Exception as error:
            self._fail(error)
            raise UnavailableError(f"The scheduler has stopped: {error}.") from error
        self._turned_at = time.monotonic()
        if driver.ready:
            self._ready.set()
        return next_turn

    def _fail(self, error: Exception) -> None:
        if not self._closing.is_set():
            foreseen = isinstance(error, UnavailableError | InputError)
            self.failure = str(error) if foreseen else repr(error)
            log.error("the scheduler stops: %s", self.failure, exc_info=None if foreseen else error)
            self._closing.set()
            self._wake.set()

    def _let_go(self) -> None:
        if self._store:
            self._store.flush()
            self._store.close()
        self._election.resign()

    @contextmanager
    def _driving(self) -> Iterator[Driver]:
        with self._lock:
            if self._driver is None or not self.health().ready:
                raise UnavailableError("This replica is not ready: it is starting, standing by or stopping.")
            self._driver.desk.now = max(self._driver.desk.now, time.time())
            yield self._driver


def _with_start(why: Why, starts: dict[str, float]) -> Why:
    return replace(why, job=replace(why.job, expected_start=starts.get(why.job.id, why.job.expected_start)))

"""One running service: the controller, and the API in front of it."""

import logging
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from gpufleet.backends.errors import UnavailableError
from gpufleet.backends.local.machine import bare_node
from gpufleet.controller.controller import Controller
from gpufleet.controller.manager import ControllerManager
from gpufleet.controller.storage.disk import reserve_space
from gpufleet.formats.backends.live_fleet import LiveFleet, local_fleet
from gpufleet.model.errors import InputError
from gpufleet.service.access import Access
from gpufleet.service.access.sign_in.settings import SignInSettings
from gpufleet.service.address import published
from gpufleet.service.api.app import build_app
from gpufleet.service.api.context import ApiContext
from gpufleet.service.api.middleware import Limits
from gpufleet.service.listener import Listener
from gpufleet.service.private import TOKEN_FILE
from gpufleet.service.reload import FleetFileWatcher

log = logging.getLogger("gpufleet.service")
_POLL = 0.2


def this_machine(gpus: int | None, gpu_type: str) -> LiveFleet:
    """With the GPUs that NVML finds, unless `gpus` declares them."""
    live = local_fleet()
    if gpus is None:
        return live
    cluster = replace(live.fleet.clusters[0], nodes=(bare_node().with_gpus(gpus, gpu_type),))
    return replace(live, fleet=replace(live.fleet, clusters=(cluster,)))


class Service:
    """It runs in threads of its own until it is closed. Entering it waits until it leads and can answer."""

    def __init__(
        self,
        manager: ControllerManager,
        listener: Listener,
        limits: Limits,
        watcher: FleetFileWatcher | None,
        sign_in: SignInSettings | None,
    ) -> None:
        self.address = listener.address.url
        self._manager, self._listener, self._watcher = manager, listener, watcher
        self._context = ApiContext(Controller(manager), lambda: watcher.error if watcher else "")
        self._open, self._closing, self._over = threading.Event(), threading.Event(), threading.Event()
        self._failure, self._sign_in_rules = "", sign_in.fingerprint() if sign_in else ""
        with ExitStack() as stack:
            stack.callback(listener.socket.close)
            stack.callback(manager.close)
            manager.start()
            if watcher:
                stack.enter_context(watcher.watching(self._apply))
            stack.enter_context(listener.serving(build_app(self._context, limits, sign_in)))
            self._parts = stack.pop_all()
        log.info("listening", extra={"address": self.address})
        threading.Thread(target=self._supervise, name="gpufleet-service", daemon=True).start()

    @property
    def failure(self) -> str:
        """Why it ended by itself, if it did."""
        return self._failure

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended."""
        return self._over.wait(timeout)

    def reload(self) -> None:
        """Read the fleet file again now. If it is refused, the old settings stay, and the log and `status` say why."""
        if self._watcher:
            self._watcher.reload(self._apply)
        else:
            log.info("there is no fleet file to reload")

    def _apply(self, fleet: LiveFleet) -> None:
        self._manager.reload(fleet)
        self._context.changed()

    def close(self) -> None:
        """Jobs go on running, and the next service on this state finds them."""
        self._closing.set()
        self._over.wait()

    def __enter__(self) -> Self:
        while not self._open.wait(_POLL):
            if self._over.is_set():
                raise InputError(self._failure or "The service has been closed.")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _supervise(self) -> None:
        manager = self._manager
        try:
            with self._parts:
                while not self._closing.is_set() and not manager.has_ended():
                    if self._open.is_set():
                        self._closing.wait(_POLL)
                    elif manager.wait_ready(_POLL):
                        with suppress(UnavailableError):
                            self._open_api()
                self._failure = manager.failure
        except Exception as error:
            self._failure = str(error)
            if not isinstance(error, InputError):
                log.exception("the service failed")
        finally:
            self._over.set()

    def _open_api(self) -> None:
        """Only the leader touches the state."""
        access = Access(self._manager.database, self._manager.folder, self._sign_in_rules)
        self._parts.enter_context(published(self._manager.folder, self._listener.address))
        reserve_space(self._manager.folder, even_the_last=True)
        self._context.open(access)
        self._open.set()
        log.info("ready", extra={"dashboard": self.address, "token_file": str(self._manager.folder / TOKEN_FILE)})

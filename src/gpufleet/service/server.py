"""One running service: the live driver, and the API in front of it."""

import logging
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from gpufleet.backends.errors import UnavailableError
from gpufleet.backends.local.machine import bare_node
from gpufleet.controller.live import Live
from gpufleet.formats.backends.reach import LiveFleet, local_fleet
from gpufleet.model.errors import InputError
from gpufleet.service.access import Access
from gpufleet.service.api.app import build_app
from gpufleet.service.api.gate import Limits
from gpufleet.service.api.reception import Reception
from gpufleet.service.beacon import lit
from gpufleet.service.listener import Listener
from gpufleet.service.private import TOKEN_FILE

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

    def __init__(self, live: Live, listener: Listener, folder: Path, limits: Limits) -> None:
        self.address = listener.beacon.address
        self._reception, self._listener, self._folder = Reception(live), listener, folder
        self._open, self._closing, self._over = threading.Event(), threading.Event(), threading.Event()
        self._failure = ""
        with ExitStack() as stack:
            stack.callback(listener.socket.close)
            stack.callback(live.close)
            live.start()
            stack.enter_context(listener.serving(build_app(self._reception, limits)))
            self._parts = stack.pop_all()
        log.info("listening", extra={"address": self.address})
        threading.Thread(target=self._attend, name="gpufleet-service", daemon=True).start()

    @property
    def failure(self) -> str:
        """Why it ended by itself, if it did."""
        return self._failure

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended."""
        return self._over.wait(timeout)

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

    def _attend(self) -> None:
        live = self._reception.live
        try:
            with self._parts:
                while not self._closing.is_set() and not live.wait(0):
                    if self._open.is_set():
                        self._closing.wait(_POLL)
                    elif live.wait_ready(_POLL):
                        with suppress(UnavailableError):
                            self._take_office()
                self._failure = live.failure or ""
        except Exception as error:
            self._failure = str(error)
            if not isinstance(error, InputError):
                log.exception("the service failed")
        finally:
            self._over.set()

    def _take_office(self) -> None:
        """Only the leader touches the state."""
        access = Access(self._reception.live.store, self._folder)
        self._parts.enter_context(lit(self._folder, self._listener.beacon))
        self._reception.open(access)
        self._open.set()
        log.info("ready", extra={"dashboard": self.address, "token_file": str(self._folder / TOKEN_FILE)})

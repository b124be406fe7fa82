"""Records Kubernetes Events. Threads write them in the pauses between binds, and drop one that fails."""

import logging
import secrets
import socket
import threading
import time
from collections import deque

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.kubernetes.client.api import Api, micro_time
from gpufleet.translate.kubernetes.objects import Object

log = logging.getLogger("gpufleet.live")

_MOST_KEPT, _MOST_DEFERRED = 50_000, 5_000
_PAUSE = 0.03  # seconds without a bind, so that they use the time that a poll takes
_LONGEST_NOTE = 1000  # bytes
_WRITERS = 16


class EventRecorder:
    def __init__(self, api: Api, scheduler: str) -> None:
        self._api, self._source = api, {"reportingController": scheduler, "reportingInstance": socket.gethostname()}
        self._unwritten: deque[Object] = deque(maxlen=_MOST_KEPT)
        self._count, self._closing = threading.Semaphore(0), threading.Event()
        self._busy_until = 0.0

    def start(self) -> None:
        for _ in range(_WRITERS):
            threading.Thread(target=self._write, name="gpufleet-events", daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        self._count.release(_WRITERS)

    def add(self, kind: str, raw: Object, reason: str, note: str, warning: bool = False) -> None:
        """Queue an Event about a Pod or a Job."""
        about = {key: raw["metadata"][key] for key in ("namespace", "name", "uid")}
        event = {
            "metadata": {"name": f"{about['name'][:200].rstrip('.-')}.{secrets.token_hex(8)}"},
            "regarding": {"apiVersion": "v1" if kind == "Pod" else "batch/v1", "kind": kind, **about},
            "eventTime": micro_time(),
            "type": "Warning" if warning else "Normal",
            "action": "Scheduling",
            "reason": reason,
            "note": note.encode(errors="replace")[:_LONGEST_NOTE].decode(errors="ignore"),
        }
        self._unwritten.append(event | self._source)
        self._count.release()

    def yield_to_binds(self) -> None:
        self._busy_until = time.monotonic() + _PAUSE

    def _write(self) -> None:
        while self._count.acquire() and not self._closing.is_set():
            while (wait := self._busy_until - time.monotonic()) > 0 and len(self._unwritten) < _MOST_DEFERRED:
                time.sleep(wait)
            try:
                event = self._unwritten.popleft()
                path = f"/apis/events.k8s.io/v1/namespaces/{event['regarding']['namespace']}/events"
                self._api.change("POST", path, event)
            except (IndexError, RefusedError, UnreachableError) as error:
                log.debug("an Event was dropped: %s", error)

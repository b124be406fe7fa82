"""Leader election by a Lease. Each replica trusts only its own clock, as client-go's do."""

import logging
import math
import secrets
import socket
import threading
import time
from contextlib import suppress

from gpufleet.backends.election import Election
from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.kubernetes.client.api import Api, StatusError, micro_time
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.translate.kubernetes.objects import Object

log = logging.getLogger("gpufleet.live")

DURATION = 12  # seconds for which a standby must see the Lease unchanged
RENEWAL_DEADLINE = 9.0  # after which a leader that has not renewed it stops acting
_RETRY, _TIMEOUT = 1.0, 4.0


class Lease(Election):
    def __init__(self, settings: KubernetesSection) -> None:
        namespace, self._name = settings.lease.split("/")
        self._api, self._path = Api(settings), f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._seen: Object = {}
        self._free_at = self._leads_until = -math.inf
        self._resigning = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="gpufleet-lease", daemon=True)

    def win(self, closing: threading.Event) -> bool:
        logged = ""
        while not closing.is_set():
            try:
                if until := self._try():
                    self._leads_until = until
                    self._thread.start()
                    return True
                message = f"{self._seen.get('spec', {}).get('holderIdentity', 'another replica')} leads"
            except (RefusedError, UnreachableError) as error:
                message = f"the Lease cannot be had: {error}"
            if message != logged:
                log.info("standing by: %s", logged := message)
            closing.wait(_RETRY)
        return False

    def leading(self) -> bool:
        return time.monotonic() < self._leads_until

    def resign(self) -> None:
        """Release the Lease, so that a standby need not wait for it to expire."""
        self._resigning.set()
        if self._thread.is_alive():
            self._thread.join()
        led, self._leads_until = self.leading(), -math.inf
        with suppress(RefusedError, UnreachableError):
            if led:
                self._write({"holderIdentity": ""})
        self._api.close()

    def _renew(self) -> None:
        while not self._resigning.wait(_RETRY) and self.leading():
            with suppress(RefusedError, UnreachableError):
                until = self._try(renewing=True)
                self._leads_until = until if until and self.leading() else -math.inf

    def _try(self, renewing: bool = False) -> float | None:
        """Take or renew the Lease. Returns until when this replica leads, counted from before the request."""
        began = time.monotonic()
        try:
            lease = self._api.get(f"{self._path}/{self._name}", _TIMEOUT)
        except StatusError as error:
            if error.status != 404:
                raise
            lease = {}
        if lease != self._seen:  # one that was deleted may have a holder who does not know yet
            last = lease.get("spec") or (not lease and self._seen.get("spec")) or {}
            held_for = last.get("leaseDurationSeconds", DURATION) if last.get("holderIdentity") else -math.inf
            self._seen, self._free_at = lease, time.monotonic() + held_for
        spec = lease.get("spec") or {}
        changes = {"leaseDurationSeconds": DURATION, "renewTime": micro_time()}
        if spec.get("holderIdentity") != self._identity:
            if renewing or began < self._free_at:
                return None
            changes |= {"holderIdentity": self._identity, "acquireTime": micro_time()}
            changes["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
        self._write(changes)
        return began + RENEWAL_DEADLINE

    def _write(self, changes: Object) -> None:
        """Fails if another replica has written the Lease since it was read."""
        lease = {"metadata": {"name": self._name}, **self._seen, "spec": {**self._seen.get("spec", {}), **changes}}
        method, path = ("PUT", f"{self._path}/{self._name}") if self._seen else ("POST", self._path)
        self._seen = self._api.change(method, path, lease, _TIMEOUT)

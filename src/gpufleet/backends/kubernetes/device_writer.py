"""The writes that give a pod its devices before it is bound, and that take them back."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.kubernetes.client.api import Api, StatusError
from gpufleet.backends.kubernetes.client.informer import Informer
from gpufleet.backends.kubernetes.state.devices.cache import DeviceCache
from gpufleet.backends.kubernetes.state.devices.claims import DRA_API, allocation_in, consumers_of
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.devices.hami import container_shares, handshake
from gpufleet.translate.kubernetes.objects import Object

_FINALIZER = "resource.kubernetes.io/delete-protection"
"""With it, Kubernetes' own controller deallocates a claim once its pods have ended."""

_GONE, _CONFLICT = 404, 409
_TRIES = 20  # after conflicts, of which a claim that 16 threads reserve at once can have 15
_LOCK_WAIT, _LOCK_PAUSE, _LOCK_EXPIRY = 10.0, 0.05, 300.0  # seconds; the last is HAMi's own


class DeviceWriter:
    def __init__(self, api: Api, claims: Informer, devices: DeviceCache) -> None:
        self._api, self._informer, self._devices = api, claims, devices
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by node

    def reserve(self, pod: Pod) -> None:
        """Allocate the pod's claims as was planned, and reserve them for it. It may be repeated."""
        plan = self._devices.assumed(pod)
        for claim, allocation in plan.claims if plan else ():
            self._change(claim, partial(self._reserve, allocation=allocation, pod=pod))

    def release(self, pods: Sequence[Pod], as_planned: bool = False) -> bool:
        """End the reservations of pods that are not on a node, and return whether there were any.

        `as_planned` includes the reservations since the last poll, which the cache does not show.
        """
        uids = {pod.uid for pod in pods}
        claims = {claim["metadata"]["uid"]: claim for pod in pods for claim in self._devices.claims.existing(pod)}
        as_planned = as_planned and any(map(self._devices.assumed, pods))
        reserved = [each for each in claims.values() if as_planned or uids & {c["uid"] for c in consumers_of(each)}]
        for claim in reserved:
            if latest := self._latest(claim) if as_planned else claim:
                with suppress(_ClaimGoneError):
                    self._change(latest, lambda raw: self._release(raw, uids))
        return bool(reserved)

    def release_ended(self, is_ours: Callable[[Pod], bool]) -> bool:
        """Kubernetes' controller does so a moment later, but the scheduler must find the devices free at once."""
        ended, self._devices.ended = self._devices.ended, []
        with suppress(RefusedError):
            return self.release([pod for pod in ended if is_ours(pod)])
        return True

    @contextmanager
    def handshake(self, pod: Pod, node: str, dry_run: bool) -> Iterator[dict[str, str]]:
        """Bind the pod inside this, with the annotations that it gives."""
        plan = self._devices.assumed(pod)
        if dry_run or plan is None or (plugin := plan.plugin) is None:
            yield {}
            return
        containers = len(container_shares(plugin, pod.spec, pod.annotations))
        with self._turns[node]:
            if plugin.node_lock:
                self._lock(node, plugin.node_lock, pod)
            try:
                yield handshake(plugin, node, containers, plan.grants[pod.uid], time.time())
            except RefusedError:
                if plugin.node_lock:
                    self._api.change("PATCH", f"/api/v1/nodes/{node}", _annotating(plugin.node_lock, None))
                raise

    def _reserve(self, claim: Object, allocation: Object, pod: Pod) -> None:
        metadata, present = claim["metadata"], allocation_in(claim)
        if present and _devices_in(present) != _devices_in(allocation):
            raise RefusedError(f"the claim {metadata['name']} was given other devices meanwhile")
        if not present and _FINALIZER not in (finalizers := metadata.get("finalizers") or []):
            claim = self._put({**claim, "metadata": {**metadata, "finalizers": [*finalizers, _FINALIZER]}})
        if pod.uid not in (each["uid"] for each in consumers_of(claim)):
            consumers = [*consumers_of(claim), {"resource": "pods", "name": pod.name, "uid": pod.uid}]
            status = {**(claim.get("status") or {}), "allocation": present or allocation, "reservedFor": consumers}
            self._put({**claim, "status": status}, "/status")

    def _release(self, claim: Object, uids: set[str]) -> None:
        """A claim without the finalizer was allocated by something else than a scheduler, and stays so."""
        others = [each for each in consumers_of(claim) if each["uid"] not in uids]
        if others != consumers_of(claim):
            stays = others or _FINALIZER not in (claim["metadata"].get("finalizers") or ())
            self._put({**claim, "status": {**claim["status"], "reservedFor": others} if stays else {}}, "/status")

    def _change(self, claim: Object, write: Callable[[Object], None]) -> None:
        """Each write names the version that it is based on. After a conflict it is made anew on the latest."""
        name = claim["metadata"]["name"]
        for _ in range(_TRIES):
            try:
                return write(claim)
            except StatusError as error:
                if error.status not in (_GONE, _CONFLICT):
                    raise
            except UnreachableError:
                self._informer.restart()  # so that the next poll knows whether the write was made
                raise
            latest = self._latest(claim)
            self._expect(claim["metadata"]["uid"], latest)
            if latest is None:
                raise _ClaimGoneError(f"the claim {name} is gone")
            claim = latest
        raise RefusedError(f"the claim {name} keeps changing")

    def _put(self, claim: Object, part: str = "") -> Object:
        metadata = claim["metadata"]
        path = f"{DRA_API}/namespaces/{metadata['namespace']}/resourceclaims/{metadata['name']}{part}"
        written = self._api.change("PUT", path, {**claim, "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"})
        self._expect(metadata["uid"], written)
        return written

    def _expect(self, uid: str, claim: Object | None) -> None:
        """The versions of one object only rise."""
        version = int(claim["metadata"]["resourceVersion"]) if claim else None
        self._informer.expect(
            uid, lambda raw: raw is None or (version is not None and int(raw["metadata"]["resourceVersion"]) >= version)
        )

    def _latest(self, claim: Object) -> Object | None:
        metadata = claim["metadata"]
        latest = self._find(f"{DRA_API}/namespaces/{metadata['namespace']}/resourceclaims", metadata["name"])
        return latest if latest and latest["metadata"]["uid"] == metadata["uid"] else None

    def _find(self, path: str, name: str) -> Object | None:
        """By a list, which needs no other right than the informers have."""
        return next(iter(self._api.get(path, fieldSelector=f"metadata.name={name}")["items"]), None)

    def _lock(self, node: str, key: str, pod: Pod) -> None:
        """The kubelet does not tell the plugin which pod it is setting up. The lock does, and the plugin lifts it."""
        deadline = time.monotonic() + _LOCK_WAIT
        while raw := self._find("/api/v1/nodes", node):
            lock = (raw["metadata"].get("annotations") or {}).get(key)
            if not lock or self._may_take_over(lock, pod):
                own = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ},{pod.namespace},{pod.name}"
                patch = _annotating(key, own, resourceVersion=raw["metadata"]["resourceVersion"])
                try:
                    self._api.change("PATCH", f"/api/v1/nodes/{node}", patch)
                    return
                except StatusError as error:
                    if error.status != _CONFLICT:
                        raise RefusedError(f"node {node} cannot be locked for HAMi: {error}", node) from None
            if time.monotonic() > deadline:
                raise RefusedError(f"HAMi's device plugin has not lifted its lock on node {node}", node)
            time.sleep(_LOCK_PAUSE)
        raise RefusedError(f"node {node} is gone", node)

    def _may_take_over(self, lock: str, pod: Pod) -> bool:
        """A lock is `TIME,NAMESPACE,POD`, or only a time. One whose pod still waits for the plugin never expires."""
        since, *owner = lock.split(",")
        if owner == [pod.namespace, pod.name]:
            return True
        if len(owner) == 2:
            holder = self._find(f"/api/v1/namespaces/{owner[0]}/pods", owner[1])
            if holder is None or holder["status"]["phase"] != "Pending":
                return True
            if "nodeName" in holder["spec"]:
                return False
        try:
            return time.time() - datetime.fromisoformat(since).timestamp() > _LOCK_EXPIRY
        except ValueError:
            return False


class _ClaimGoneError(RefusedError):
    pass


def _annotating(key: str, value: str | None, **metadata: str) -> Object:
    return {"metadata": {"annotations": {key: value}, **metadata}}


def _devices_in(allocation: Object) -> list[tuple[str, ...]]:
    results = (allocation.get("devices") or {}).get("results") or ()
    return [(each["driver"], each["pool"], each["device"]) for each in results]

"""Gives each claim that waits for its first pod a volume, or a node to make one for. The pod is bound afterwards."""

from collections.abc import Iterable, Mapping, Sequence

from gpufleet.backends.errors import RefusedError
from gpufleet.backends.kubernetes.client.api import Api
from gpufleet.backends.kubernetes.client.informer import Informer
from gpufleet.backends.kubernetes.rules.volumes import CLAIMS, VOLUMES, ClaimBinding, Volumes, key_of
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.storage import SELECTED_NODE

Write = tuple[ClaimBinding, str]
"""With the node of the claim's pod."""


class VolumeBinder:
    def __init__(self, api: Api, volumes: Volumes, informers: Mapping[str, Informer]) -> None:
        self._changed: set[str] = set()  # the uids of pods that have begun or ceased to wait
        self._api, self._volumes, self._informers = api, volumes, informers
        self._waiting: dict[str, str] = {}  # by uid, the node of each pod that waits for its volumes
        self._assumed_claims, self._assumed_volumes = set[str](), set[str]()  # chosen since the last poll

    def is_waiting(self, pods: Iterable[Pod]) -> bool:
        return bool(self._waiting) and any(pod.uid in self._waiting for pod in pods)

    def must_wait(self, pods: Sequence[Pod]) -> bool:
        """Whether a volume that was asked for is still to come. `RefusedError` says that one will not."""
        now = self._volumes.now
        unbound = [(pod, claim) for pod in pods if pod.uid in self._waiting for claim in now.unbound_claims(pod)]
        for pod, claim in unbound:
            if not now.is_under_way(claim):
                node = self._waiting[pod.uid]
                raise RefusedError(f"no volume could be made for the claim {claim['metadata']['name']} on {node}", node)
        return bool(unbound)

    def choose(self, placed: Iterable[tuple[Pod, str]]) -> list[Write] | None:
        """For pods with their nodes, one set at a time. None if all their claims are bound already."""
        now, writes, waiting = self._volumes.now, list[Write](), dict[str, str]()
        claims, volumes = set(self._assumed_claims), set(self._assumed_volumes)
        for pod, node in placed:
            if unbound := now.unbound_claims(pod):
                new = [
                    each for each in unbound if key_of(each["metadata"]) not in claims and not now.is_under_way(each)
                ]
                if (bindings := now.bindings(new, node, volumes)) is None:
                    raise RefusedError(f"node {node} has no volume left for pod {pod.name}", node)
                claims.update(key_of(claim["metadata"]) for claim in new)
                volumes.update(volume["metadata"]["name"] for _, volume in bindings if volume)
                writes += [(binding, node) for binding in bindings]
                waiting[pod.uid] = node
        if not waiting:
            return None
        self._assumed_claims, self._assumed_volumes = claims, volumes
        self._waiting |= waiting
        self._changed.update(waiting)
        return writes

    def write(self, writes: Iterable[Write]) -> None:
        """The volume controller completes a binding, and the provisioner makes a volume."""
        for (claim, volume), node in writes:
            about = {key: claim["metadata"][key] for key in ("namespace", "name", "uid", "resourceVersion")}
            if volume:
                spec = {"claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **about}}
                self._patch(VOLUMES, volume, {"pv.kubernetes.io/bound-by-controller": "yes"}, spec)
            else:
                self._patch(CLAIMS, claim, {SELECTED_NODE: node}, {})

    def stop_waiting(self, pods: Iterable[Pod]) -> None:
        for pod in pods if self._waiting else ():
            if self._waiting.pop(pod.uid, None):
                self._changed.add(pod.uid)

    def update(self, pods: Iterable[tuple[Pod, bool]]) -> set[str]:
        """At each poll, with the pods that have changed or gone. Returns those that have begun or ceased to wait."""
        self.stop_waiting(pod for pod, gone in pods if gone)
        changed = self._changed
        self._changed, self._assumed_claims, self._assumed_volumes = set(), set(), set()
        return changed

    def _patch(self, kind: str, raw: Object, annotations: dict[str, str], spec: Object) -> None:
        """It is refused if the object has changed, since another scheduler may have taken it."""
        metadata, version = raw["metadata"], raw["metadata"]["resourceVersion"]
        scope = f"/namespaces/{metadata['namespace']}" if kind == CLAIMS else ""
        patch = {"metadata": {"resourceVersion": version, "annotations": annotations}, "spec": spec}
        self._api.change("PATCH", f"/api/v1{scope}/{kind}/{metadata['name']}", patch)
        self._informers[kind].expect(
            metadata["uid"], lambda now: not now or now["metadata"]["resourceVersion"] != version
        )

"""Every write to a pod or a Job. Each registers its effect with the informer, so that the next poll shows it."""

from gpufleet.backends.kubernetes.client.api import Api, StatusError, micro_time
from gpufleet.backends.kubernetes.client.events import EventRecorder
from gpufleet.backends.kubernetes.client.informer import Informer
from gpufleet.backends.kubernetes.state.manifest import path_of
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.objects import Object

_GONE, _CONFLICT = 404, 409


class ApiWriter:
    """Each write names a uid, so that it never affects a later object of the same name."""

    def __init__(self, api: Api, pods: Informer, jobs: Informer, events: EventRecorder) -> None:
        self._api, self._pods, self._jobs, self._events = api, pods, jobs, events

    def bind(self, pod: Pod, node: str, annotations: dict[str, str], dry_run: bool = False) -> None:
        """The annotations are set on the pod in the same write."""
        metadata = {"name": pod.name, "uid": pod.uid, "annotations": annotations}
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": metadata,
            "target": {"kind": "Node", "name": node},
        }
        self._events.yield_to_binds()
        try:
            self._api.change("POST", f"{pod.path}/binding", binding, dryRun=dry_run and "All")
        except StatusError as error:  # an earlier bind that timed out may have succeeded
            if not str(error).endswith(f'already assigned to node "{node}"'):
                raise
        if not dry_run:
            self._pods.expect(pod.uid, lambda raw: raw is None or "nodeName" in raw["spec"])
            self._events.add("Pod", pod.raw, "Scheduled", f"Successfully assigned {pod.namespace}/{pod.name} to {node}")

    def evict(self, pod: Pod, why: str, dry_run: bool = False) -> None:
        options = {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] * dry_run}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        try:
            self._api.change("POST", f"{pod.path}/eviction", eviction | {"deleteOptions": options})
        except StatusError as error:
            if error.status != _GONE and "UID" not in str(error):
                raise
        if not dry_run:
            self._pods.expect(pod.uid, lambda raw: raw is None or "deletionTimestamp" in raw["metadata"])
            self._events.add("Pod", pod.raw, "Preempted", why)

    def set_unscheduled(self, pod: Pod, reason: str, message: str) -> None:
        """Set the pod's PodScheduled condition to say why it waits."""
        condition, before = {"status": "False", "reason": reason, "message": message}, pod.condition("PodScheduled")
        if condition.items() <= before.items():
            return
        condition |= {"type": "PodScheduled", "lastTransitionTime": before.get("lastTransitionTime") or micro_time()}
        patch = {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
        if written := self._unless_gone("PATCH", f"{pod.path}/status", patch):
            stale = pod.metadata["resourceVersion"]
            self._pods.expect(pod.uid, lambda raw: raw is None or raw["metadata"]["resourceVersion"] != stale)
            self._events.add("Pod", written, "FailedScheduling", message, warning=True)

    def create(self, job: Object, dry_run: bool = False) -> None:
        try:
            made = self._api.change("POST", path_of(job), job, dryRun=dry_run and "All", fieldValidation="Strict")
        except StatusError as error:
            if error.status != _CONFLICT:  # a conflict means that an earlier try succeeded
                raise
        else:
            if not dry_run:
                self._jobs.expect(made["metadata"]["uid"], lambda raw: raw is not None)

    def suspend(self, job: Object) -> None:
        """Suspending deletes the pods, which unlike an eviction is no failure."""
        self.patch_job(job, {}, {"suspend": True})

    def patch_job(self, job: Object, annotations: dict[str, str], spec: Object) -> None:
        self._patch(self._jobs, f"{path_of(job)}/{job['metadata']['name']}", job["metadata"]["uid"], annotations, spec)

    def patch_pod(self, pod: Pod, annotations: dict[str, str], spec: Object) -> None:
        self._patch(self._pods, pod.path, pod.uid, annotations, spec)

    def delete(self, job: Object) -> None:
        name, uid = job["metadata"]["name"], job["metadata"]["uid"]
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        self._unless_gone("DELETE", f"{path_of(job)}/{name}", options)
        self._jobs.expect(uid, lambda raw: raw is None or "deletionTimestamp" in raw["metadata"])

    def _patch(self, informer: Informer, path: str, uid: str, annotations: dict[str, str], spec: Object) -> None:
        def shows(raw: Object | None) -> bool:
            return raw is None or (
                spec.items() <= raw["spec"].items()
                and annotations.items() <= (raw["metadata"].get("annotations") or {}).items()
            )

        if self._unless_gone("PATCH", path, {"metadata": {"uid": uid, "annotations": annotations}, "spec": spec}):
            informer.expect(uid, shows)

    def _unless_gone(self, method: str, path: str, body: Object) -> Object | None:
        try:
            return self._api.change(method, path, body)
        except StatusError as error:
            if error.status != _GONE and "uid" not in str(error).casefold():
                raise
        return None

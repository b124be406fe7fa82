"""Jobs that Kueue keeps suspended. They have no pods yet, but they are the queue that shadow mode compares with."""

from collections.abc import Iterable, Sequence

from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.jobs import COMPLETION_INDEX, job_ending, size_of
from gpufleet.translate.kubernetes.objects import Object, annotations_of
from gpufleet.translate.kubernetes.pods import KUEUE_QUEUE
from gpufleet.translate.kubernetes.related import Related


class FuturePods:
    """The pods that suspended Jobs will have, under the grouper's keys. Jobs are known by their uids."""

    def __init__(self) -> None:
        self._pods: dict[str, dict[str, list[Pod]]] = {}  # by key and Job
        self._keys: dict[str, list[str]] = {}  # by Job

    def replace(self, job: str, keyed: Iterable[tuple[str, Pod]]) -> set[str]:
        """Returns the keys that the Job had or has."""
        before = list(self.keys_of(job))
        for key in before:
            self.drop(job, key)
        for key, pod in keyed:
            if job not in (by_job := self._pods.setdefault(key, {})):
                self._keys.setdefault(job, []).append(key)
            by_job.setdefault(job, []).append(pod)
        return {*before, *self.keys_of(job)}

    def drop(self, job: str, key: str) -> None:
        if self._pods.get(key, {}).pop(job, None):
            self._keys[job].remove(key)
            if not self._keys[job]:
                del self._keys[job]
            if not self._pods[key]:
                del self._pods[key]

    def keys_of(self, job: str) -> Sequence[str]:
        return self._keys.get(job, ())

    def all_keys(self) -> set[str]:
        return set(self._pods)

    def with_key(self, key: str) -> list[Pod]:
        return [pod for pods in self._pods.get(key, {}).values() for pod in pods]


def waits_in_kueue(job: Object, related: Related) -> bool:
    queued = any(KUEUE_QUEUE in annotations_of(each) for each in related.with_controllers(job))
    return bool(job["spec"].get("suspend")) and queued and not job_ending(job)


def future_pods(job: Object) -> list[Pod]:
    """Those that the Job will create once it is resumed."""
    template, own = job["spec"]["template"], job["metadata"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": own["name"], "uid": own["uid"], "controller": True}
    shared = {**(template.get("metadata") or {}), "ownerReferences": [owner]}
    shared |= {key: own[key] for key in ("namespace", "creationTimestamp")}
    pods = []
    for index in range(size_of(job)):
        metadata = shared | {"name": f"{own['name']}-{index}", "uid": f"{own['uid']}-{index}"}
        if job["spec"].get("completionMode") == "Indexed":
            metadata["annotations"] = {**(shared.get("annotations") or {}), COMPLETION_INDEX: str(index)}
        pods.append(Pod({"metadata": metadata, "spec": template["spec"], "status": {}}))
    return pods

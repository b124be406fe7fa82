"""Groups pods into jobs.

Each pod gets a key, which is the name of the job that it may belong to: `NAMESPACE/POD` for a single pod,
`NAMESPACE/gang/NAME` for a gang, and the Job's name for a submitted one. Only keys with changes are regrouped.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from gpufleet.backends.base import NAME_PREFIX
from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.state.manifest import SCHEDULER, size_of
from gpufleet.backends.kubernetes.state.pod import JOB_NAME, Pod
from gpufleet.backends.kubernetes.state.restarts import retries_left
from gpufleet.backends.kubernetes.state.workload import Workload, job_ending
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.pods import Gang

_REPLACEMENT_TIMEOUT = 600.0  # seconds; a Job's controller backs off for up to 360


class PodGrouper:
    def __init__(self, is_ours: Callable[[Pod], bool], scheduler_name: str) -> None:
        self.dirty: set[str] = set()
        self.owners: dict[str, Object] = {}  # all Jobs, by uid
        self._is_ours, self._scheduler_name = is_ours, scheduler_name
        self._pods_by_key: defaultdict[str, dict[str, Pod]] = defaultdict(dict)  # pods by uid
        self._key_of: dict[str, str] = {}
        self._deleted: defaultdict[str, set[str]] = defaultdict(set)  # finished pods, until their end is on disk
        self._forgotten: set[str] = set()
        self._jobs: dict[str, Change] = {}  # submitted ones, by name
        self._sizes: dict[tuple[str, str], int] = {}  # of PodGroups, by convention and key
        self._expected: dict[str, tuple[str, float]] = {}  # stopped jobs: their controller, and a timeout
        self._replacements: dict[str, str] = {}  # the keys of unbound pods that replace an evicted one

    def update_jobs(self, changes: Iterable[Change]) -> None:
        """Of two Jobs with one name the older counts, since anyone may reuse a name in another namespace."""
        retried = set()
        for change in sorted(changes, key=lambda change: change.raw["metadata"]["creationTimestamp"]):
            metadata = change.raw["metadata"]
            name, uid = metadata["name"], metadata["uid"]
            before = self.owners.pop(uid, None)
            if not change.gone:
                self.owners[uid] = change.raw
            if (
                not name.startswith(NAME_PREFIX)
                or (metadata.get("labels") or {}).get(SCHEDULER) != self._scheduler_name
            ):
                if before is None or retries_left(before) != retries_left(change.raw):
                    retried.add(uid)
            elif self._jobs.get(name, change).raw["metadata"]["uid"] == uid:
                self._jobs[name] = change
                self.dirty.add(name)
        if retried:  # whether their pods can restart may have changed
            self.dirty |= self._keys_with(lambda pod: pod.controller.get("uid") in retried)

    def update_pod_groups(self, convention: str, changes: Iterable[Change]) -> None:
        for raw, gone in sorted(changes, key=lambda change: not change.gone):
            key = f"{raw['metadata']['namespace']}/gang/{raw['metadata']['name']}"
            self._sizes.pop((convention, key), None)
            if not gone:
                self._sizes[convention, key] = max((raw.get("spec") or {}).get("minMember") or 1, 1)
            self.dirty.add(key)

    def update_pods(self, pods: list[tuple[Pod, bool]]) -> None:
        """Each pod comes with whether it is gone. One that met its deadline is handled before its replacement."""
        for pod, gone in pods:
            if pod.node:
                self._update_pod(pod, gone)
        for pod, gone in pods:
            if pod.met_deadline and pod.controller and not gone:
                self._expect_replacement(pod)
        for pod, gone in sorted((each for each in pods if not each[0].node), key=lambda each: -each[0].created):
            self._update_pod(pod, gone)

    def _expect_replacement(self, pod: Pod) -> None:
        key, owner = self._key_of.get(pod.uid), pod.controller["uid"]
        job_is_over = pod.controller["kind"] == "Job" and (owner not in self.owners or job_ending(self.owners[owner]))
        if not key or key in self._jobs or job_is_over:
            return
        if all(other.met_deadline or other.created <= pod.created for other in self._pods_by_key[key].values()):
            self._expected[key] = owner, time.monotonic() + _REPLACEMENT_TIMEOUT

    def _update_pod(self, pod: Pod, gone: bool) -> None:
        if before := self._key_of.pop(pod.uid, None):
            del self._pods_by_key[before][pod.uid]
            self.dirty.add(before)
        key = self._choose_key(pod, is_new=before is None)
        if gone or pod.node:
            self._replacements.pop(pod.uid, None)
        if key and (not gone or (pod.finished and before and key not in self._forgotten)):
            self._pods_by_key[key][pod.uid], self._key_of[pod.uid] = pod, key
            self.dirty.add(key)
            if gone:
                self._deleted[key].add(pod.uid)

    def mark_dirty(self, which: Callable[[Pod], object]) -> None:
        self.dirty |= self._keys_with(which) | self._jobs.keys()

    def _keys_with(self, which: Callable[[Pod], object]) -> set[str]:
        return {key for key, pods in self._pods_by_key.items() if any(map(which, pods.values()))}

    def expect_replacements(self, workload: Workload) -> None:
        """The job is about to be evicted. The pods that its controller creates next belong to the same job."""
        if owner := next((pod.controller["uid"] for pod in workload.bound if pod.controller), None):
            self._expected[workload.name] = owner, time.monotonic() + _REPLACEMENT_TIMEOUT

    def stop_expecting(self, name: str) -> None:
        if self._expected.pop(name, None):
            self.dirty.add(name)

    def expects_replacements(self, name: str) -> bool:
        return name in self._expected

    def forget(self, name: str) -> None:
        """Finished pods that still exist are kept, since those that succeeded count towards their gang."""
        for uid in self._deleted.pop(name, ()):
            del self._pods_by_key[name][uid], self._key_of[uid]
        self._forgotten.add(name)
        self.dirty.add(name)

    def regroup(self) -> Iterator[tuple[str, list[Workload]]]:
        """Each key with changes, and its jobs."""
        for name in [name for name, (_, until) in self._expected.items() if until < time.monotonic()]:
            del self._expected[name]
            self.dirty.add(name)
        keys, self.dirty = self.dirty, set()
        for key in sorted(keys):  # pods created in the same second queue by name
            workloads = self._workloads(key, list(self._pods_by_key[key].values()))
            phase = workloads[0].phase
            if workloads[0].unbound and not workloads[0].bound and not workloads[0].terminating:
                self._expected.pop(key, None)
            if phase and not phase.ended:
                self._forgotten.discard(key)
            elif key in self._forgotten:
                del workloads[0]
            if key in self._jobs and self._jobs[key].gone and (not phase or key in self._forgotten):
                del self._jobs[key]
            if not self._pods_by_key[key]:
                del self._pods_by_key[key]
                if key not in self._jobs:
                    self._forgotten.discard(key)
            yield key, workloads

    def _choose_key(self, pod: Pod, is_new: bool) -> str | None:
        own, owner = f"{pod.namespace}/{pod.name}", pod.controller.get("uid")
        if not self._is_ours(pod):
            return own if pod.node and not pod.finished and pod.accelerators else None
        if (job := self._jobs.get(pod.controller.get("name", ""))) and job.raw["metadata"]["uid"] == owner:
            return str(pod.controller["name"])
        if SCHEDULER in pod.labels and not pod.node and pod.controller.get("name", "").startswith(NAME_PREFIX):
            return None  # its Job has been deleted, so the pod soon will be
        if pod.node and JOB_NAME in pod.annotations:
            return f"{pod.namespace}/{pod.annotations[JOB_NAME]}"
        if (gang := pod.gang) and not _gang_error(pod):  # with an error it waits alone, for that reason
            return f"{pod.namespace}/gang/{gang.name}"
        if is_new and owner and not pod.node:
            vacant = [name for name, (its, _) in self._expected.items() if its == owner and "/gang/" not in name]
            if vacant := [name for name in vacant if name not in self._replacements.values()]:
                self._replacements[pod.uid] = own if own in vacant else vacant[0]
        return self._replacements.get(pod.uid, own)

    def _workloads(self, key: str, pods: list[Pod]) -> list[Workload]:
        workload = Workload(key, managed=all(map(self._is_ours, pods)), expects_replacements=key in self._expected)
        workload.add(pods)
        if key in self._jobs:
            workload.job, workload.job_gone = self._jobs[key]
            under_way = workload.bound or any(map(workload.job.get("status", {}).get, ("succeeded", "failed")))
            workload.missing = max((1 if under_way else size_of(workload.job)) - len(workload.unbound), 0)
            return [workload]
        workload.hold_reason = _gang_error(workload.unbound[0]) if workload.unbound else ""
        gang = workload.unbound[0].gang if workload.unbound and not workload.hold_reason else None
        return [workload, *self._split_off_extra_pods(workload, gang)] if gang else [workload]

    def _split_off_extra_pods(self, workload: Workload, gang: Gang) -> list[Workload]:
        """Leave the gang as many pods as it needs. The rest are jobs of their own, once it runs."""
        size = workload.unbound[0].gang_size or self._sizes.get((gang.convention, workload.name))
        if size is None:
            workload.missing, workload.hold_reason = 1, f"there is no PodGroup {gang.name} of {gang.convention}"
            return []
        owner = workload.unbound[0].controller.get("uid")
        done = sum(pod.succeeded and pod.controller.get("uid") == owner for pod in workload.finished) if owner else 0
        needed = max(size - len(workload.bound) - done, 0)
        oldest = sorted(workload.unbound, key=lambda pod: (pod.created, pod.order))
        workload.unbound = sorted(oldest[:needed], key=lambda pod: pod.order)
        if (missing := needed - len(oldest)) > 0:
            workload.missing, workload.hold_reason = (
                missing,
                f"its gang needs {size} pods, and only {size - missing} exist",
            )
        hold_reason = f"it is beyond the {size} pods of its gang, which start first" if needed else ""
        return [
            Workload(f"{pod.namespace}/{pod.name}", hold_reason=hold_reason, unbound=[pod]) for pod in oldest[needed:]
        ]


def _gang_error(pod: Pod) -> str:
    try:
        _ = pod.gang_size
    except ValueError as error:
        return str(error)
    return ""

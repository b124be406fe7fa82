"""Groups pods into jobs.

Each pod gets a key, which is the name of the job that it may belong to: `NAMESPACE/POD` for a single pod,
`NAMESPACE/KIND/NAME` for a gang, and the Job's name for a submitted one. Only keys with changes are regrouped.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from gpufleet.backends.base import NAME_PREFIX
from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.state.gangs import split_off_extra_pods
from gpufleet.backends.kubernetes.state.manifest import SCHEDULER, template_of
from gpufleet.backends.kubernetes.state.membership import Membership, key_of
from gpufleet.backends.kubernetes.state.pod import JOB_NAME, Pod
from gpufleet.backends.kubernetes.state.quota_deadlocks import QuotaDeadlocks
from gpufleet.backends.kubernetes.state.restarts import retries_left
from gpufleet.backends.kubernetes.state.suspended import FuturePods, future_pods, waits_in_kueue
from gpufleet.backends.kubernetes.state.workload import Workload
from gpufleet.translate.kubernetes.gangs import Gang
from gpufleet.translate.kubernetes.jobs import job_ending, size_of
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.related import JOB, Kind, Related, controller_of

_REPLACEMENT_TIMEOUT = 600.0  # seconds; a Job's controller backs off for up to 360


class PodGrouper:
    def __init__(self, is_ours: Callable[[Pod], bool], scheduler_name: str, membership: Membership) -> None:
        self.dirty: set[str] = set()
        self.owners: dict[str, Object] = {}  # all Jobs, by uid
        self._is_ours, self._scheduler_name, self._membership = is_ours, scheduler_name, membership
        self._pods_by_key: defaultdict[str, dict[str, Pod]] = defaultdict(dict)  # pods by uid
        self._key_of: dict[str, str] = {}
        self._deleted: defaultdict[str, set[str]] = defaultdict(set)  # finished pods, until their end is on disk
        self._forgotten: set[str] = set()
        self._jobs: dict[str, Change] = {}  # submitted ones, by name
        self._expected: dict[str, tuple[str, float]] = {}  # stopped jobs: their controller, and a timeout
        self._replacements: dict[str, str] = {}  # the keys of unbound pods that replace an evicted one
        self._to_rekey: set[str] = set()  # keys whose unbound pods may now belong elsewhere
        self._deadlocks = QuotaDeadlocks(membership.objects)
        self._future = FuturePods()

    def update_jobs(self, changes: Sequence[Change]) -> None:
        """Of two Jobs with one name the older counts, since anyone may reuse a name in another namespace."""
        self.update_objects(JOB, changes)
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
                if change.gone or job_ending(change.raw):
                    self._expect_no_more_from(change.raw)
                if before is None or retries_left(before) != retries_left(change.raw):
                    retried.add(uid)
            elif self._jobs.get(name, change).raw["metadata"]["uid"] == uid:
                self._jobs[name] = change
                self.dirty.add(name)
        if retried:  # whether their pods can restart may have changed
            self.dirty |= self._keys_with(lambda pod: pod.controller.get("uid") in retried)

    def update_objects(self, kind: Kind, changes: Iterable[Change]) -> None:
        changed, progressed = self._membership.update(kind, changes)
        self._to_rekey |= changed
        self.dirty |= changed | set(filter(_is_gang, progressed))

    def update_suspended_jobs(self, changes: Iterable[Change]) -> None:
        """Report the Jobs that wait in Kueue as the pods that they will have. The real pods take over their keys."""
        for job, gone in changes:
            if not gone and waits_in_kueue(job, Related(self._membership.objects, job["metadata"]["namespace"])):
                pods = filter(self._is_ours, future_pods(job))
                keyed = [(self._gang_key(pod) or f"{pod.namespace}/{pod.name}", pod) for pod in pods]
                self.dirty |= self._future.replace(job["metadata"]["uid"], keyed)
            elif gone or job_ending(job):
                self.dirty |= self._future.replace(job["metadata"]["uid"], [])

    def review_sweeps(self) -> None:
        """The nodes or the teams have changed, and with them what could fit."""
        self._membership.forget_sizes()
        self._to_rekey |= self._keys_with(lambda pod: not pod.node and pod.controller.get("kind") == JOB.name)

    def update_pods(self, pods: list[tuple[Pod, bool]]) -> None:
        """Each pod comes with whether it is gone. One that met its deadline is handled before its replacement."""
        for pod, gone in pods:
            if pod.node:
                self._to_rekey |= self._membership.see_bound(pod, gone)
                self._update_pod(pod, gone)
        keys, self._to_rekey = self._to_rekey, set()
        for pod in [pod for key in keys for pod in self._pods_by_key.get(key, {}).values()]:
            if not pod.node and not pod.finished:
                self._update_pod(pod, False)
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
        key = self._choose_key(pod, before)
        if gone or pod.node:
            self._replacements.pop(pod.uid, None)
        if key and (not gone or (pod.finished and before and key not in self._forgotten)):
            self._pods_by_key[key][pod.uid], self._key_of[pod.uid] = pod, key
            self.dirty.add(key)
            if _is_new(pod, before):
                self._future.drop(pod.controller.get("uid", ""), key)
            if gone:
                self._deleted[key].add(pod.uid)

    def mark_dirty(self, which: Callable[[Pod], object]) -> None:
        self.dirty |= self._keys_with(which) | self._jobs.keys() | self._future.all_keys()

    def _keys_with(self, which: Callable[[Pod], object]) -> set[str]:
        return {key for key, pods in self._pods_by_key.items() if any(map(which, pods.values()))}

    def expect_replacements(self, workload: Workload) -> None:
        """The job is about to be evicted. The pods that its controller creates next belong to the same job."""
        if owner := next((pod.controller["uid"] for pod in workload.bound if pod.controller), None):
            self._expected[workload.name] = owner, time.monotonic() + _REPLACEMENT_TIMEOUT

    def stop_expecting(self, name: str) -> None:
        if self._expected.pop(name, None):
            self.dirty.add(name)

    def _expect_no_more_from(self, job: Object) -> None:
        """The Job is over. An operator whose gang it was a part of may still make another."""
        if not controller_of(job) or controller_of(job)["kind"] == "CronJob":
            for name in [name for name, (owner, _) in self._expected.items() if owner == job["metadata"]["uid"]]:
                self.stop_expecting(name)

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
            for workload in workloads:
                if pods := template_of(workload.job) if workload.job else workload.pods:
                    first = next((pod for pod in pods if pod.uses_devices), pods[0])
                    workload.team = self._membership.team(first, key)
                    workload.time_limit = self._membership.time_limit(first)
            self._deadlocks.update(key, workloads[0])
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
                self._membership.forget(key)
                if key not in self._jobs:
                    self._forgotten.discard(key)
            yield key, workloads
        for gang in self._deadlocks.take_deadlocked():
            if self._membership.make_sweep(gang.unbound[0]):
                self._to_rekey.add(gang.name)

    def _choose_key(self, pod: Pod, before: str | None) -> str | None:
        own, owner = f"{pod.namespace}/{pod.name}", pod.controller.get("uid")
        if not self._is_ours(pod):
            return own if pod.node and not pod.finished and pod.uses_devices else None
        if (job := self._jobs.get(pod.controller.get("name", ""))) and job.raw["metadata"]["uid"] == owner:
            return str(pod.controller["name"])
        if SCHEDULER in pod.labels and not pod.node and pod.controller.get("name", "").startswith(NAME_PREFIX):
            return None  # its Job has been deleted, so the pod soon will be
        if pod.node and JOB_NAME in pod.annotations:
            return f"{pod.namespace}/{pod.annotations[JOB_NAME]}"
        if pod.node and before:  # another scheduler has bound it
            return before
        if key := self._gang_key(pod):
            return key
        if _is_new(pod, before) and (future := self._future.keys_of(owner or "")) and not _is_gang(future[0]):
            self._replacements[pod.uid] = future[0]
        elif not before and owner and not pod.node:
            vacant = [name for name, (its, _) in self._expected.items() if its == owner and not _is_gang(name)]
            if vacant := [name for name in vacant if name not in self._replacements.values()]:
                self._replacements[pod.uid] = own if own in vacant else vacant[0]
        return self._replacements.get(pod.uid, own)

    def _gang_key(self, pod: Pod) -> str | None:
        """A pod whose gang is written wrongly waits alone, for that reason."""
        if not (gang := self._gang(pod)):
            return None
        others = self._pods_by_key.get(key := key_of(pod, gang), {}).values()
        if self._membership.goes_one_by_one(pod, gang) and not any(each.node and not each.finished for each in others):
            return None
        return key

    def _gang(self, pod: Pod, key: str = "") -> Gang | None:
        try:
            return self._membership.gang(pod, key)
        except ValueError:
            return None

    def _workloads(self, key: str, pods: list[Pod]) -> list[Workload]:
        workload = Workload(key, managed=all(map(self._is_ours, pods)), expects_replacements=key in self._expected)
        workload.add(pods)
        if key in self._jobs:
            workload.job, workload.job_gone = self._jobs[key]
            under_way = workload.bound or any(map(workload.job.get("status", {}).get, ("succeeded", "failed")))
            workload.missing = max((1 if under_way else size_of(workload.job)) - len(workload.unbound), 0)
            # A Job's controller that has lost its watch can make a pod twice, and then deletes one.
            workload.missing += len(workload.bound) + len(workload.unbound) > size_of(workload.job)
            return [workload]
        if not workload.bound and not workload.terminating:
            workload.add(self._future.with_key(key))
        if not workload.managed or not (present := workload.unbound or workload.bound * _is_gang(key)):
            return [workload]
        try:
            gang = self._membership.gang(present[0], key)
        except ValueError as error:
            gang, workload.hold_reason = None, str(error) if workload.unbound else ""
        if not gang or not _is_gang(key):
            return [workload]
        return [workload, *split_off_extra_pods(workload, gang, partial(self._gang, key=key), self.owners)]


def _is_new(pod: Pod, key_before: str | None) -> bool:
    return not (key_before or pod.finished or pod.terminating)


def _is_gang(key: str) -> bool:
    return key.count("/") > 1

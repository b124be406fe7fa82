"""Sorts pods into jobs. Pods that may belong together are a family, and only families with news are looked at again.

A lone pod's job is `NAMESPACE/POD`, a gang's `NAMESPACE/gang/NAME`, and a submitted one has its Job's name.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from gpufleet.backends.base import NAME_PREFIX
from gpufleet.backends.kubernetes.group import Group, job_ending
from gpufleet.backends.kubernetes.manifest import SCHEDULER, size_of
from gpufleet.backends.kubernetes.mirror import Change
from gpufleet.backends.kubernetes.pod import JOB_NAME, Pod
from gpufleet.backends.kubernetes.restarts import retries_left
from gpufleet.formats.kubernetes import Gang, Object, gang_of

_HEIRS_AWAITED = 600.0  # seconds; a Job's controller backs off for up to 360


class Roster:
    def __init__(self, is_ours: Callable[[Pod], bool], scheduler_name: str) -> None:
        self.dirty: set[str] = set()
        self.owners: dict[str, Object] = {}  # all Jobs, by uid
        self._is_ours, self._scheduler_name = is_ours, scheduler_name
        self._families: defaultdict[str, dict[str, Pod]] = defaultdict(dict)  # pods by uid
        self._family_of: dict[str, str] = {}
        self._deleted: defaultdict[str, set[str]] = defaultdict(set)  # finished pods, until their end is on disk
        self._forgotten: set[str] = set()
        self._jobs: dict[str, Change] = {}  # submitted ones, by name
        self._sizes: dict[tuple[str, str], int] = {}  # of PodGroups, by convention and family
        self._awaited: dict[str, tuple[str, float]] = {}  # stopped jobs: their controller, and until when
        self._heirs: dict[str, str] = {}  # unbound pods that stand in for an evicted one

    def take_jobs(self, changes: Iterable[Change]) -> None:
        """Of two with one name the older counts, since anyone may copy a name into a namespace of their own."""
        retried = set()
        for change in sorted(changes, key=lambda change: change.thing["metadata"]["creationTimestamp"]):
            metadata = change.thing["metadata"]
            name, uid = metadata["name"], metadata["uid"]
            before = self.owners.pop(uid, None)
            if not change.gone:
                self.owners[uid] = change.thing
            if (
                not name.startswith(NAME_PREFIX)
                or (metadata.get("labels") or {}).get(SCHEDULER) != self._scheduler_name
            ):
                if before is None or retries_left(before) != retries_left(change.thing):
                    retried.add(uid)
            elif self._jobs.get(name, change).thing["metadata"]["uid"] == uid:
                self._jobs[name] = change
                self.dirty.add(name)
        if retried:  # whether their pods can restart may have changed
            self.dirty |= self._families_with(lambda pod: pod.controller.get("uid") in retried)

    def take_pod_groups(self, convention: str, changes: Iterable[Change]) -> None:
        for thing, gone in sorted(changes, key=lambda change: not change.gone):
            family = f"{thing['metadata']['namespace']}/gang/{thing['metadata']['name']}"
            self._sizes.pop((convention, family), None)
            if not gone:
                self._sizes[convention, family] = max((thing.get("spec") or {}).get("minMember") or 1, 1)
            self.dirty.add(family)

    def take_pods(self, pods: list[tuple[Pod, bool]]) -> None:
        """Each with whether it is gone. A pod that met its deadline is taken before the one that replaces it."""
        for pod, gone in pods:
            if pod.node:
                self._take_pod(pod, gone)
        for pod, gone in pods:
            if pod.met_deadline and pod.controller and not gone:
                self._await_replacement(pod)
        for pod, gone in sorted((each for each in pods if not each[0].node), key=lambda each: -each[0].created):
            self._take_pod(pod, gone)

    def _await_replacement(self, pod: Pod) -> None:
        family, owner = self._family_of.get(pod.uid), pod.controller["uid"]
        job_is_over = pod.controller["kind"] == "Job" and (owner not in self.owners or job_ending(self.owners[owner]))
        if not family or family in self._jobs or job_is_over:
            return
        if all(other.met_deadline or other.created <= pod.created for other in self._families[family].values()):
            self._awaited[family] = owner, time.monotonic() + _HEIRS_AWAITED

    def _take_pod(self, pod: Pod, gone: bool) -> None:
        if before := self._family_of.pop(pod.uid, None):
            del self._families[before][pod.uid]
            self.dirty.add(before)
        family = self._choose_family(pod, is_new=before is None)
        if gone or pod.node:
            self._heirs.pop(pod.uid, None)
        if family and (not gone or (pod.finished and before and family not in self._forgotten)):
            self._families[family][pod.uid], self._family_of[pod.uid] = pod, family
            self.dirty.add(family)
            if gone:
                self._deleted[family].add(pod.uid)

    def touch(self, which: Callable[[Pod], object]) -> None:
        self.dirty |= self._families_with(which) | self._jobs.keys()

    def _families_with(self, which: Callable[[Pod], object]) -> set[str]:
        return {family for family, pods in self._families.items() if any(map(which, pods.values()))}

    def await_heirs(self, group: Group) -> None:
        """The job is about to be evicted. The pods that its controller makes next are the same job."""
        if owner := next((pod.controller["uid"] for pod in group.seated if pod.controller), None):
            self._awaited[group.name] = owner, time.monotonic() + _HEIRS_AWAITED

    def await_none(self, name: str) -> None:
        if self._awaited.pop(name, None):
            self.dirty.add(name)

    def is_awaited(self, name: str) -> bool:
        return name in self._awaited

    def forget(self, name: str) -> None:
        """Finished pods that still exist are kept, since those that succeeded count towards their gang."""
        for uid in self._deleted.pop(name, ()):
            del self._families[name][uid], self._family_of[uid]
        self._forgotten.add(name)
        self.dirty.add(name)

    def regroup(self) -> Iterator[tuple[str, list[Group]]]:
        """Each family with news, and its jobs."""
        for name in [name for name, (_, until) in self._awaited.items() if until < time.monotonic()]:
            del self._awaited[name]
            self.dirty.add(name)
        families, self.dirty = self.dirty, set()
        for family in sorted(families):  # pods made in one second queue by name
            groups = self._groups(family, list(self._families[family].values()))
            phase = groups[0].phase
            if groups[0].unbound and not groups[0].seated and not groups[0].leaving:
                self._awaited.pop(family, None)
            if phase and not phase.ended:
                self._forgotten.discard(family)
            elif family in self._forgotten:
                del groups[0]
            if family in self._jobs and self._jobs[family].gone and (not phase or family in self._forgotten):
                del self._jobs[family]
            if not self._families[family]:
                del self._families[family]
                if family not in self._jobs:
                    self._forgotten.discard(family)
            yield family, groups

    def _choose_family(self, pod: Pod, is_new: bool) -> str | None:
        own, owner = f"{pod.namespace}/{pod.name}", pod.controller.get("uid")
        if not self._is_ours(pod):
            return own if pod.node and not pod.finished and pod.accelerators else None
        if (job := self._jobs.get(pod.controller.get("name", ""))) and job.thing["metadata"]["uid"] == owner:
            return str(pod.controller["name"])
        if SCHEDULER in pod.labels and not pod.node and pod.controller.get("name", "").startswith(NAME_PREFIX):
            return None  # its Job has been deleted, and so it is about to be
        if pod.node and JOB_NAME in pod.marks:
            return f"{pod.namespace}/{pod.marks[JOB_NAME]}"
        with suppress(ValueError):  # it then waits alone, with that reason
            if gang := gang_of(pod.thing):
                return f"{pod.namespace}/gang/{gang.name}"
        if is_new and owner and not pod.node:
            vacant = [name for name, (its, _) in self._awaited.items() if its == owner and "/gang/" not in name]
            if vacant := [name for name in vacant if name not in self._heirs.values()]:
                self._heirs[pod.uid] = own if own in vacant else vacant[0]
        return self._heirs.get(pod.uid, own)

    def _groups(self, family: str, pods: list[Pod]) -> list[Group]:
        group = Group(family, managed=all(map(self._is_ours, pods)), awaited=family in self._awaited)
        group.add(pods)
        if family in self._jobs:
            group.job, group.job_gone = self._jobs[family]
            under_way = group.seated or any(map(group.job.get("status", {}).get, ("succeeded", "failed")))
            group.missing = max((1 if under_way else size_of(group.job)) - len(group.unbound), 0)
            return [group]
        try:
            gang = gang_of(group.unbound[0].thing) if group.unbound else None
        except ValueError as error:
            gang, group.hold = None, str(error)
        return [group, *self._trim(group, gang)] if gang else [group]

    def _trim(self, group: Group, gang: Gang) -> list[Group]:
        """Leave the gang as many pods as it needs. The rest are jobs of their own, once it runs."""
        size = gang.size or self._sizes.get((gang.convention, group.name))
        if size is None:
            group.missing, group.hold = 1, f"there is no PodGroup {gang.name} of {gang.convention}"
            return []
        owner = group.unbound[0].controller.get("uid")
        done = sum(pod.succeeded and pod.controller.get("uid") == owner for pod in group.finished) if owner else 0
        needed = max(size - len(group.seated) - done, 0)
        oldest = sorted(group.unbound, key=lambda pod: (pod.created, pod.order))
        group.unbound = sorted(oldest[:needed], key=lambda pod: pod.order)
        if (missing := needed - len(oldest)) > 0:
            group.missing, group.hold = missing, f"its gang needs {size} pods, and only {size - missing} exist"
        hold = f"it is beyond the {size} pods of its gang, which start first" if needed else ""
        return [Group(f"{pod.namespace}/{pod.name}", hold=hold, unbound=[pod]) for pod in oldest[needed:]]

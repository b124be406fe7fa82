"""Each pod's gang and team, which depend on other objects, and so can change while the pod does not."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.state.pod import JOB_NAME, Pod
from gpufleet.translate.kubernetes.gangs import Gang, gang_of
from gpufleet.translate.kubernetes.gangs.gang import NAMED_GROUP
from gpufleet.translate.kubernetes.jobs import owners_time_limit
from gpufleet.translate.kubernetes.objects import Object, annotations_of
from gpufleet.translate.kubernetes.queues import queue_of, team_of
from gpufleet.translate.kubernetes.related import Kind, Lookup, ObjectIndex, Related

_PROGRESS = ("succeeded", "failedIndexes", "replicatedJobsStatus")  # all that groupers read of a status


class Affected(NamedTuple):
    """The keys whose pods may now belong elsewhere, and those whose gangs may only have come further."""

    changed: set[str]
    progressed: set[str]


class Membership:
    """`could_fit` says whether a number of such pods of a team could ever run together."""

    def __init__(self, could_fit: Callable[[Pod, int, str], bool]) -> None:
        self.objects, self.teams = ObjectIndex(), frozenset[str]()
        self._could_fit = could_fit
        self._used: dict[str, set[Lookup]] = {}  # by the grouper's key
        self._fits: dict[str, bool] = {}  # by the uid of an Indexed Job
        self._deadlocked: set[str] = set()  # the uids of Jobs whose pods a ResourceQuota has kept from completing
        self._bound_alone: dict[str, set[str]] = {}  # by a gang's key, the uids of pods that run as jobs of their own
        self._gang_key_of: dict[str, str] = {}  # of each of those

    def update(self, kind: Kind, changes: Iterable[Change]) -> Affected:
        changed, progressed = set[Lookup](), set[Lookup]()
        for raw, gone in changes:
            uid = raw["metadata"]["uid"]
            before, lookups = self.objects.with_uid(uid), self.objects.update(kind.group, kind.name, raw, gone)
            if gone:
                self._deadlocked.discard(uid)
            if gone or before is None or _settings(before) != _settings(raw):
                changed |= lookups
                self._fits.pop(uid, None)
            elif _progress(before) != _progress(raw):
                progressed |= lookups
        return Affected(self._users(changed), self._users(progressed))

    def gang(self, pod: Pod, key: str = "") -> Gang | None:
        """`ValueError` says what the pod has written wrongly. With a `key`, that is affected by later changes."""
        related = Related(self.objects, pod.namespace)
        try:
            gang = gang_of(pod, related)
        finally:
            self._note(key, related)
        several = gang and (gang.awaits or gang.kind == NAMED_GROUP or (gang.size or 0) > 1)
        return gang if several else None

    def has_a_role(self, pod: Pod) -> bool:
        """Whether it is in a gang whose pods may differ, as a head with no GPU does from its workers."""
        with suppress(ValueError):
            return (gang := self.gang(pod)) is not None and not gang.may_be_sweep
        return False

    def team(self, pod: Pod, key: str = "") -> str:
        queue = queue_of(pod, related := Related(self.objects, pod.namespace))
        self._note(key, related)
        return team_of(queue, pod.namespace, self.teams)

    def time_limit(self, pod: Pod) -> float | None:
        return owners_time_limit(pod.raw, Related(self.objects, pod.namespace))

    def goes_one_by_one(self, pod: Pod, gang: Gang) -> bool:
        """It is a sweep's, or some of its gang already run by themselves and so will never join it."""
        if key_of(pod, gang) in self._bound_alone:
            return True
        if not gang.may_be_sweep or not gang.size:
            return False
        if (owner := pod.controller["uid"]) not in self._fits:
            self._fits[owner] = self._could_fit(pod, gang.size, self.team(pod))
        return owner in self._deadlocked or not self._fits[owner]

    def make_sweep(self, pod: Pod) -> bool:
        """Have the pods of its Job placed one by one from now on. Returns whether its kind of gang allows that."""
        if allowed := (gang := self.gang(pod)) is not None and gang.may_be_sweep:
            self._deadlocked.add(pod.controller["uid"])
        return allowed

    def see_bound(self, pod: Pod, gone: bool) -> set[str]:
        """Returns the keys whose unbound pods may now belong elsewhere."""
        if key := self._gang_key_of.pop(pod.uid, None):
            self._bound_alone[key].remove(pod.uid)
            if not self._bound_alone[key]:
                del self._bound_alone[key]
        if gone or pod.finished or pod.terminating or "/" in pod.annotations.get(JOB_NAME, "/"):
            return set()
        with suppress(ValueError):
            if (gang := gang_of(pod, Related(self.objects, pod.namespace))) and gang.kind != NAMED_GROUP:
                self._gang_key_of[pod.uid] = key = key_of(pod, gang)
                self._bound_alone.setdefault(key, set()).add(pod.uid)
                return {key}
        return set()

    def forget_sizes(self) -> None:
        """The nodes or the teams have changed."""
        self._fits.clear()

    def forget(self, key: str) -> None:
        self._used.pop(key, None)

    def _note(self, key: str, related: Related) -> None:
        if key and related.used:
            self._used.setdefault(key, set()).update(related.used)

    def _users(self, lookups: set[Lookup]) -> set[str]:
        return {key for key, used in self._used.items() if not used.isdisjoint(lookups)} if lookups else set()


def key_of(pod: Pod, gang: Gang) -> str:
    return f"{pod.namespace}/{gang.kind}/{gang.name}"


def _settings(raw: Object) -> object:
    return raw.get("spec"), annotations_of(raw), raw["metadata"].get("ownerReferences")


def _progress(raw: Object) -> object:
    return [(raw.get("status") or {}).get(key) for key in _PROGRESS]

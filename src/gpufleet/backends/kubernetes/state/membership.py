"""Each pod's gang and team, which depend on other objects, and so can change while the pod does not."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.state.pod import JOB_NAME, Pod
from gpufleet.translate.kubernetes.gangs import Gang, gang_of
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
        self._fits: dict[str, bool] = {}  # by the uid of an Indexed Job, as is the next
        self._runs_as_sweep: set[str] = set()

    def update(self, kind: Kind, changes: Iterable[Change]) -> Affected:
        changed, progressed = set[Lookup](), set[Lookup]()
        for raw, gone in changes:
            uid = raw["metadata"]["uid"]
            before, lookups = self.objects.with_uid(uid), self.objects.update(kind.group, kind.name, raw, gone)
            if gone or before is None or _settings(before) != _settings(raw):
                changed |= lookups
                self._fits.pop(uid, None)
            elif _progress(before) != _progress(raw):
                progressed |= lookups
            if gone:
                self._runs_as_sweep.discard(uid)
        return Affected(self._users(changed), self._users(progressed))

    def gang(self, pod: Pod, key: str = "") -> Gang | None:
        """`ValueError` says what the pod has written wrongly. With a `key`, that is affected by later changes."""
        related = Related(self.objects, pod.namespace)
        try:
            gang = gang_of(pod, related)
        finally:
            self._note(key, related)
        return gang if gang and (gang.size or gang.awaits) else None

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

    def is_sweep(self, pod: Pod, gang: Gang) -> bool:
        """A Job whose pods have been bound one by one goes on so."""
        owner = pod.controller.get("uid", "")
        if not gang.may_be_sweep or not gang.size:
            return False
        if owner not in self._fits:
            self._fits[owner] = self._could_fit(pod, gang.size, self.team(pod))
        return owner in self._runs_as_sweep or not self._fits[owner]

    def see_bound(self, pod: Pod) -> None:
        if "/" not in pod.annotations.get(JOB_NAME, "/") and self.objects.with_uid(pod.controller.get("uid", "")):
            self._runs_as_sweep.add(pod.controller["uid"])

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


def _settings(raw: Object) -> object:
    return raw.get("spec"), annotations_of(raw), raw["metadata"].get("ownerReferences")


def _progress(raw: Object) -> object:
    return [(raw.get("status") or {}).get(key) for key in _PROGRESS]

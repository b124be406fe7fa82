"""The status of Volcano's PodGroups, which is the scheduler's to write. Operators create no pod while it is Pending."""

import logging
from collections.abc import Iterable, Iterator

from gpufleet.backends.base import Phase
from gpufleet.backends.errors import RefusedError
from gpufleet.backends.kubernetes.client.api import Api, MergePatch, StatusError
from gpufleet.backends.kubernetes.state.workload import Workload
from gpufleet.translate.kubernetes.gangs.gang import NAMED_GROUP
from gpufleet.translate.kubernetes.gangs.pod_groups import VOLCANO_POD_GROUP, reference_of
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.related import ObjectIndex, Related

log = logging.getLogger("gpufleet.live")

_PHASES = {Phase.SUCCEEDED: "Completed", Phase.FAILED: "Completed"}


class VolcanoStatus:
    """Only groups whose pods, or whose owners' templates, name this scheduler are written to."""

    def __init__(self, api: Api, objects: ObjectIndex, scheduler_name: str) -> None:
        self._api, self._objects, self._scheduler_name = api, objects, scheduler_name
        self._pending: set[str] = set()  # the uids of groups that no scheduler has taken up
        self._wanted: dict[str, Object] = {}  # statuses that are yet to be written, by uid

    def see_group(self, raw: Object, gone: bool) -> None:
        self._pending.discard(raw["metadata"]["uid"])
        if not gone and (raw.get("status") or {}).get("phase") in (None, "", "Pending"):
            self._pending.add(raw["metadata"]["uid"])

    def update(self, changed: Iterable[Workload]) -> None:
        for uid in list(self._pending):
            if (group := self._objects.with_uid(uid)) and self._has_our_owner(group):
                self._wanted[uid] = {"phase": "Inqueue"}
                self._pending.remove(uid)
        for workload in changed:
            if workload.managed and f"/{NAMED_GROUP}/" in workload.name and (group := self._group_of(workload)):
                self._wanted[group["metadata"]["uid"]] = _status_of(workload)
        for uid, status in list(self._wanted.items()):
            if (group := self._objects.with_uid(uid)) and not status.items() <= (group.get("status") or {}).items():
                try:
                    self._write(group, status)
                except RefusedError as refusal:
                    log.warning("cannot update the PodGroup %s: %s", group["metadata"]["name"], refusal)
            del self._wanted[uid]

    def _has_our_owner(self, group: Object) -> bool:
        owner = Related(self._objects, group["metadata"]["namespace"]).controller(group)
        return owner is not None and self._scheduler_name in _scheduler_names(owner.get("spec"))

    def _group_of(self, workload: Workload) -> Object | None:
        pod = next(iter(workload.pods), None)
        if pod and (reference := reference_of(pod)) and reference[0] is VOLCANO_POD_GROUP:
            return Related(self._objects, pod.namespace).named(*reference)
        return None

    def _write(self, group: Object, status: Object) -> None:
        metadata, patch = group["metadata"], MergePatch(status=status)
        path = f"/apis/{group['apiVersion']}/namespaces/{metadata['namespace']}/podgroups/{metadata['name']}"
        try:
            written = self._api.change("PATCH", f"{path}/status", patch)
        except StatusError as error:
            if error.status != 404:
                raise
            written = self._api.change("PATCH", path, patch)  # older releases of Volcano have no such subresource
        self._objects.update(VOLCANO_POD_GROUP.group, VOLCANO_POD_GROUP.name, written)


def _status_of(workload: Workload) -> Object:
    succeeded = sum(pod.succeeded for pod in workload.finished)
    phase = "Running" if workload.bound else _PHASES.get(workload.phase or Phase.WAITING, "Inqueue")
    counts = {"running": len(workload.bound), "succeeded": succeeded, "failed": len(workload.finished) - succeeded}
    return {"phase": phase, **counts}


def _scheduler_names(value: object) -> Iterator[object]:
    """Each operator keeps its pod templates in another place."""
    if isinstance(value, dict):
        yield value.get("schedulerName")
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _scheduler_names(each)

"""The team of a pod, from the queue that it or one of its objects names."""

from collections.abc import Container

from gpufleet.translate.kubernetes.gangs.pod_groups import VOLCANO_POD_GROUP, pod_group_of
from gpufleet.translate.kubernetes.objects import Object, annotations_of
from gpufleet.translate.kubernetes.pods import KUEUE_QUEUE, PodRequest
from gpufleet.translate.kubernetes.related import Related

_VOLCANO_QUEUE, _KAI_QUEUE = f"{VOLCANO_POD_GROUP.group}/queue-name", "kai.scheduler/queue"


def queue_of(pod: PodRequest, related: Related) -> str:
    """The pod's word counts first, then its controllers', then its PodGroup's. Blank if none names a queue."""
    named = (_queue_on(raw) for raw in related.with_controllers(pod.raw))
    return next(filter(None, named), "") or _queue_on(pod_group_of(pod, related) or {})


def team_of(queue: str, namespace: str, teams: Container[str]) -> str:
    """A queue that is none of the fleet's `teams` gives no way around the limit of a namespace that is one."""
    return namespace if not queue or (queue not in teams and namespace in teams) else queue


def _queue_on(raw: Object) -> str:
    marks = annotations_of(raw)
    volcano = marks.get(_VOLCANO_QUEUE) or (raw.get("spec") or {}).get("queue")
    # Volcano writes `default` itself wherever no queue was named.
    return str(marks.get(KUEUE_QUEUE) or (volcano != "default" and volcano) or marks.get(_KAI_QUEUE) or "")

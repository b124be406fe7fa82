"""Each group of a LeaderWorkerSet. A leader that the operator waits for goes first, by itself."""

from gpufleet.translate.kubernetes.gangs.gang import Gang, with_same_scheduler
from gpufleet.translate.kubernetes.objects import Object, annotations_of, whole_number
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import Kind, Related

LEADER_WORKER_SET = Kind("leaderworkerset.x-k8s.io", "LeaderWorkerSet", ("v1",))
_KEY = "leaderworkerset.sigs.k8s.io"
_EXCLUSIVE = f"{_KEY}/exclusive-topology"


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    if not (owner := pod.annotations.get(f"{_KEY}/name")):
        return None
    name, size = f"{owner}-{pod.annotations[f'{_KEY}/group-index']}", whole_number(pod.annotations, f"{_KEY}/size")
    if size is None:
        return None
    if _EXCLUSIVE in pod.annotations or _leader_goes_alone(related.named(LEADER_WORKER_SET, owner)):
        return None if pod.annotations.get(f"{_KEY}/worker-index") == "0" else Gang("lws", name, size - 1)
    return Gang("lws", name, size)


def _leader_goes_alone(owner: Object | None) -> bool:
    """Its workers are made once it is ready, or once its node is known. Or it has another scheduler."""
    if owner is None:
        return False
    spec = owner["spec"]
    workers = spec["leaderWorkerTemplate"]["workerTemplate"]
    templates = {"leader": spec["leaderWorkerTemplate"].get("leaderTemplate") or workers, "worker": workers}
    waits = spec.get("startupPolicy") == "LeaderReady" or _EXCLUSIVE in annotations_of(owner)
    return waits or "leader" not in with_same_scheduler(templates, "worker")

"""Whether a controller will recreate pods that are stopped."""

from collections.abc import Mapping, Sequence

from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.objects import Object

_REPLACING_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet")
_EXIT_CODES_OF_A_STOP = {128 + 15, 128 + 9}
_INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"


def can_restart(pods: Sequence[Pod], jobs: Mapping[str, Object], checkpointable: bool) -> bool:
    """After an eviction or a deadline. `jobs` are by uid.

    An operator may fail the workload when it loses a pod, so its pods restart only if their user marked them so.
    """
    for uid, kind in {(pod.controller.get("uid", ""), pod.controller.get("kind")) for pod in pods}:
        if kind == "Job" and uid in jobs:
            own = [pod for pod in pods if pod.controller.get("uid") == uid]
            if not all(job_survives(jobs[uid], own, evicted) for evicted in (True, False)):
                return False
        elif kind not in _REPLACING_KINDS and not (kind and checkpointable):
            return False
    return True


def job_survives(job: Object, pods: Sequence[Pod], evicted: bool, free_retries: int = 0) -> bool:
    """Whether the Job goes on after these pods are evicted, or else ended by their deadline."""
    spec = job["spec"]
    for rule in (spec.get("podFailurePolicy") or {}).get("rules") or ():
        conditions = {(each["type"], each.get("status", "True")) for each in rule.get("onPodConditions") or ()}
        matches = evicted and ("DisruptionTarget", "True") in conditions
        if rule["action"] in ("FailJob", "FailIndex") and (matches or _may_match(rule.get("onExitCodes"))):
            return False
        if matches and rule["action"] == "Ignore":
            return True
        if matches:
            break
    per_index = spec.get("backoffLimitPerIndex")
    if per_index is not None and any(int(pod.annotations.get(_INDEX_FAILURES, 0)) >= per_index for pod in pods):
        return False
    return len(pods) <= free_retries or len(pods) <= retries_left(job)


def retries_left(job: Object) -> int:
    """Below 0, the Job is about to fail."""
    return int(job["spec"].get("backoffLimit", 6) - (job.get("status") or {}).get("failed", 0))


def _may_match(codes: Object | None) -> bool:
    if not codes:
        return False
    listed = set(codes["values"])
    return bool(_EXIT_CODES_OF_A_STOP & listed if codes["operator"] == "In" else _EXIT_CODES_OF_A_STOP - listed)

"""Deadlines of rented pods, which the kubelet enforces while the service is down.

A pod's `activeDeadlineSeconds` can be set or lowered, but never raised. A Job's can be raised, but it ends the
Job for good. So the deadline goes on the pods, and cannot be extended.

A Job counts a pod that meets its deadline as a failure, and no `podFailurePolicy` can tell that from a crash. So a
submitted Job's `backoffLimit` is raised by one for each rented pod, and lowered again if the pod ends another way.
"""

import math
import time
from collections.abc import Iterable, Sequence

from gpufleet.backends.errors import RefusedError
from gpufleet.backends.kubernetes.state.pod import DEADLINE, Pod
from gpufleet.backends.kubernetes.state.workload import Workload
from gpufleet.backends.kubernetes.writer import ApiWriter
from gpufleet.translate.kubernetes.objects import Object, annotations_of
from gpufleet.translate.kubernetes.pods import OWN_DEADLINE

_EXTRA_RETRIES = "gpufleet/extra-retries"  # on a Job: the pods for which its backoffLimit was raised
_LARGEST_NUMBER = 2**31 - 1


def set_deadline(writer: ApiWriter, workload: Workload, pods: Sequence[Pod], deadline: float) -> None:
    """Make the pods terminate by the deadline."""
    if workload.job:
        retries = _extra_retries(workload.job) | _short_ids(pods)
        _set_extra_retries(writer, workload.job, retries, {DEADLINE: repr(deadline)})
    for pod in pods:
        seconds = math.floor(deadline - pod.grace - (pod.started or time.time()))
        if seconds < 1 and not pod.node:
            raise RefusedError("the time that was paid for has run out")
        present = pod.spec.get("activeDeadlineSeconds")
        annotations = {DEADLINE: repr(deadline), OWN_DEADLINE: pod.annotations.get(OWN_DEADLINE, str(present or 0))}
        writer.patch_pod(pod, annotations, {"activeDeadlineSeconds": min(max(seconds, 1), present or _LARGEST_NUMBER)})


def remove_extra_retries(writer: ApiWriter, job: Object, pods: Iterable[Pod]) -> bool:
    """Remove the extra retries of pods that did not end at our deadline. Returns whether the Job was changed."""
    given = _extra_retries(job)
    if not given or (kept := given - _short_ids(pods)) == given:
        return False
    _set_extra_retries(writer, job, kept, {})
    return True


def _set_extra_retries(writer: ApiWriter, job: Object, retries: set[str], annotations: dict[str, str]) -> None:
    limit = min(job["spec"]["backoffLimit"] - len(_extra_retries(job)) + len(retries), _LARGEST_NUMBER)
    writer.patch_job(job, annotations | {_EXTRA_RETRIES: " ".join(sorted(retries))}, {"backoffLimit": limit})


def _extra_retries(job: Object) -> set[str]:
    return set(annotations_of(job).get(_EXTRA_RETRIES, "").split())


def _short_ids(pods: Iterable[Pod]) -> set[str]:
    return {pod.uid[-12:] for pod in pods}

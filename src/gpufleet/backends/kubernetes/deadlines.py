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
from gpufleet.backends.kubernetes.actions import Actions
from gpufleet.backends.kubernetes.group import Group
from gpufleet.backends.kubernetes.pod import DEADLINE, Pod
from gpufleet.formats.kubernetes import OWN_DEADLINE, Object, marks_of

_EXTRA_RETRIES = "gpufleet/extra-retries"  # on a Job: the pods for which its backoffLimit was raised
_LARGEST_NUMBER = 2**31 - 1


def set_deadline(actions: Actions, group: Group, pods: Sequence[Pod], deadline: float) -> None:
    """The pods will have left their nodes by then."""
    if group.job:
        retries = _extra_retries(group.job) | _short_ids(pods)
        _set_extra_retries(actions, group.job, retries, {DEADLINE: repr(deadline)})
    for pod in pods:
        seconds = math.floor(deadline - pod.grace - (pod.started or time.time()))
        if seconds < 1 and not pod.node:
            raise RefusedError("the time that was paid for has run out")
        present = pod.spec.get("activeDeadlineSeconds")
        marks = {DEADLINE: repr(deadline), OWN_DEADLINE: pod.marks.get(OWN_DEADLINE, str(present or 0))}
        actions.patch_pod(pod, marks, {"activeDeadlineSeconds": min(max(seconds, 1), present or _LARGEST_NUMBER)})


def take_back_retries(actions: Actions, job: Object, pods: Iterable[Pod]) -> bool:
    """These pods did not meet our deadline. Returns whether the Job was changed."""
    given = _extra_retries(job)
    if not given or (kept := given - _short_ids(pods)) == given:
        return False
    _set_extra_retries(actions, job, kept, {})
    return True


def _set_extra_retries(actions: Actions, job: Object, retries: set[str], marks: dict[str, str]) -> None:
    limit = min(job["spec"]["backoffLimit"] - len(_extra_retries(job)) + len(retries), _LARGEST_NUMBER)
    actions.patch_job(job, marks | {_EXTRA_RETRIES: " ".join(sorted(retries))}, {"backoffLimit": limit})


def _extra_retries(job: Object) -> set[str]:
    return set(marks_of(job).get(_EXTRA_RETRIES, "").split())


def _short_ids(pods: Iterable[Pod]) -> set[str]:
    return {pod.uid[-12:] for pod in pods}

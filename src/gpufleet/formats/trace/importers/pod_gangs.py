"""The gangs among pods that have run. The groupers are the backend's, but a list may lack what they read."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpufleet.translate.kubernetes.gangs import Gang
from gpufleet.translate.kubernetes.gangs.gang import NAMED_GROUP
from gpufleet.translate.kubernetes.gangs.ray import RAY_CLUSTER
from gpufleet.translate.kubernetes.jobs import COMPLETION_INDEX
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import controller_of

_CREATED_TOGETHER = 60.0  # seconds


class Candidate(NamedTuple):
    """A pod, the gang that it would be in, and its times."""

    pod: PodRequest
    gang: Gang | None
    created: float
    start: float | None
    end: float | None


def gangs_as_run(pods: Sequence[Candidate]) -> list[Gang | None]:
    """For each pod its gang, or None if it ran as a job of its own. No pod may be listed twice."""
    alike = defaultdict(list)
    for each in sorted(pods, key=lambda each: (each.created, each.pod.order)):
        if each.gang:
            alike[f"{each.pod.namespace}/{each.gang.kind}/{each.gang.name}"].append(each)
    members = {each.pod for candidates in alike.values() for each in _members(candidates)}
    return [each.gang if each.pod in members else None for each in pods]


def _members(pods: list[Candidate]) -> Iterator[Candidate]:
    gang, taken = pods[0].gang, Counter[str]()
    assert gang
    if gang.kind != NAMED_GROUP and (len(pods) == 1 or (gang.may_be_sweep and not _ran_together(pods))):
        return
    for each in pods:
        assert each.gang
        taken[role := f"{each.gang.role} {controller_of(each.pod.raw).get('uid')}"] += 1
        if each.gang.kind == RAY_CLUSTER.name.lower() and each.gang.size is None:  # later ones are the autoscaler's
            if each.created <= pods[0].created + _CREATED_TOGETHER:
                yield each
        elif each.gang.role_size is None or taken[role] <= each.gang.role_size:
            yield each


def _ran_together(pods: list[Candidate]) -> bool:
    """Whether the first pods of all a Job's indexes had nodes at one time. If not, it is a sweep or a work queue."""
    firsts = {str(each.pod.annotations.get(COMPLETION_INDEX)): each for each in reversed(pods)}.values()
    last_start = max(math.inf if each.start is None else each.start for each in firsts)
    return len(firsts) > 1 and all(last_start < (math.inf if each.end is None else each.end) for each in firsts)

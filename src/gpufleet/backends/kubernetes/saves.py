"""The annotations by which pods say that they save only at intervals, and when they last did."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.backends.saves import as_periodic
from gpufleet.formats.objects import parse_timestamp
from gpufleet.model.job import Job

SAVED_AT = "gpufleet/saved-at"


def with_saves(job: Job, pods: Sequence[Pod]) -> Job:
    """One pod that cannot save on demand makes its whole gang periodic."""
    for pod in pods:
        if pod.annotations.get("gpufleet/checkpointable", "").casefold() == "periodic":
            return _as_pod_says(job, pod)
    return job


def _as_pod_says(job: Job, pod: Pod) -> Job:
    return as_periodic(job, lambda name: pod.annotations.get(f"gpufleet/{name}"), "gpufleet/")


def last_save(pods: Iterable[Pod]) -> float | None:
    """Any pod may report for its gang. What is no time counts as no report."""
    times = (_time_of(pod.annotations[SAVED_AT]) for pod in pods if SAVED_AT in pod.annotations)
    return max((time for time in times if math.isfinite(time)), default=None)


def _time_of(text: str) -> float:
    for parse in (float, parse_timestamp):
        with suppress(ValueError):
            return parse(text)
    return math.nan

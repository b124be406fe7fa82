"""Which pods start together. Each kind of workload has a grouper, which is a function of a pod and its objects."""

from gpufleet.translate.kubernetes.gangs import indexed_job, jobset, leader_worker_set, mpi, pod_groups, pytorch, ray
from gpufleet.translate.kubernetes.gangs.gang import Gang
from gpufleet.translate.kubernetes.objects import annotations_of
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import Kind, Related

__all__ = ["KINDS", "Gang", "gang_of"]

KINDS = (
    *pod_groups.KINDS,
    jobset.JOBSET,
    Kind("trainer.kubeflow.org", "TrainJob", ("v1alpha1",)),  # which runs as a JobSet
    pytorch.PYTORCH_JOB,
    mpi.MPI_JOB,
    ray.RAY_CLUSTER,
    leader_worker_set.LEADER_WORKER_SET,
    Kind("batch.volcano.sh", "Job", ("v1alpha1",)),  # whose pods name a PodGroup
)
"""What a cluster may or may not define, and what says how a pod's gang is made up or which queue it is in."""

_OPT_OUT = "gpufleet/gang"
_GROUPERS = (jobset.gang_of, pytorch.gang_of, mpi.gang_of, ray.gang_of, leader_worker_set.gang_of, indexed_job.gang_of)


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    """A group that the pod names counts before the kind of its workload. `ValueError` says what is written wrongly."""
    if pod_groups.names_a_group(pod):
        return pod_groups.gang_of(pod, related)
    try:
        gang = next(filter(None, (grouper(pod, related) for grouper in _GROUPERS)), None)
    except (LookupError, TypeError, AttributeError):  # a custom resource has only the schema that its cluster gives it
        return None
    return None if gang is None or _opts_out(pod, related) else gang


def _opts_out(pod: PodRequest, related: Related) -> bool:
    marks = (annotations_of(raw).get(_OPT_OUT) for raw in related.with_controllers(pod.raw))
    value = str(next(filter(None, marks), "true"))
    if value.casefold() not in ("true", "false"):
        raise ValueError(f"{_OPT_OUT} is '{value:.40}'. Write true or false.")
    return value.casefold() == "false"

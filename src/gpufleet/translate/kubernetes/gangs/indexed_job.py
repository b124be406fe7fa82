"""An Indexed Job that runs all its indexes at once."""

from gpufleet.translate.kubernetes.gangs.gang import Gang
from gpufleet.translate.kubernetes.jobs import COMPLETION_INDEX, ended_tasks, is_work_queue, size_of
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.quotas import quotas_admit
from gpufleet.translate.kubernetes.related import Related, controller_of

INDEXED_JOB = "job"


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    if COMPLETION_INDEX not in pod.annotations or (owner := controller_of(pod.raw)).get("kind") != "Job":
        return None
    if (job := related.controller(pod.raw)) is None:
        return Gang(INDEXED_JOB, owner["name"], None, f"Job {owner['name']}", may_be_sweep=True)
    if is_work_queue(job) or not quotas_admit(pod, size := size_of(job), related):
        return None
    return Gang(INDEXED_JOB, owner["name"], size, ended=ended_tasks(job), may_be_sweep=True)

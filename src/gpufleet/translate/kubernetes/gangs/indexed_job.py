"""An Indexed Job that runs all its indexes at once."""

from fractions import Fraction

from gpufleet.translate.kubernetes.gangs.gang import Gang
from gpufleet.translate.kubernetes.jobs import COMPLETION_INDEX, ended_tasks, is_work_queue, size_of
from gpufleet.translate.kubernetes.objects import parse_quantity
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import RESOURCE_QUOTA, Related, controller_of

INDEXED_JOB = "job"


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    if COMPLETION_INDEX not in pod.annotations or (owner := controller_of(pod.raw)).get("kind") != "Job":
        return None
    if (job := related.controller(pod.raw)) is None:
        return Gang(INDEXED_JOB, owner["name"], None, f"Job {owner['name']}", may_be_sweep=True)
    if is_work_queue(job) or not _within_resource_quotas(pod, size := size_of(job), related):
        return None
    return Gang(INDEXED_JOB, owner["name"], size, ended=ended_tasks(job), may_be_sweep=True)


def _within_resource_quotas(pod: PodRequest, size: int, related: Related) -> bool:
    """Otherwise the API server never lets all the pods exist at once."""
    each = pod.resources | {f"requests.{name}": amount for name, amount in pod.resources.items()}
    each |= dict.fromkeys(("pods", "count/pods"), Fraction(1))
    specs = (quota.get("spec") or {} for quota in related.all_of(RESOURCE_QUOTA))
    return all(
        size * each.get(resource, 0) <= parse_quantity(most)
        for spec in specs
        if not spec.get("scopes") and not spec.get("scopeSelector")
        for resource, most in (spec.get("hard") or {}).items()
    )

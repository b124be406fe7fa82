"""A JobSet, which is also how a TrainJob runs. Its Jobs that start at the same time are one gang."""

from gpufleet.translate.kubernetes.gangs.gang import Gang, count, with_same_scheduler
from gpufleet.translate.kubernetes.jobs import COMPLETION_INDEX, ended_tasks, is_work_queue, size_of
from gpufleet.translate.kubernetes.objects import Object, annotations_of, whole_number
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import JOB, Kind, Related, controller_of

JOBSET = Kind("jobset.x-k8s.io", "JobSet", ("v1alpha2",))
_KEY = "jobset.sigs.k8s.io"


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    if not (name := pod.annotations.get(f"{_KEY}/jobset-name")):
        return None
    if (job := related.controller(pod.raw)) and is_work_queue(job):
        return None
    if jobset := related.named(JOBSET, name):
        return _by_spec(pod, jobset)
    if job is None and controller_of(pod.raw).get("kind") == JOB.name:
        return Gang("jobset", name, None, f"JobSet {name}")
    # The labels give only the number of Jobs. One that does not exist yet has at least one pod.
    counts = (whole_number(pod.annotations, f"{_KEY}/{key}") for key in ("global-replicas", "replicatedjob-replicas"))
    jobs = related.controlled_by(JOB, controller_of(job).get("uid", "")) if job else []
    absent = max(next(filter(None, counts), 1) - len(jobs), 0)
    members = [each for each in jobs if not is_work_queue(each)]
    return Gang("jobset", name, sum(map(size_of, members)) + absent, ended=sum(map(ended_tasks, members)))


def _by_spec(pod: PodRequest, jobset: Object) -> Gang:
    parts = {part["name"]: part for part in jobset["spec"]["replicatedJobs"] if not is_work_queue(part["template"])}
    own = pod.annotations[f"{_KEY}/replicatedjob-name"]
    ours = with_same_scheduler({name: part["template"]["spec"]["template"] for name, part in parts.items()}, own)
    together = [name for name in ours if _stage(jobset, parts[name]) == _stage(jobset, parts[own])]
    name = jobset["metadata"]["name"] + ("" if len(together) == len(parts) else f".{together[0]}")

    follows = _is_exclusive(jobset, parts[own]) and pod.annotations.get(COMPLETION_INDEX, "0") != "0"
    sizes = {each: _pods_of_a_job(jobset, parts[each], follows) for each in together}
    statuses = (jobset.get("status") or {}).get("replicatedJobsStatus") or ()
    return Gang(
        "jobset",
        name + ".followers" * follows,
        sum(size * count(parts[each], "replicas", 1) for each, size in sizes.items()),
        ended=sum(sizes.get(status["name"], 0) * count(status, "succeeded", 0) for status in statuses),
    )


def _stage(jobset: Object, part: Object) -> object:
    """Equal for the replicated Jobs that the operator starts together. The others wait for these, or these for them."""
    if (jobset["spec"].get("startupPolicy") or {}).get("startupPolicyOrder") == "InOrder":
        return part["name"]
    return {(each["name"], each["status"]) for each in part.get("dependsOn") or ()}


def _is_exclusive(jobset: Object, part: Object) -> bool:
    """Then a webhook admits a Job's other pods only once its first is bound."""
    marks = annotations_of(jobset) | annotations_of(part["template"])
    return f"alpha.{_KEY}/exclusive-topology" in marks and f"alpha.{_KEY}/node-selector" not in marks


def _pods_of_a_job(jobset: Object, part: Object, followers: bool) -> int:
    size = size_of(part["template"])
    first = min(size, 1) if _is_exclusive(jobset, part) else size
    return size - first if followers else first

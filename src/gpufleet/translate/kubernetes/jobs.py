"""What a Job of batch/v1 runs, and how far it has come."""

from gpufleet.translate.kubernetes.objects import Object, annotations_of
from gpufleet.translate.kubernetes.pods import KUEUE
from gpufleet.translate.kubernetes.related import Related

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
TIME_LIMIT = "gpufleet/time-limit"
"""An annotation of a submitted Job that has been resumed: the `activeDeadlineSeconds` that it had at first."""


def size_of(job: Object) -> int:
    """How many pods the Job runs at one time."""
    spec = job["spec"]
    counts = 1 if spec.get("parallelism") is None else spec["parallelism"], spec.get("completions")
    return min(int(count) for count in counts if count is not None)


def is_work_queue(job: Object) -> bool:
    """Whether it has more tasks than it runs at one time."""
    return int(job["spec"].get("completions") or 0) > size_of(job)


def ended_tasks(job: Object) -> int:
    """Those that have succeeded or failed for good, and so get no further pod."""
    status = job.get("status") or {}
    failed = [part.split("-") for part in str(status.get("failedIndexes") or "").split(",") if part]
    return int(status.get("succeeded") or 0) + sum(int(ends[-1]) - int(ends[0]) + 1 for ends in failed)


def time_limit_of(job: Object) -> int | None:
    first = str(annotations_of(job).get(TIME_LIMIT, ""))
    return int(first if first.isdecimal() else job["spec"].get("activeDeadlineSeconds") or 0) or None


def owners_time_limit(pod: Object, related: Related) -> float | None:
    """Kueue's limit or the deadline of the nearest of the pod's controllers that has one."""
    for owner in list(related.with_controllers(pod))[1:]:
        kueue = annotations_of(owner).get(f"{KUEUE}/max-exec-time-seconds")
        limit = str(kueue or (owner.get("spec") or {}).get("activeDeadlineSeconds"))
        if limit.isdecimal() and len(limit) < 16 and int(limit):
            return float(limit)
    return None


def job_ending(job: Object | None) -> Object:
    """The condition that says how it ended, if it has."""
    conditions = ((job or {}).get("status") or {}).get("conditions") or ()
    return next((c for c in conditions if c["type"] in ("Complete", "Failed") and c["status"] == "True"), {})

"""What a Job of batch/v1 runs, and how far it has come."""

from gpufleet.translate.kubernetes.objects import Object

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"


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


def job_ending(job: Object | None) -> Object:
    """The condition that says how it ended, if it has."""
    conditions = ((job or {}).get("status") or {}).get("conditions") or ()
    return next((c for c in conditions if c["type"] in ("Complete", "Failed") and c["status"] == "True"), {})

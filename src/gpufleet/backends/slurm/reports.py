"""Turns a job in Slurm's queue or accounting into the `JobReport` that the controller reads."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial

from gpufleet.backends.base import JobReport, JobSpec, Phase, PlacedTask
from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.slurm.allocations import AllocationReader
from gpufleet.backends.slurm.client.cluster import SlurmCluster
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import SqueueRow
from gpufleet.backends.slurm.deadlines import own_limit
from gpufleet.backends.slurm.job_ids import SlurmJobId
from gpufleet.backends.slurm.jobs.comments import CommentOptions
from gpufleet.backends.slurm.jobs.job_specs import ResolvedRequest, job_spec, resolve_request
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob
from gpufleet.backends.slurm.jobs.resources import ResourceOptions, resources_of
from gpufleet.model.job import Job, Request

FINAL_PHASES = {
    "COMPLETED": Phase.SUCCEEDED,
    **dict.fromkeys(("CANCELLED", "REVOKED"), Phase.CANCELLED),
    **dict.fromkeys(
        ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "DEADLINE", "PREEMPTED", "LAUNCH_FAILED"),
        Phase.FAILED,
    ),
}
_ORDINARY_REASONS = ("None", "JobHeldAdmin", "JobHeldUser", "job requeued in held state")


class Reporter:
    """For one `SlurmCluster`, since a job's task groups depend on the nodes."""

    def __init__(self, cluster: SlurmCluster, allocations: AllocationReader, shadow: bool) -> None:
        self.cluster, self._allocations, self._shadow = cluster, allocations, shadow
        # A long queue has few kinds of job.
        self._resolve = lru_cache(maxsize=4096)(partial(resolve_request, cluster=cluster))

    def report(
        self, job: QueuedJob, managed: bool, excluded: str, stop_notice: int, memory_is_per_cpu: bool
    ) -> JobReport:
        row, comment_options = job.row, job.comment_options or CommentOptions()
        try:
            resources = resources_of(row, excluded, job.admin.pin if job.admin else None, memory_is_per_cpu)
            resolved = self._resolve(resources, CommentOptions(comment_options.words))
        except ValueError as error:  # one job that cannot be parsed must not hide all the others
            resources, resolved = (
                ResourceOptions(),
                ResolvedRequest(Request.simple(0), frozenset(), frozenset(), f"what it asks for ({error})"),
            )
        spec = job_spec(
            resolved, comment_options, _job_of(job, resolved.request), self.cluster, row.can_requeue, stop_notice
        )
        if row.pending:
            phase, note = self._waiting(job, resolved, managed)
            left = _time(row.submitted) if row.restarts != "0" else None  # a requeue sets this anew
            return JobReport(spec, phase, managed=managed, note=note, ended=left)
        started = _time(row.started) if row.nodes else None
        if ending := FINAL_PHASES.get(row.state):
            return JobReport(spec, ending, (), managed, _outcome(row.state, row.exit_code), started, _time(row.ended))
        tasks = _with_groups(self._allocations.of(row, resources, self.cluster), resolved.request)
        return JobReport(spec, self._holding(row, tasks), tasks, managed, started=started)

    def _waiting(self, job: QueuedJob, resolved: ResolvedRequest, managed: bool) -> tuple[Phase, str]:
        row = job.row
        slurm_reason = "" if row.reason in _ORDINARY_REASONS else f"Slurm says: {row.reason}"
        if not managed:
            return Phase.HELD, "Slurm's own scheduler has it, since it was handed back or was not submitted with --hold"
        if job.admin and not row.held and not self._shadow:
            return Phase.STARTING, slurm_reason
        if why := self._why_held(job, resolved):
            return Phase.HELD, why
        return Phase.WAITING, slurm_reason

    def _why_held(self, job: QueuedJob, resolved: ResolvedRequest) -> str:
        row = job.row
        if resolved.unsupported:
            return f"gpufleet does not implement {resolved.unsupported}"
        if job.comment_options and job.comment_options.error:
            return job.comment_options.error
        if row.dependency:
            return f"it depends on other Slurm jobs: {row.dependency}"
        if row.restarts == "0" and (begin := _time(row.eligible) or 0) > time.time():
            return f"its --begin is {datetime.fromtimestamp(begin, UTC):%Y-%m-%d %H:%M:%S} UTC"
        partitions = [self.cluster.config.partitions.get(name) for name in job.partitions.split(",")]
        if not any(partition and partition.open for partition in partitions):
            return f"its partition, {job.partitions}, is not up"
        if (job.is_held_for_us or job.submit_tag) and not self._shadow:
            return "gpufleet has yet to take it over, for which it must be one of Slurm's administrators"
        if row.held and not job.admin:
            return "its user holds it in Slurm" if row.reason == "JobHeldUser" else "an administrator holds it in Slurm"
        return ""

    def _holding(self, row: SqueueRow, tasks: tuple[PlacedTask, ...]) -> Phase:
        if row.state in ("COMPLETING", "STAGE_OUT"):
            return Phase.STOPPING
        # Owned nodes that are waking from power saving are already the job's. A suspended job keeps its GPUs.
        booting = row.state == "CONFIGURING" and not any(task.node in self.cluster.owned_nodes for task in tasks)
        return Phase.STARTING if booting else Phase.RUNNING


def report_forgotten(commands: Commands, name: str, slurm_id: SlurmJobId) -> JobReport:
    """The report of a job that ended, and left the queue, between two polls."""
    spec = JobSpec(Job(name, 0.0, Request.simple(0), user=slurm_id.user))
    with suppress(RefusedError, UnreachableError):
        columns = "--format=JobID,User,State,Start,End"
        text = commands.run("sacct", "--allocations", "--noheader", "--parsable2", f"--jobs={slurm_id.id}", columns)
        for job, user, state, start, end in (line.split("|") for line in text.splitlines()):
            if SlurmJobId(job, user) == slurm_id and (ending := FINAL_PHASES.get(state := state.partition(" ")[0])):
                return JobReport(spec, ending, note=_outcome(state), started=_time(start), ended=_time(end))
    return JobReport(spec, Phase.FAILED, note=f"Slurm job {slurm_id.id} has ended, and Slurm no longer knows how")


def _with_groups(tasks: tuple[PlacedTask, ...], request: Request) -> tuple[PlacedTask, ...]:
    """Slurm decides which nodes get the extra GPUs of an uneven job. The largest tasks are of the first group."""
    if len(request.groups) == 1:
        return tasks
    largest = sorted(tasks, key=lambda task: -task.gpus)[: request.groups[0].count]
    return tuple(task._replace(group=int(task not in largest)) for task in tasks)


def _job_of(job: QueuedJob, request: Request) -> Job:
    row = job.row
    return Job(
        job.name,
        _time(row.submitted) or 0.0,
        request,
        user=row.user,
        team=row.account,
        name=row.name,
        priority=-int(row.nice or 0),  # Slurm lets only an administrator go below 0
        time_limit=own_limit(row, job.admin.pin if job.admin else None),
    )


def _outcome(state: str, wait_status: str = "") -> str:
    if FINAL_PHASES[state] is not Phase.FAILED:
        return ""
    status, signal = divmod(int(wait_status), 256) if wait_status.isdigit() else (0, 0)
    how = f"exit status {status}" if status else f"signal {signal & 127}" if signal else ""
    return f"Slurm says: {state}" + (f", {how}" if how and state == "FAILED" else "")


def _time(text: str) -> float | None:
    return float(text) if text.isdigit() else None

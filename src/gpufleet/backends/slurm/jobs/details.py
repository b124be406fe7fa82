"""What squeue does not show of a job, and what has been learned from its refused starts."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gpufleet.backends.slurm.client.cluster import SlurmCluster
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.job_details import JobDetail
from gpufleet.backends.slurm.jobs.deadlines import TRIGGER_NOTICE, stop_notice_of
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob


class JobDetails(NamedTuple):
    stop_notice: int = TRIGGER_NOTICE
    memory_is_per_cpu: bool = False
    loses_output: bool = False  # if it were requeued
    refusal: str = ""  # why Slurm would not let it be pinned


class DetailStore:
    def __init__(self, commands: Commands) -> None:
        self._stop_notice = JobDetail(commands, "scontrol write batch_script {} -", stop_notice_of)
        self._memory_is_per_cpu = JobDetail(commands, "scontrol show job {}", lambda text: " MinMemoryCPU=" in text)
        self._learned: dict[str, JobDetails] = {}

    def of(self, job: QueuedJob) -> JobDetails:
        return self._learned.get(job.name, JobDetails())._replace(
            stop_notice=self._stop_notice.of(job.row), memory_is_per_cpu=self._memory_is_per_cpu.of(job.row)
        )

    def learn(self, job: QueuedJob, **details: Any) -> None:
        self._learned[job.name] = self.of(job)._replace(**details)

    def forget(self, jobs: Iterable[str]) -> None:
        for name in jobs:
            self._learned.pop(name, None)

    def refresh(self, unended: list[QueuedJob], cluster: SlurmCluster, may_rent: bool) -> set[str]:
        """Read some more for these jobs of ours. Returns the families that it read."""
        # Such a job gets more CPUs than squeue shows while it waits, so it matters if its memory is for each CPU.
        give_more = {name for name, each in cluster.config.partitions.items() if each.cpus_per_gpu or each.exclusive}
        read = self._memory_is_per_cpu.refresh(
            row
            for job in unended
            if (row := job.row).cpus_per_gpu or row.exclusive or (give_more and _first_partition(job) in give_more)
            if row.pending and row.memory
        )
        if may_rent:
            read |= self._stop_notice.refresh(job.row for job in unended if job.admin and job.row.can_requeue)
        return read


def _first_partition(job: QueuedJob) -> str:
    return job.partitions.partition(",")[0]

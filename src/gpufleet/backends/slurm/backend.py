"""The Slurm backend. Start here.

A job arrives held: its user submits it so, or `create_held` does. `poll` takes it over, `start` pins it to the chosen
nodes and releases it, and `stop` requeues it, held again. Slurm launches it, accounts for it and enforces its limits.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpufleet.backends.base import (
    NAME_PREFIX,
    Backend,
    JobReport,
    JobSpec,
    Launch,
    NodeReport,
    Report,
    Setup,
    Submission,
)
from gpufleet.backends.errors import ForbiddenError, RefusedError, UnreachableError
from gpufleet.backends.slurm import deadlines, holds
from gpufleet.backends.slurm.allocations import AllocationReader
from gpufleet.backends.slurm.client.cluster import SlurmCluster, cluster_of, read_config, read_nodes
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.job_details import JobDetail
from gpufleet.backends.slurm.client.squeue import read_exclusions, read_queue
from gpufleet.backends.slurm.job_ids import JobIdStore, SlurmJobId
from gpufleet.backends.slurm.jobs.comments import AdminComment
from gpufleet.backends.slurm.jobs.output import check_output_can_be_saved, save_output
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob
from gpufleet.backends.slurm.reports import FINAL_PHASES, Reporter, report_forgotten
from gpufleet.backends.slurm.submission import PreparedJob, prepare_job
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.model.errors import InputError, suggest

log = logging.getLogger(__name__)

_POLLS_PER_CONFIG_READ = 10  # for partitions and topology, which seldom change
_ORPHAN_AGE = 600.0  # seconds after which a submitted copy that no service has recorded is cancelled
_NOT_PERMITTED = ("invalid account", "permission denied", "not permitted", "invalid qos")


class SlurmBackend(Backend):
    parallel = 4

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.settings, SlurmSection)
        self._settings = setup.settings
        self.interval, self.start_timeout = self._settings.interval, self._settings.patience
        self._commands = Commands(self._settings)
        self._job_ids = JobIdStore(setup.folder)
        self._allocations = AllocationReader(self._commands)
        self._reporter = Reporter(SlurmCluster(), self._allocations, setup.shadow)
        self._polls = 0
        self._refusals: set[str] = set()  # of the last poll, so that each is logged once
        self._jobs: dict[str, QueuedJob] = {}  # those of the last report, by name
        self._forgotten_by_slurm: dict[str, JobReport] = {}
        self._stop_notice = JobDetail(self._commands, "scontrol write batch_script {} -", deadlines.stop_notice_of)
        self._memory_is_per_cpu = JobDetail(
            self._commands, "scontrol show job {}", lambda text: " MinMemoryCPU=" in text
        )
        self._timed_out: dict[str, float] = {}  # by id, the end times of the jobs that this poll requeues

    @property
    def _cluster(self) -> SlurmCluster:
        return self._reporter.cluster

    def poll(self) -> Report:
        self._read_cluster()
        queue = self._read_queue()
        for _ in range(2):  # a job that is requeued in the first round is unpinned in the second
            if self.setup.shadow or not self.setup.leading() or not self._reconcile(queue):
                break
            queue = self._read_queue()
        cluster = self._cluster
        nodes = (
            NodeReport(slurm_node.node, slurm_node.closed, cluster.config.leaves.get(name, ""))
            for name, slurm_node in cluster.slurm_nodes.items()
            if name in cluster.owned_nodes
        )
        return Report(tuple(nodes), self._report_jobs(queue))

    def read(self, submission: Submission) -> JobSpec:
        return self._prepare(submission).spec

    def dry_run(self, submission: Submission) -> None:
        prepared = self._prepare(submission)
        try:
            self._commands.sbatch(prepared.batch, prepared.comment("test"), "--test-only")
        except RefusedError as refusal:
            if any(words in str(refusal).lower() for words in _NOT_PERMITTED):
                raise ForbiddenError(f"Slurm does not let {submission.user} submit this ({refusal}).") from None
            if "not available" not in str(refusal):  # Slurm also says that of nodes that are only down
                raise InputError(f"Slurm refuses this job ({refusal}).") from None

    def create_held(self, name: str, submission: Submission) -> None:
        """An sbatch that timed out can still succeed later. Only the copy whose id is recorded is ever released."""
        if self._job_ids.get(name):
            return
        try:
            prepared = self._prepare(submission)
        except InputError as error:
            raise RefusedError(str(error)) from None
        if not (copies := self._copies(name, submission.user)):
            self._must_lead()
            self._commands.sbatch(prepared.batch, prepared.comment(name))
            if not (copies := self._copies(name, submission.user)):
                raise RefusedError("sbatch succeeded, but squeue shows no job with the comment that it was given")
        self._job_ids.add(name, SlurmJobId(copies[0].row.id, copies[0].row.user))

    def start(self, launch: Launch) -> None:
        job, admin = self._managed(launch.job)
        if not job.row.held:
            return
        if not self._job_ids.get(job.name):
            self._job_ids.add(job.name, SlurmJobId(job.row.id, job.row.user))
        if not job.name.startswith(NAME_PREFIX):  # a submitted job appends
            save_output(self._commands, job.row)
        if admin.pin:  # an earlier start that has not been undone yet
            deadlines.restore_limit(self._commands, job.row, admin.pin)
        admin = holds.pinned(job.row, admin, launch)
        self._jobs[job.name] = job._replace(admin=admin)
        partition = self._cluster.partition(self._cluster.clouds[launch.cloud]) if launch.cloud else None
        holds.release(self._commands, job.row, admin, partition)

    def extend(self, job: str, deadline: float) -> None:
        queued, admin = self._managed(job)
        row = queued.row
        if admin.pin and row.can_requeue and not row.held and row.state in ("PENDING", "CONFIGURING", "RUNNING"):
            pin = deadlines.with_deadline(admin.pin, row, deadline)
            self._commands.update([row.id], AdminComment=admin._replace(pin=pin))
            deadlines.enforce(self._commands, row, pin, self._cluster.partition(row.partition))

    def check_stop(self, job: str) -> None:
        queued, admin = self._managed(job)
        row = queued.row
        if not row.pending and not row.can_requeue:
            raise RefusedError("Slurm cannot requeue it: it is interactive, or has --no-requeue")
        has_deadline = admin.pin and admin.pin.deadline  # at which it is requeued in any case
        if row.state == "RUNNING" and not has_deadline and not job.startswith(NAME_PREFIX):
            check_output_can_be_saved(self._commands, row)

    def stop(self, job: str, why: str) -> None:
        self.check_stop(job)
        holds.hold_again(self._commands, self._jobs[job].row.id)

    def cancel(self, job: str) -> None:
        if slurm_id := self._job_ids.get(job):
            ids = [] if job in self._forgotten_by_slurm else [slurm_id.id]  # the id may have been reused
        elif job in self._jobs:
            ids = [self._managed(job)[0].row.id]
        else:
            ids = [copy.row.id for copy in self._copies(job)]
        if ids:
            self._must_lead()
            self._commands.run("scancel", "--quiet", *ids)

    def set_pending_reason(self, job: str, why: str) -> None:
        queued = self._jobs.get(job)
        if queued and queued.admin and not queued.admin.pin and queued.row.held:
            admin = str(queued.admin._replace(why=why))
            if admin != queued.row.admin_comment:
                self._must_lead()
                self._commands.update([queued.row.id], AdminComment=admin)

    def forget(self, job: str) -> None:
        self._job_ids.remove(job)
        self._forgotten_by_slurm.pop(job, None)

    def _read_cluster(self) -> None:
        setup, config = self.setup, self._cluster.config
        try:
            if self._polls % _POLLS_PER_CONFIG_READ == 0:
                config = read_config(self._commands)
            slurm_nodes = read_nodes(self._commands)
        except (RefusedError, ValueError) as error:
            raise UnreachableError(f"cannot read Slurm's nodes: {error}") from None
        pools = {cloud: pool.partition for cloud, pool in setup.clouds.items()}
        for name in filter(None, [*self._settings.partitions, *pools.values()]):
            if name not in config.partitions and not self._polls:
                raise UnreachableError(f"Slurm has no partition '{name}'. {suggest(name, config.partitions)}")
        self._polls += 1
        cluster = cluster_of(config, slurm_nodes, None if setup.name in pools else self._settings.partitions, pools)
        if cluster != self._cluster:
            self._reporter = Reporter(cluster, self._allocations, setup.shadow)

    def _read_queue(self, *filters: str) -> list[QueuedJob]:
        try:
            rows = read_queue(self._commands, *filters)
        except RefusedError as refusal:
            raise UnreachableError(str(refusal)) from None
        names = self._job_ids.names()
        return [QueuedJob.of(row, names.get(SlurmJobId(row.id, row.user), "")) for row in rows]

    def _reconcile(self, queue: list[QueuedJob]) -> bool:
        """Hold every job of ours that is not starting or running. Returns whether any job needed a change."""
        corrections = list(self._corrections([job for job in queue if self._cluster.is_ours(job.partitions)]))
        refusals = set()
        for correction in corrections:
            try:
                correction()
            except RefusedError as refusal:
                refusals.add(str(refusal))
        for message in refusals - self._refusals:
            log.warning("%s: %s", self.setup.name, message)
        self._refusals = refusals
        return bool(corrections)

    def _corrections(self, ours: list[QueuedJob]) -> Iterator[Callable[[], object]]:
        commands = self._commands
        if unheld := [job.row for job in ours if job.is_held_for_us or job.needs_admin_hold]:
            yield partial(holds.take_over, commands, unheld)
        for job in ours:
            pin, partition = job.admin.pin if job.admin else None, self._cluster.partition(job.row.partition)
            if job.admin and job.has_stale_pin:
                yield partial(holds.unpin, commands, job.row, job.admin)
            elif pin and deadlines.needs_correction(job.row, pin, partition):
                yield partial(deadlines.enforce, commands, job.row, pin, partition)
            elif pin and deadlines.timed_out_early(job.row, pin):
                self._timed_out[job.row.id] = float(job.row.ended)
                yield partial(holds.requeue_timed_out, commands, job.row.id)
            elif job.submit_tag and job.name == job.submit_tag.name and job.row.state not in FINAL_PHASES:
                yield partial(holds.claim, commands, job.row, job.submit_tag.comment)
            elif job.submit_tag and job.row.held and not job.admin and self._is_orphan(job):
                yield partial(commands.run, "scancel", "--quiet", job.row.id)

    def _is_orphan(self, copy: QueuedJob) -> bool:
        assert copy.submit_tag
        return bool(self._job_ids.get(copy.submit_tag.name)) or time.time() > float(copy.row.submitted) + _ORPHAN_AGE

    def _report_jobs(self, queue: list[QueuedJob]) -> dict[str, JobReport]:
        jobs = {job.name: job for job in queue if _holds_nodes(job) or self._is_or_was_ours(job)}
        excluded = {}
        if any(self._is_managed(job) and job.row.state not in FINAL_PHASES for job in jobs.values()):
            with suppress(RefusedError):
                excluded = read_exclusions(self._commands)
        if self._cluster.clouds and not self.setup.shadow:
            ours = (job.row for job in jobs.values() if job.admin and job.row.state not in FINAL_PHASES)
            self._stop_notice.refresh(row for row in ours if row.can_requeue)
        self._memory_is_per_cpu.refresh(job.row for job in jobs.values() if self._may_get_more_cpus(job))
        reports = {name: self._report(job, excluded.get(job.row.id, "")) for name, job in jobs.items()}
        self._timed_out.clear()
        self._allocations.keep({job.row.id for job in jobs.values()})
        self._jobs = jobs
        for slurm_id, name in self._job_ids.names().items():
            if name not in jobs:
                if name not in self._forgotten_by_slurm:
                    self._forgotten_by_slurm[name] = report_forgotten(self._commands, name, slurm_id)
                reports[name] = self._forgotten_by_slurm[name]
        owned = self._cluster.owned_nodes
        for name, job in jobs.items():
            if not self._is_or_was_ours(job) and not any(task.node in owned for task in reports[name].tasks):
                del reports[name]
        return reports

    def _report(self, job: QueuedJob, excluded: str) -> JobReport:
        details = self._stop_notice.of(job.row), self._memory_is_per_cpu.of(job.row)
        report = self._reporter.report(job, self._is_managed(job), excluded, *details)
        return replace(report, ended=self._timed_out[job.row.id]) if job.row.id in self._timed_out else report

    def _may_get_more_cpus(self, job: QueuedJob) -> bool:
        """Than squeue shows while it waits. It then matters whether its memory is for each CPU or for each node."""
        row, partition = job.row, self._cluster.partition(job.partitions.partition(",")[0])
        more = row.cpus_per_gpu or partition.cpus_per_gpu or row.sharing == "NO" or partition.exclusive
        return bool(row.pending and row.memory and more) and self._is_managed(job)

    def _is_or_was_ours(self, job: QueuedJob) -> bool:
        """Whether gpufleet manages the job, or did until it was handed back."""
        if job.comment_options and self._cluster.is_ours(job.partitions):
            return True
        return bool(self._job_ids.get(job.name)) or self._is_managed(job)

    def _is_managed(self, job: QueuedJob) -> bool:
        if not self._cluster.is_ours(job.partitions):
            return False
        claimed = job.submit_tag and job.name == job.submit_tag.name
        return bool(self.setup.shadow or job.admin or claimed or (job.comment_options and job.row.held))

    def _managed(self, name: str) -> tuple[QueuedJob, AdminComment]:
        self._must_lead()
        job = self._jobs.get(name)
        if not job or not job.admin or not self._is_managed(job):
            raise RefusedError(f"Slurm has no job {name} that gpufleet has taken over")
        return job, job.admin

    def _must_lead(self) -> None:
        if not self.setup.leading():
            raise UnreachableError("this replica does not lead")

    def _copies(self, name: str, user: str = "") -> list[QueuedJob]:
        """Anyone can write a comment, so a copy counts only if it is that user's."""
        queue = self._read_queue(*[f"--user={user}"] * bool(user))
        return [job for job in queue if job.submit_tag and job.submit_tag.name == name and not _was_cancelled(job)]

    def _prepare(self, submission: Submission) -> PreparedJob:
        return prepare_job(submission, self._cluster, self._settings.accounts)


def _holds_nodes(job: QueuedJob) -> bool:
    return not job.row.pending and job.row.state not in FINAL_PHASES


def _was_cancelled(copy: QueuedJob) -> bool:
    """Whether it was cancelled before it ever ran, as an orphaned copy is."""
    return copy.row.state == "CANCELLED" and not copy.row.nodes

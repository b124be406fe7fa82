"""The Slurm backend. Start here.

A job arrives held, as its user or `create_held` submits it, or deferred by job_submit.lua. `poll` takes it over and
keeps it deferred, `start` pins it to the chosen nodes and lets it begin, and `stop` requeues it. Slurm launches it,
accounts for it and has the last word on its limits.
"""

import math
import time
from contextlib import suppress
from dataclasses import replace

from gpufleet.backends.base import (
    NAME_PREFIX,
    Backend,
    JobReport,
    JobSpec,
    Launch,
    NodeReport,
    Phase,
    Report,
    Setup,
    Submission,
)
from gpufleet.backends.errors import ForbiddenError, RefusedError, UnreachableError
from gpufleet.backends.slurm import changes
from gpufleet.backends.slurm.client.cluster import (
    Reservation,
    SlurmCluster,
    cluster_of,
    read_config,
    read_nodes,
    read_reservations,
)
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.queue import QueueCache
from gpufleet.backends.slurm.client.site import SiteReader
from gpufleet.backends.slurm.client.squeue import read_family, read_queue
from gpufleet.backends.slurm.corrections import Corrections
from gpufleet.backends.slurm.job_ids import JobIdStore, SlurmJobId
from gpufleet.backends.slurm.jobs import deadlines
from gpufleet.backends.slurm.jobs.comments import AdminComment
from gpufleet.backends.slurm.jobs.output import check_output_can_be_saved
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob
from gpufleet.backends.slurm.shares import share_for, with_sharing
from gpufleet.backends.slurm.submission import PreparedJob, prepare_job
from gpufleet.backends.slurm.tracker import JobTracker
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.model.errors import InputError, suggest
from gpufleet.translate.slurm.nodes import in_partitions

_POLLS_PER_CONFIG_READ = 10  # for partitions and topology, which seldom change
_ROUNDS = 3  # of corrections in a poll, since one can lead to another
_ABOUT_TO_CHANGE = (Phase.STARTING, Phase.STOPPING)
_NOT_PERMITTED = ("invalid account", "permission denied", "not permitted", "invalid qos", "accounting/qos policy")


class SlurmBackend(Backend):
    parallel = 4

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.settings, SlurmSection)
        self._settings = setup.settings
        self.interval, self.start_timeout = self._settings.interval, self._settings.patience
        self._commands = Commands(self._settings)
        self._job_ids = JobIdStore(setup.folder)
        self._queue, self._tracker = QueueCache(self._commands), JobTracker(self._commands, self._job_ids, setup.shadow)
        self._corrections = Corrections(
            self._commands, self._queue, self._job_ids, self._tracker.rules, self._settings.lease
        )
        self._site, self._polls = SiteReader(self._commands), 0
        self._nodes: tuple[NodeReport, ...] = ()

    @property
    def _cluster(self) -> SlurmCluster:
        return self._tracker.reporter.cluster

    def poll(self) -> Report:
        usage, reservations = self._read_cluster()
        try:
            queue = self._tracker.parse(self._queue.poll(usage))
            for _ in range(0 if self.setup.shadow else _ROUNDS):
                ours = [job for job in queue if self._cluster.is_ours(job.partitions)]
                if not self.setup.leading() or not self._corrections.run(ours, self._tracker.reporter):
                    break
                queue = self._tracker.parse(self._queue.read_touched())
        except RefusedError as refusal:
            raise UnreachableError(str(refusal)) from None
        return Report(self._nodes, self._report_jobs(queue, reservations), slurm=self._cluster.config.site)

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
        self._queue.touch(copies[0].row.id)

    def start(self, launch: Launch) -> None:
        job, admin = self._managed(launch.job)
        if job.is_starting or not job.row.pending:
            return
        if job.row.held or admin.pin:
            raise RefusedError("it is held in Slurm, or its last start has yet to be undone")
        if job.row.can_requeue and launch.deadline < math.inf and not job.name.startswith(NAME_PREFIX):
            launch = self._safe_rental(job, launch)
        share = share_for(job, launch, self._cluster, self._tracker.jobs.values())
        changes.save_earlier_output(self._commands, job)
        if not self._job_ids.get(job.name):
            self._job_ids.add(job.name, SlurmJobId(job.row.id, job.row.user))
        admin = changes.deferred(self._corrections.noted(job), self._corrections.until())
        admin = admin._replace(eligible=admin.eligible or int(job.row.submitted))
        admin = changes.pinned(job.row, admin, launch, share)
        self._tracker.jobs[job.name] = job._replace(admin=admin, row=job.row._replace(tasks_record="", eligible=""))
        partition = self._cluster.partition(self._cluster.clouds[launch.cloud] if launch.cloud else job.row.partition)
        self._tracker.rules.verdicts.note_release(job, time.time())
        try:
            changes.end_switch_wait(self._commands, job.row, launch, self._cluster.config.leaves)
            changes.release(self._commands, job.row, admin, partition, is_cloud=bool(launch.cloud))
        except RefusedError as refusal:
            if not launch.cloud and any(words in str(refusal).lower() for words in _NOT_PERMITTED):
                self._tracker.learn(job, refusal=f"its user may not choose its nodes ({refusal})")
            raise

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
        has_deadline = admin.pin and admin.pin.deadline  # its output was checked before it was rented
        if row.state == "RUNNING" and not has_deadline and not job.startswith(NAME_PREFIX):
            check_output_can_be_saved(self._commands, row)

    def stop(self, job: str, why: str) -> None:
        self.check_stop(job)
        queued = self._managed(job)[0]
        if queued.row.pending:
            with suppress(RefusedError):
                changes.take_back(self._commands, queued, self._corrections.until())
                return
        changes.requeue(self._commands, queued)

    def cancel(self, job: str) -> None:
        if slurm_id := self._job_ids.get(job):
            ids = [] if job in self._tracker.forgotten_by_slurm else [slurm_id.id]  # the id may have been reused
        elif job in self._tracker.jobs:
            ids = [self._managed(job)[0].row.id]
        else:
            ids = [copy.row.id for copy in self._copies(job)]
        if ids:
            self._must_lead()
            self._commands.run("scancel", "--quiet", *ids)
            self._queue.touch(*ids)

    def set_pending_reason(self, job: str, why: str) -> None:
        """The next poll writes it."""
        self._corrections.reasons[job], self._corrections.unwritten[job] = why, None

    def forget(self, job: str) -> None:
        self._job_ids.remove(job)
        self._tracker.forgotten_by_slurm.pop(job, None)

    def _read_cluster(self) -> tuple[dict[str, str], list[Reservation]]:
        """Returns the nodes' usage, and the coming reservations."""
        setup, config = self.setup, self._cluster.config
        try:
            if self._polls % _POLLS_PER_CONFIG_READ == 0:
                config = read_config(self._commands, self._site)
            slurm_nodes, usage = read_nodes(self._commands)
            reservations = read_reservations(self._commands, time.time())
        except (RefusedError, ValueError) as error:
            raise UnreachableError(f"cannot read Slurm's nodes: {error}") from None
        pools = {cloud: pool.partition for cloud, pool in setup.clouds.items()}
        for name in filter(None, [*self._settings.partitions, *pools.values()]):
            if name not in config.partitions and not self._polls:
                raise UnreachableError(f"Slurm has no partition '{name}'. {suggest(name, config.partitions)}")
        self._polls += 1
        cluster = cluster_of(config, slurm_nodes, None if setup.name in pools else self._settings.partitions, pools)
        cluster = replace(cluster, applies_shares=self._settings.mps_prolog)
        if cluster != self._cluster:
            self._tracker.use_cluster(cluster)
            self._nodes = node_reports(cluster)
        return usage, reservations

    def _report_jobs(self, queue: list[QueuedJob], reservations: list[Reservation]) -> dict[str, JobReport]:
        reports, jobs = self._tracker.report(queue, reservations), self._tracker.jobs
        self._queue.touch(*(jobs[name].row.id for name, report in reports.items() if report.phase in _ABOUT_TO_CHANGE))
        for name, ended in self._corrections.end_poll(jobs).items():
            reports[name] = replace(reports[name], ended=ended)
        return reports

    def _safe_rental(self, job: QueuedJob, launch: Launch) -> Launch:
        """A job that would lose its output at a deadline gets none: it rents as one with --no-requeue does."""
        if self._tracker.details.of(job).loses_output:
            return replace(launch, deadline=math.inf)
        try:
            check_output_can_be_saved(self._commands, job.row)
        except RefusedError:
            self._tracker.learn(job, loses_output=True)
            raise
        return launch

    def _managed(self, name: str) -> tuple[QueuedJob, AdminComment]:
        """The job is about to be changed, so in a long queue it is read now, and again at the next poll."""
        self._must_lead()
        if (job := self._tracker.jobs.get(name)) and self._queue.is_long:
            self._queue.touch(job.row.id)
            rows = read_family(self._commands, job.row.family)
            job = next((QueuedJob.of(row, name) for row in rows if row.id == job.row.id), None)
        if not job or not job.admin or not self._tracker.is_managed(job):
            raise RefusedError(f"Slurm has no job {name} that gpufleet has taken over")
        return job, job.admin

    def _must_lead(self) -> None:
        if not self.setup.leading():
            raise UnreachableError("this replica does not lead")

    def _copies(self, name: str, user: str = "") -> list[QueuedJob]:
        """Anyone can write a comment, so a copy counts only if it is that user's."""
        try:
            queue = map(QueuedJob.of, read_queue(self._commands, *[f"--user={user}"] * bool(user)))
        except RefusedError as refusal:
            raise UnreachableError(str(refusal)) from None
        return [job for job in queue if job.submit_tag and job.submit_tag.name == name and not _was_cancelled(job)]

    def _prepare(self, submission: Submission) -> PreparedJob:
        reporter = self._tracker.reporter  # a poll may replace it meanwhile
        return prepare_job(submission, reporter.cluster, reporter.standing, self._settings.accounts)


def node_reports(cluster: SlurmCluster) -> tuple[NodeReport, ...]:
    owned = [each for name, each in cluster.slurm_nodes.items() if name in cluster.owned_nodes]
    members = {name: partition.nodes for name, partition in cluster.config.partitions.items()}
    nodes = in_partitions((with_sharing(each.node, cluster.applies_shares) for each in owned), members)
    leaves = [cluster.config.leaves.get(node.name, "") for node in nodes]
    return tuple(
        NodeReport(replace(node, domains=cluster.config.domains.get(leaf, ())), each.closed, leaf)
        for each, node, leaf in zip(owned, nodes, leaves, strict=True)
    )


def _was_cancelled(copy: QueuedJob) -> bool:
    """Whether it was cancelled before it ever ran, as an orphaned copy is."""
    return copy.row.state == "CANCELLED" and not copy.row.nodes

"""Every change that gpufleet makes to a job in Slurm's queue.

A waiting job is deferred: it has a begin time a little ahead, which the service keeps moving on. So Slurm runs it if
the service goes away, and a hold is always someone else's, which is never released.

A change may take several commands, and the service can be killed between any two. So a job is never changed before
its AdminComment says how to change it back, and the next poll finishes or undoes what was half done.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpufleet.backends.base import NAME_PREFIX, Launch
from gpufleet.backends.errors import RefusedError
from gpufleet.backends.slurm.client.cluster import Partition
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import SqueueRow
from gpufleet.backends.slurm.jobs import deadlines
from gpufleet.backends.slurm.jobs.comments import LEFT_TO_SLURM, AdminComment, NodePin, PinnedShare
from gpufleet.backends.slurm.jobs.output import save_output
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob
from gpufleet.backends.slurm.jobs.resources import node_counts

_CREDENTIAL_GAP = 1.1  # seconds: a node refuses a job that is started again in the second in which it was stopped
_LONG_ENOUGH = 60  # seconds for a few commands


def deferred(job: QueuedJob, until: float) -> AdminComment:
    """The job's AdminComment once it has that begin time, or its user's own if that is later."""
    eligible = job.eligible(time.time())
    admin = job.admin or AdminComment(job.row.admin_comment)
    return admin._replace(eligible=eligible, until=max(int(until), eligible), offered=False)


def defer(commands: Commands, comments: Iterable[tuple[SqueueRow, AdminComment]]) -> None:
    """Give each job its comment, and the begin time in it. Every job is tried, even if one is refused."""
    alike, refusals = defaultdict(list), []
    for row, admin in comments:
        alike[admin].append(row.record)
    for admin, records in alike.items():
        try:
            commands.update(records, AdminComment=admin, StartTime=f"uts{admin.until}")
        except RefusedError as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]


def take_over(commands: Commands, jobs: Sequence[QueuedJob], until: float) -> None:
    """Defer one user's held jobs, and release them as that user, who cannot lift an administrator's hold."""
    comments = [(job.row, deferred(job, until)) for job in jobs]
    defer(commands, [(row, admin._replace(offered=True)) for row, admin in comments])
    commands.release([job.row.record for job in jobs], jobs[0].row.user)
    defer(commands, comments)


def replace_hold(commands: Commands, job: QueuedJob, until: float) -> None:
    """Defer a job that has a hold of ours."""
    defer(commands, [(job.row, deferred(job, until))])
    commands.release([job.row.record])


def pinned(row: SqueueRow, admin: AdminComment, launch: Launch, share: PinnedShare | None = None) -> AdminComment:
    least, most = node_counts(row)
    # Pinning sets a maximum node count, which cannot be removed later. So choose one that allows this placement.
    requested = admin.pin or NodePin(
        "", 0, row.partition, f"{least}-{max(most, len(launch.tasks))}", row.required_nodes
    )
    ranks = ",".join(task.node for task in launch.tasks)
    pin = requested._replace(ranks=ranks, run=int(row.restarts), share=share)
    return admin._replace(pin=deadlines.with_deadline(pin, row, launch.deadline), why="")


def release(commands: Commands, row: SqueueRow, admin: AdminComment, partition: Partition, is_cloud: bool) -> None:
    """Let the job begin on the nodes of its pin, or else in the cloud's partition, within its user's limits."""
    assert admin.pin
    changes = {"Partition": partition.name} if is_cloud else {"ReqNodeList": admin.pin.ranks}
    if not is_cloud:  # without a limit, Slurm would add nodes of its own choice if these were busy
        changes["NumNodes"] = "{0}-{0}".format(admin.pin.ranks.count(",") + 1)
    if share := admin.pin.share:
        changes["Gres"] = f"{share.gres}:{share.given}"
    if int(row.restarts):
        time.sleep(min(max(float(row.submitted) + _CREDENTIAL_GAP - time.time(), 0), _CREDENTIAL_GAP))
    defer(commands, [(row._replace(tasks_record=""), admin)])
    commands.update([row.id], row.user, **changes)
    if admin.pin.deadline:
        deadlines.enforce(commands, row, admin.pin, partition)
    commands.update([row.id], StartTime="now")


def end_switch_wait(commands: Commands, row: SqueueRow, launch: Launch, leaves: Mapping[str, str]) -> None:
    """Slurm counts the wait for `--switches` from when it first tries a job, so it would now wait all over again."""
    if 0 < int(row.switches or 0) < len({leaves.get(task.node) for task in launch.tasks}):
        commands.update([row.id], Switches=f"{row.switches}@0")


def take_back(commands: Commands, job: QueuedJob, until: float) -> None:
    """Defer a job that has been released. This is refused if it has started in the meantime."""
    defer(commands, [(job.row, deferred(job, until))])


def requeue(commands: Commands, job: QueuedJob) -> None:
    """Slurm defers a requeued job for two minutes itself. One that has ended since the last poll stays ended."""
    row, admin = job.row, job.admin
    if admin and admin.pin and admin.pin.deadline:  # it must not rent again, even if the service dies now
        pin = admin.pin._replace(deadline=int(time.time()))
        commands.update([row.id], AdminComment=admin._replace(pin=pin))
        commands.run("scontrol", "requeuehold", "Incomplete", row.id)
        return
    if not row.pending:
        save_earlier_output(commands, job)
    commands.run("scontrol", "requeue", "Incomplete", row.id)  # without that word, a finished job would run again


def requeue_timed_out(commands: Commands, job: str) -> None:
    commands.run("scontrol", "requeuehold", job)


def unpin(commands: Commands, job: QueuedJob, partition: Partition, until: float) -> None:
    """Defer a pending job, and restore the partition, nodes and time limit that it requested."""
    row, admin = job.row, deferred(job, until)
    assert admin.pin
    held_by_us = job.is_held_by_us or deadlines.held_at_deadline(row, admin.pin, partition)
    defer(commands, [(row, admin)])
    if int(row.restarts) != admin.pin.run:
        save_earlier_output(commands, job)
    if row.partition != admin.pin.partition:
        commands.update([row.id], Partition=admin.pin.partition)
    deadlines.restore_limit(commands, row, admin.pin)
    if admin.pin.ranks and (
        row.required_nodes != admin.pin.nodes or "{}-{}".format(*node_counts(row)) != admin.pin.counts
    ):
        commands.update([row.id], row.user, ReqNodeList=admin.pin.nodes, NumNodes=admin.pin.counts)
    if share := admin.pin.share:
        commands.update([row.id], Gres=f"{share.gres}:{share.asked}")
    if held_by_us:
        commands.release([row.id])
    commands.update([row.id], AdminComment=admin._replace(pin=None))


def drop_deadline(commands: Commands, row: SqueueRow, admin: AdminComment) -> None:
    """Let a rented job run to its own limit. After a hand-back nobody would release it if it were requeued."""
    if admin.pin and admin.pin.deadline:
        deadlines.restore_limit(commands, row, admin.pin)
        commands.update([row.id], AdminComment=admin._replace(pin=admin.pin._replace(deadline=0, minutes=0)))


def return_to_slurm(commands: Commands, job: QueuedJob, partition: Partition, for_good: bool = False) -> None:
    """Leave a pending job to Slurm's scheduler. The AdminComment is cleared last, so that a retry finds the job."""
    row, admin, now = job.row, job.admin, time.time()
    record = row.family if "+" in row.id else row.record  # a heterogeneous job's parts go together
    if admin and admin.pin:
        unpin(commands, job, partition, now + _LONG_ENOUGH)
    elif job.is_offered:
        commands.release([record], row.user)
    elif job.is_held_by_us:
        commands.release([record])
    others = admin.others if admin else row.admin_comment
    comment = f"{others} {LEFT_TO_SLURM}".strip() if for_good else others
    if admin:
        begin = max(job.eligible(now), int(now) + 2 * bool(int(row.restarts)))  # see _CREDENTIAL_GAP
        commands.update([record], StartTime=f"uts{begin}", AdminComment=comment)
    elif for_good:
        commands.update([record], AdminComment=comment)


def save_earlier_output(commands: Commands, job: QueuedJob) -> None:
    if not job.name.startswith(NAME_PREFIX):  # a submitted job appends
        save_output(commands, job.row)

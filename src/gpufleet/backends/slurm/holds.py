"""Every change that gpufleet makes to a job in Slurm's queue.

Each takes several commands, and the service can be killed between any two. So a job is never changed before its
AdminComment says how to change it back, and the next poll finishes or undoes what was half done.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from gpufleet.backends.base import Launch
from gpufleet.backends.errors import RefusedError
from gpufleet.backends.slurm import deadlines
from gpufleet.backends.slurm.client.cluster import Partition
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import SqueueRow
from gpufleet.backends.slurm.jobs.comments import AdminComment, NodePin
from gpufleet.backends.slurm.jobs.output import save_output
from gpufleet.backends.slurm.jobs.resources import node_counts

_CREDENTIAL_GAP = 1.1  # seconds: a node refuses a job that is started again in the second in which it was stopped


def take_over(commands: Commands, rows: Iterable[SqueueRow]) -> None:
    """A priority of 0 that an operator sets is a hold that the job's owner cannot release."""
    alike = defaultdict(list)
    for row in rows:
        alike[str(AdminComment.of(row.admin_comment) or AdminComment(row.admin_comment))].append(row.id)
    for admin, jobs in alike.items():
        commands.update(jobs, AdminComment=admin, Priority=0)


def claim(commands: Commands, row: SqueueRow, comment: str) -> None:
    """Take over a job that we have just submitted."""
    commands.update([row.id], Comment=comment, AdminComment=AdminComment(row.admin_comment), Priority=0)


def pinned(row: SqueueRow, admin: AdminComment, launch: Launch) -> AdminComment:
    least, most = node_counts(row)
    # Pinning sets a maximum node count, which cannot be removed later. So choose one that allows this placement.
    requested = admin.pin or NodePin(
        "", 0, row.partition, f"{least}-{max(most, len(launch.tasks))}", row.required_nodes
    )
    ranks = ",".join(task.node for task in launch.tasks)
    pin = requested._replace(ranks=ranks, run=int(row.restarts))
    return AdminComment(admin.others, deadlines.with_deadline(pin, row, launch.deadline))


def release(commands: Commands, row: SqueueRow, admin: AdminComment, cloud_partition: Partition | None) -> None:
    """Release the job onto the nodes of its pin, or else into the cloud's partition."""
    assert admin.pin
    changes = {"Partition": cloud_partition.name} if cloud_partition else {"ReqNodeList": admin.pin.ranks}
    if not cloud_partition:  # without a limit, Slurm would add nodes of its own choice if these were busy
        changes["NumNodes"] = "{0}-{0}".format(admin.pin.ranks.count(",") + 1)
    if int(row.restarts):  # Slurm would keep a requeued job waiting for two minutes
        changes["StartTime"] = "now"
        time.sleep(min(max(float(row.submitted) + _CREDENTIAL_GAP - time.time(), 0), _CREDENTIAL_GAP))
    commands.update([row.id], AdminComment=admin)
    commands.update([row.id], **changes)
    if cloud_partition and admin.pin.deadline:
        deadlines.enforce(commands, row, admin.pin, cloud_partition)
    commands.run("scontrol", "release", row.id)


def hold_again(commands: Commands, job: str) -> None:
    """Requeue and hold a job that is pending or running. One that has ended since the last poll stays ended."""
    with suppress(RefusedError):
        commands.run("scontrol", "hold", job)
    commands.run("scontrol", "requeuehold", "Incomplete", job)  # without that word, a finished job would run again
    with suppress(RefusedError):  # requeuehold leaves a hold that the owner could release
        commands.run("scontrol", "hold", job)


def requeue_timed_out(commands: Commands, job: str) -> None:
    commands.run("scontrol", "requeuehold", job)
    commands.run("scontrol", "hold", job)


def unpin(commands: Commands, row: SqueueRow, admin: AdminComment) -> None:
    """Hold a pending job, and restore the partition, nodes and time limit that it requested."""
    assert admin.pin
    commands.update([row.id], Priority=0)
    if row.partition != admin.pin.partition:
        commands.update([row.id], Partition=admin.pin.partition)
    deadlines.restore_limit(commands, row, admin.pin)
    if admin.pin.ranks:
        commands.update([row.id], ReqNodeList=admin.pin.nodes, NumNodes=admin.pin.counts)
    commands.update([row.id], AdminComment=admin._replace(pin=None))


def drop_deadline(commands: Commands, row: SqueueRow, admin: AdminComment) -> None:
    """Let a rented job run to its own limit. After a hand-back nobody would release it if it were requeued."""
    if admin.pin and admin.pin.deadline:
        deadlines.restore_limit(commands, row, admin.pin)
        commands.update([row.id], AdminComment=admin._replace(pin=admin.pin._replace(deadline=0, minutes=0)))


def return_to_slurm(commands: Commands, row: SqueueRow, admin: AdminComment | None) -> None:
    """Leave a pending job to Slurm's scheduler. The AdminComment is cleared last, so that a retry finds the job."""
    if admin and admin.pin:
        unpin(commands, row, admin)
    if int(row.restarts):
        save_output(commands, row)
        commands.update([row.id], StartTime="now+2")
    commands.run("scontrol", "release", row.id)
    if admin:
        commands.update([row.id], AdminComment=admin.others)

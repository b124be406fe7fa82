"""Gives waiting jobs back to Slurm's own scheduler. It needs only the queue, not the service or its state."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.slurm import changes
from gpufleet.backends.slurm.client.cluster import SlurmCluster, read_config
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import SqueueRow, read_queue
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob
from gpufleet.formats.backends.live_fleet import BackendConfig
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet import read_live_fleet
from gpufleet.model.errors import InputError, suggest


@dataclass
class HandedBack:
    """Slurm's job ids. Those `running` go on, to their own limits. `problems` says what is still held, and why."""

    released: list[str] = field(default_factory=list)
    running: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def hand_back(fleet: PathLike | None = None, *, cluster: str = "", dry_run: bool = False) -> dict[str, HandedBack]:
    """Give every waiting job of gpufleet's to Slurm, as its user submitted it. It can be repeated.

    This is done in each Slurm cluster of the fleet file, or with none, in the one that this host belongs to.
    """
    backends = {"slurm": BackendConfig(SlurmSection())} if fleet is None else read_live_fleet(fleet).backends
    slurms = {name: config.settings for name, config in backends.items() if isinstance(config.settings, SlurmSection)}
    if not slurms:
        raise InputError(f"{fleet}: no cluster has a backend of the kind slurm, so there is nothing to hand back.")
    if cluster and cluster not in slurms:
        raise InputError(f"There is no Slurm cluster named '{cluster}'. {suggest(cluster, slurms)}")
    return {name: _from_cluster(each, dry_run) for name, each in slurms.items() if cluster in ("", name)}


def _from_cluster(settings: SlurmSection, dry_run: bool) -> HandedBack:
    result = HandedBack()
    try:
        commands = Commands(settings)
        cluster, records = SlurmCluster(read_config(commands)), defaultdict(list)
        for row in read_queue(commands):
            records[row.record].append(row)
        for rows in records.values():
            _hand_back(commands, cluster, rows, result, dry_run)
    except (RefusedError, UnreachableError) as error:
        result.problems.append(f"Slurm does not answer ({error}). Try again when it does.")
    except InputError as error:  # the other clusters' jobs must not wait for this one's settings
        result.problems.append(str(error))
    return result


def _hand_back(
    commands: Commands, cluster: SlurmCluster, rows: list[SqueueRow], result: HandedBack, dry_run: bool
) -> None:
    """The rows are of one record: a job, or the tasks of an array that share one."""
    row, job = rows[0], QueuedJob.of(rows[0])

    def attempt(change: Callable[[], None], done: list[str], problem: str) -> None:
        try:
            if not dry_run:
                change()
            done += (each.id for each in rows)
        except RefusedError as refusal:
            result.problems.append(f"Job {row.record} {problem} ({refusal}).")

    if job.is_offered or (job.admin and row.pending):
        change = partial(changes.return_to_slurm, commands, job, cluster.partition(row.partition))
        attempt(change, result.released, "is still gpufleet's")
    elif job.admin and job.admin.pin and row.state == "COMPLETING" and int(row.restarts) != job.admin.pin.run:
        result.problems.append(f"Job {row.id} is still stopping, and will then wait. Try again in a minute.")
    elif job.admin and row.state in ("RUNNING", "CONFIGURING", "SUSPENDED"):
        attempt(
            partial(changes.drop_deadline, commands, row, job.admin),
            result.running,
            "still has the deadline of its rental",
        )
    elif job.submit_tag and row.held:
        result.problems.append(
            f"Job {row.id} was half delivered. The service will run it once; or else use `scontrol release {row.id}`, "
            "and cancel the job in the service before that sends it again."
        )

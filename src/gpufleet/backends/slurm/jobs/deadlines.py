"""Deadlines of rented jobs, which Slurm enforces while the service is down.

The job's end time is set to just before its deadline. Slurm would fail it there, so a trigger has slurmctld requeue
it a little earlier. A trigger follows the end time when that is extended. If the trigger does not run, the job times
out, and the next poll requeues it. A job that cannot be requeued is paid for up to its own limit.
"""

import logging
import math
import re
import time
from contextlib import suppress

from gpufleet.backends.errors import RefusedError
from gpufleet.backends.slurm.client.cluster import LIMIT_CHECK_INTERVAL, Partition
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import SqueueRow
from gpufleet.backends.slurm.jobs.comments import NodePin
from gpufleet.model.units import MINUTE
from gpufleet.translate.slurm.values import parse_duration, time_limit

log = logging.getLogger(__name__)

TRIGGER_NOTICE = 20  # seconds before the end time; slurmctld checks triggers every 15
_TRIGGER_NAME = "gpufleet-deadline"
_SIGNAL = re.compile(r"(?m)^#SBATCH\s(?:[^#\n]*\s)?--signal[= ]\s*[\"']?[\w:]+(?:@(\d{1,5}))?")
_DEFAULT_SIGNAL_NOTICE = 60


def stop_notice_of(script: str) -> int:
    """How many seconds before its end time a job is first signalled: by our trigger, or by its own `--signal`."""
    notices = _SIGNAL.findall(script)
    return int(notices[-1] or _DEFAULT_SIGNAL_NOTICE) + LIMIT_CHECK_INTERVAL if notices else TRIGGER_NOTICE


def with_deadline(pin: NodePin, row: SqueueRow, deadline: float) -> NodePin:
    """The pin also records the job's own time limit, so that it can be restored."""
    if deadline == math.inf or not row.can_requeue:
        return pin._replace(deadline=0, minutes=0)
    return pin._replace(deadline=math.floor(deadline), minutes=math.ceil((own_limit(row, pin) or 0) / MINUTE))


def own_limit(row: SqueueRow, pin: NodePin | None) -> float | None:
    """The seconds that its user asked for."""
    if pin and pin.deadline:
        return pin.minutes * MINUTE or None
    return time_limit(parse_duration(row.time_limit))


def enforce(commands: Commands, row: SqueueRow, pin: NodePin, partition: Partition) -> None:
    """Have Slurm end the job by its deadline, or at its own limit if that is sooner."""
    running = row.state == "RUNNING"
    seconds = pin.deadline - partition.overrun - (float(row.started) if running else time.time())
    if not running:  # the limit counts from when its nodes have booted, and is corrected once they have
        seconds -= min(partition.boot_time, seconds / 2)
    if (own := _enforced_limit(pin, partition)) <= seconds:
        _clear_trigger(commands, row)
    else:
        _set_trigger(commands, row)
    seconds = min(own, seconds)
    if not running or parse_duration(row.time_limit) is None:
        commands.update([row.id], TimeLimit=max(int(seconds // MINUTE) + running, 1))
    if running and (end := float(row.started) + seconds) > time.time() + 1:
        commands.update([row.id], EndTime=f"uts{end:.0f}")


def needs_correction(row: SqueueRow, pin: NodePin, partition: Partition) -> bool:
    if not pin.deadline or row.state != "RUNNING":
        return False
    end = min(float(row.started) + _enforced_limit(pin, partition), pin.deadline - partition.overrun)
    return end > time.time() + 1 and row.ended != f"{end:.0f}"


def timed_out_early(row: SqueueRow, pin: NodePin) -> bool:
    """Whether the job timed out at our deadline, before its own limit."""
    if not pin.deadline or row.state != "TIMEOUT":
        return False
    return not pin.minutes or float(row.ended) < float(row.started) + pin.minutes * MINUTE


def held_at_deadline(row: SqueueRow, pin: NodePin, partition: Partition) -> bool:
    """Whether the job's hold is the one that came with its deadline, and not an administrator's."""
    if not pin.deadline or not row.held or row.reason != "job requeued in held state":
        return False
    return float(row.submitted) >= pin.deadline - partition.overrun - TRIGGER_NOTICE - 1  # a requeue sets that anew


def restore_limit(commands: Commands, row: SqueueRow, pin: NodePin) -> None:
    """Give the job its own limit back."""
    if pin.deadline:
        _clear_trigger(commands, row)
        commands.update([row.id], TimeLimit=pin.minutes or "UNLIMITED")


def _enforced_limit(pin: NodePin, partition: Partition) -> float:
    return pin.minutes * MINUTE if pin.minutes and partition.enforces_limits else math.inf


def _set_trigger(commands: Commands, row: SqueueRow) -> None:
    # The controller splits the program at spaces, and appends an id that for an array's last task names all its tasks.
    scontrol = commands.path_of("scontrol")
    script = f"{scontrol} requeuehold Incomplete {row.id};{scontrol} hold {row.id}".replace(" ", "${IFS}")
    try:
        number = _number_of(commands, row)
        if not _triggers(commands, number):
            program = f"--program=/bin/sh -c {script} {_TRIGGER_NAME}"
            commands.run("strigger", "--set", f"--jobid={number}", "--time", f"--offset=-{TRIGGER_NOTICE}", program)
    except RefusedError as refusal:  # only root and SlurmUser may set triggers
        log.warning("job %s will time out at its deadline, and be requeued afterwards: %s", row.id, refusal)


def _clear_trigger(commands: Commands, row: SqueueRow) -> None:
    with suppress(RefusedError):  # it has just run, or none could be set
        for trigger in _triggers(commands, _number_of(commands, row)):
            commands.run("strigger", "--clear", f"--id={trigger}")


def _triggers(commands: Commands, number: str) -> list[str]:
    lines = commands.run("strigger", "--get", "--noheader", f"--jobid={number}").splitlines()
    return [line.split()[0] for line in lines if _TRIGGER_NAME in line]


def _number_of(commands: Commands, row: SqueueRow) -> str:
    """A task of an array gets an id of its own when it is first changed."""
    if row.id.isdigit():
        return row.id
    return commands.run("squeue", "--noheader", "--states=all", f"--jobs={row.id}", "--Format=JobID:0").strip()

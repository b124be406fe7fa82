"""Keeps a requeued job's earlier output, which Slurm empties at the next start unless the job appends.

Slurm neither shows nor changes a job's `--open-mode`, and cannot change its StdErr. So the files are copied.
"""

import logging
import re

from gpufleet.backends.errors import ForbiddenError, RefusedError
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import SqueueRow

log = logging.getLogger(__name__)

_CHECK = 'for f; do [ -r "$f" ] && [ -w "${f%/*}/" ] || exit 1; done'
# The name of its node, %N, is not known until it runs.
_CHECK_FOLDER = 'for f; do case $f in *%* | *"(null)"*) exit 1; esac; [ -w "${f%/*}/" ] || exit 1; done'
# A file that is too large to copy quickly, or for which there is no room, is renamed.
_SAVE = """run=$1; shift; for f; do
    [ -f "$f" ] && [ -s "$f" ] || continue
    [ "$(stat -Lc '%s %y' -- "$f")" != "$(stat -c '%s %y' -- "$f.$run" 2>/dev/null)" ] || continue
    timeout 10 cp -p -- "$f" "$f.$run" || mv -f -- "$f" "$f.$run" || exit
done"""


def check_output_can_be_saved(commands: Commands, row: SqueueRow) -> None:
    """A job that has yet to run has no files, so only their names and folders are checked."""
    if files := _files_at_risk(commands, row):
        try:
            commands.shell_as(row.user, _CHECK_FOLDER if row.pending else _CHECK, *files)
        except (ForbiddenError, RefusedError):
            raise RefusedError(
                "a requeue would empty its output, of which the service cannot save a copy. "
                "Put `#SBATCH --open-mode=append` in its script"
            ) from None


def save_output(commands: Commands, row: SqueueRow) -> None:
    """FILE is copied to FILE.run1, and so on: before a requeue, in case the service dies, and again if it has grown."""
    run = int(row.restarts) + (not row.pending)
    if run and (files := _files_at_risk(commands, row)):
        try:
            commands.shell_as(row.user, _SAVE, f"run{run}", *files)
        except (ForbiddenError, RefusedError) as error:  # it must run again even so
            log.warning("the earlier output of job %s cannot be saved: %s", row.id, error)


def _files_at_risk(commands: Commands, row: SqueueRow) -> set[str]:
    if re.search(r"(?m)^JobFileAppend *= *(1|[Yy]es)", commands.run("scontrol", "show", "config")):
        return set()
    if re.search(r"(?m)^#SBATCH\s[^#\n]*--open-mode", commands.run("scontrol", "write", "batch_script", row.id, "-")):
        return set()
    files = re.findall(r"(?m)^ +Std(?:Out|Err)=(/.*)$", commands.run("scontrol", "show", "job", row.id))
    return set(files) - {"/dev/null"}

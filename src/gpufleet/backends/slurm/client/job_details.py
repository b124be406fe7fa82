"""What Slurm shows of a job only when it is asked about that one job."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from gpufleet.backends.errors import RefusedError
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import SqueueRow

T = TypeVar("T")

_READS_PER_POLL = 32  # each takes a command, and a long queue must not delay a poll


class JobDetail(Generic[T]):
    """One fact about each job or array, parsed from a command in which `{}` stands for its id.

    Until it has been read, it is what `parse` makes of no text.
    """

    def __init__(self, commands: Commands, command: str, parse: Callable[[str], T]) -> None:
        self._commands, self._command, self._parse = commands, command, parse
        self._known: dict[str, T] = {}
        self._default = parse("")

    def __contains__(self, job: str) -> bool:
        return job in self._known

    def of(self, row: SqueueRow) -> T:
        return self._known.get(row.family, self._default)

    def refresh(self, rows: Iterable[SqueueRow], again: Iterable[str] = ()) -> set[str]:
        """Read it for the jobs that are new or to be read `again`, and return their ids. Forget jobs not given."""
        jobs = dict.fromkeys(row.family for row in rows)
        self._known = {job: value for job, value in self._known.items() if job in jobs}
        new = [*(job for job in jobs if job not in self._known), *again][:_READS_PER_POLL]
        for job in new:
            text = ""
            with suppress(RefusedError):
                text = self._commands.run(*self._command.format(job).split())
            self._known[job] = self._parse(text)
        return set(new)

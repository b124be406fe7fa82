"""One run of a command, as a folder that outlives the service.

A supervisor process stays with each run and holds the folder's named pipe open. The pipe has a reader exactly as long
as the supervisor lives, so it shows whether the run is alive, and carries the request to stop. No process id is ever
stored, so none can be mistaken for a later process that has the same one.
"""

import errno
import math
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import psutil

from gpufleet.backends import durable

RUN_ID = "GPUFLEET_RUN_MARK"
"""A variable with a random value that all of a run's processes inherit."""
_SUPERVISOR = "gpufleet.backends.local.supervisor"


class Outcome(StrEnum):
    EXITED = "exited"  # by itself
    STOPPED = "stopped"  # after our signal, whatever its exit code
    TIMED_OUT = "timed-out"
    LOST = "lost"  # the supervisor was ended by someone else, or the machine restarted


@dataclass(frozen=True)
class RunSpec:
    """All that a supervisor needs. With no `account` the command runs as the service does."""

    argv: list[str]
    cwd: str
    env: dict[str, str]
    account: str | None
    signal: int
    grace: float
    time_limit: float | None
    log_limit: int
    cards: list[str]  # the ids of its GPUs
    cu_groups: list[int]
    share: int = 0  # thousandths of each GPU; 0 in the records of runs that always had what they asked for
    mps: str = ""  # the folder of its MPS daemon


@dataclass(frozen=True)
class Ending:
    """`code` is the exit status, or 128 and the number of the signal that killed the command, as in a shell."""

    outcome: Outcome
    code: int | None
    started: float
    time: float
    lost_bytes: int = 0  # of its last output, for which the disk had no room


class Run:
    """The folder `JOB/NUMBER`. All of a job's runs write to the one log in `JOB`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pipe = folder / "control"
        self._deadline = folder / "deadline.json"
        self._started, self._ended = folder / "started.json", folder / "ended.json"

    # What the service does

    def start(self, spec: RunSpec, deadline: float = math.inf) -> None:
        """Start the command unless that has been done, by this process or by one that has died since."""
        if self.begun():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        durable.write(self.folder / "order.json", asdict(spec))
        self.set_deadline(deadline)
        with suppress(FileExistsError):
            os.mkfifo(self._pipe, 0o600)
        # Opened here and handed over, so that there is no moment at which a supervisor exists but cannot be seen.
        pipe = os.open(self._pipe, os.O_RDWR)
        try:
            with (self.folder / "supervisor.log").open("ab") as errors:
                supervisor = [sys.executable, "-P", "-m", _SUPERVISOR, str(self.folder.absolute())]
                subprocess.run(supervisor, stdin=pipe, stdout=errors, stderr=errors, start_new_session=True, check=True)
        finally:
            os.close(pipe)

    def set_deadline(self, time: float) -> None:
        """The supervisor stops the command in time for it to be gone by then."""
        if time < math.inf:
            durable.write(self._deadline, {"time": time})
        else:
            self._deadline.unlink(missing_ok=True)

    def alive(self) -> bool:
        return self._send(b"")

    def stop(self) -> None:
        """Send the signal, and kill the command if it outlasts its grace time. Asking again changes nothing."""
        self._send(b"s")

    def begun(self) -> bool:
        return self.alive() or self._started.exists()

    def ending(self) -> Ending | None:
        """None while any of the run's processes may be left, and for a run that never began."""
        if self.alive() or (started := self.started_at()) is None:
            return None
        if ended := durable.read(self._ended):
            return Ending(**ended | {"outcome": Outcome(ended["outcome"])})
        if _kill_leftovers(self.spec.env[RUN_ID]):
            return None
        return self.record(Ending(Outcome.LOST, None, started, max(started, self._started.stat().st_mtime)))

    def started_at(self) -> float | None:
        started = durable.read(self._started)
        return float(started["time"]) if started else None

    @cached_property
    def spec(self) -> RunSpec:
        """Only for a run that has begun."""
        return RunSpec(**durable.read(self.folder / "order.json"))

    # What the supervisor does

    def begin(self, time: float) -> None:
        durable.reserve(self._ended)
        durable.write(self._started, {"time": time})

    def deadline(self) -> float:
        found = durable.read(self._deadline)
        return float(found["time"]) if found else math.inf

    def heartbeat(self) -> None:
        """Record that the run is alive, which gives a lost run its end time."""
        with suppress(OSError):
            os.utime(self._started)

    def record(self, ending: Ending) -> Ending:
        durable.write(self._ended, asdict(ending))
        return ending

    def _send(self, message: bytes) -> bool:
        """Returns whether a supervisor was there to read it."""
        try:
            pipe = os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return False
            raise
        with suppress(BrokenPipeError, BlockingIOError):
            os.write(pipe, message)
        os.close(pipe)
        return True


def detached_supervisors(state: Path) -> list[int]:
    """The processes that keep runs whose folders, under `state`, were deleted or replaced by copies."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            # A supervisor outlives an upgrade, so its module may have had another name.
            is_supervisor = words[-3:-2] == ["-m"] and words[-2].startswith("gpufleet.")
            if is_supervisor and process.uids().effective == os.geteuid():
                run = Run(Path(words[-1]).resolve())
                # Its command line is read again, since it may just have ended.
                if run.folder.parent.parent.parent == state.resolve() and not run.alive() and process.cmdline():
                    found.append(process.pid)
    return found


def _kill_leftovers(run_id: str) -> bool:
    """Kill what a dead supervisor left behind, and say whether there was anything."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(RUN_ID) == run_id:
                found = True
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.Error):
                        each.kill()
    return found

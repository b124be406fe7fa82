"""The process that stays with one run: it starts the command, keeps its log, stops it, and records how it ended.

It is no child of the service, which may therefore be killed or upgraded under a running job.
"""

import ctypes
import math
import os
import pwd
import re
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from gpufleet.backends.local.logs import LogWriter
from gpufleet.backends.local.nvidia.mps import MpsDaemon, MpsError
from gpufleet.backends.local.run import Ending, Outcome, Run, RunSpec

_CONTROL = 0  # the run's named pipe is our standard input
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_HEARTBEAT = 30.0
_CHUNK = 2**16


class Supervisor:
    def __init__(self, run: Run) -> None:
        self.run, self.spec = run, run.spec
        self.log = LogWriter(run.folder.parent, self.spec.log_limit)
        self.outcome = Outcome.EXITED
        self.code: int | None = None
        self.check_lease_at = 0.0
        self.deadline = time.monotonic() + (math.inf if self.spec.time_limit is None else self.spec.time_limit)

    def supervise(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # what the command leaves in the background becomes our child
        signals = _signal_pipe()
        self.output, theirs = os.pipe()
        self.run.begin(started := time.time())
        signal.pthread_sigmask(
            signal.SIG_SETMASK, signal.valid_signals()
        )  # until the child has reset our signal handlers
        self.command = os.fork()
        if not self.command:
            _exec_command(self.spec, theirs)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # `theirs` stays open here, so that a command that closes its output does not make ours always readable.
        while self._reap() and not self._is_over():
            until_check = self._check_lease()
            timeout = min(until_check, max(0.0, self.deadline - time.monotonic()))
            ready = select.select([self.output, _CONTROL, signals], [], [], timeout)[0]
            self.run.heartbeat()
            if self.output in ready:
                self.log.write(os.read(self.output, _CHUNK))
            if _CONTROL in ready and os.read(_CONTROL, _CHUNK):
                self._stop(Outcome.STOPPED)
            if signals in ready and signal.SIGTERM in os.read(signals, _CHUNK):  # the machine is shutting down
                self._stop(Outcome.LOST)
            if time.monotonic() >= self.deadline:
                if self.outcome is not Outcome.EXITED:
                    self._note(f"killed, {self.spec.grace:g} s after the signal")
                    break
                self._stop(Outcome.TIMED_OUT)
        self._kill_remaining()
        self.log.write(b"")  # reports lost output, if there is room again
        self._record(Ending(self.outcome, self.code, started, time.time(), self.log.lost))

    def _check_lease(self) -> float:
        """Stop the command if its lease has not been extended. Returns the seconds until the next look."""
        if (now := time.time()) >= self.check_lease_at:
            if (stop_at := self.run.deadline() - self.spec.grace) <= now:
                self._stop(Outcome.STOPPED)
                stop_at = math.inf
            self.check_lease_at = min(stop_at, now + _HEARTBEAT)
        return min(self.check_lease_at - now, _HEARTBEAT)

    def _record(self, ending: Ending) -> None:
        """Space was set aside for this, but a copy-on-write file system needs more: then wait for room."""
        while self.run.folder.exists():
            with suppress(OSError):
                self.run.record(ending)
                return
            time.sleep(1)

    def _is_over(self) -> bool:
        """After the signal all processes get the grace time: a shell dies at once while its child saves its work."""
        return self.code is not None and self.outcome is Outcome.EXITED

    def _reap(self) -> bool:
        """Collect the children that have exited, and say whether any is left."""
        try:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == self.command and self.code is None:
                    code = os.waitstatus_to_exitcode(exited[1])
                    self.code = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def _stop(self, outcome: Outcome) -> None:
        self._reap()
        if self.outcome is not Outcome.EXITED or self.code is not None:
            return
        self.outcome, self.deadline = outcome, time.monotonic() + self.spec.grace
        why = "the time limit is up" if outcome is Outcome.TIMED_OUT else "stopping"
        self._note(f"{why}: {signal.Signals(self.spec.signal).name}, and {self.spec.grace:g} s to exit")
        self._end_gpu_work(self.spec.signal)
        _signal_descendants(self.spec.signal)

    def _kill_remaining(self) -> None:
        """The GPUs are free only when no process of the run is left."""
        self._end_gpu_work(signal.SIGKILL)
        while self._reap():
            _signal_descendants(signal.SIGKILL)
            time.sleep(0.02)
        os.set_blocking(self.output, False)
        with suppress(BlockingIOError):
            while True:
                self.log.write(os.read(self.output, _CHUNK))

    def _end_gpu_work(self, number: int) -> None:
        """Of the processes that this signal will kill, so that they do not break MPS for the GPU's other jobs."""
        if self.spec.mps and (pids := [pid for pid in _descendants() if _is_killed_by(pid, number)]):
            try:
                MpsDaemon(Path(self.spec.mps), self.spec.account).end_clients(pids)
            except MpsError as error:
                self._note(f"its work on the GPU could not be ended: {error}")

    def _note(self, text: str) -> None:
        self.log.write(f"\n[gpufleet: {text}]\n".encode())


def _exec_command(spec: RunSpec, output: int) -> NoReturn:
    """Turn this process into the command. Its folder and program are looked up with its own account's rights."""
    step = f"switch to the account {spec.account}"
    try:
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.setsid()
        os.umask(0o022)
        if spec.account is not None:
            account = pwd.getpwnam(spec.account)
            os.fchown(output, account.pw_uid, account.pw_gid)  # or it could not open /dev/stdout
            os.initgroups(account.pw_name, account.pw_gid)
            os.setgid(account.pw_gid)
            os.setuid(account.pw_uid)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # after the switch, which clears it
        step = f"enter {spec.cwd}"
        os.chdir(spec.cwd)
        step = f"run {spec.argv[0]}"
        os.execvpe(spec.argv[0], spec.argv, spec.env)
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) else error
        os.write(2, f"[gpufleet: cannot {step}: {reason}]\n".encode(errors="replace"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
    finally:
        os._exit(126)


def _signal_pipe() -> int:
    """A pipe that yields the number of each signal that matters to us."""
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    signal.set_wakeup_fd(theirs, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    return ours


def _descendants() -> list[int]:
    return [process.pid for process in psutil.Process().children(recursive=True)]


def _is_killed_by(pid: int, number: int) -> bool:
    """One that handles the signal still needs the GPU, to save its work."""
    with suppress(OSError):
        masks = re.findall(rb"(?m)^Sig(?:Cgt|Ign):\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
        return not any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return False


def _signal_descendants(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    supervisor = Supervisor(Run(Path(sys.argv[1])))
    if not os.fork():
        os.chdir("/")
        supervisor.supervise()

"""Runs Slurm's commands, with a timeout, and never through a shell that could interpret their arguments."""

import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from gpufleet.backends.errors import ForbiddenError, RefusedError, UnreachableError
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.model.errors import InputError

_NO_ANSWER = re.compile(
    r"unable to contact slurm|socket timed out|zero bytes were transmitted|connection (refused|reset|failure)"
    r"|authentication (error|credential)|munge|standby mode|temporarily un|receive failure|configuration source"
    r"|unexpected message",
    re.IGNORECASE,
)
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")
_JOBS_IN_A_COMMAND = 200

# The job's user enters the folder: root may have access where the user has none, and on NFS the reverse.
_IN_FOLDER = ("/bin/sh", "-c", 'cd -- "$1" 2>/dev/null; shift; exec "$@"', "sh")


class SbatchCall(NamedTuple):
    """`options` go on the command line, where they override the script's own."""

    user: pwd.struct_passwd
    folder: str
    options: Sequence[str]
    script: str
    arguments: Sequence[str]
    env: Mapping[str, str]


class Commands:
    """Each call raises `RefusedError` if Slurm refuses it, and `UnreachableError` if Slurm does not answer."""

    def __init__(self, settings: SlurmSection) -> None:
        self._timeout = settings.timeout
        # Few variables are passed on: SQUEUE_STATES would change the output, and jobs would inherit our secrets.
        self._env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        if settings.bin:
            self._env["PATH"] = f"{settings.bin}{os.pathsep}{self._env.get('PATH', os.defpath)}"
        if settings.conf:
            if not settings.conf.is_file():
                raise InputError(f"{settings.conf}: there is no such file. Correct the backend's `conf`.")
            self._env["SLURM_CONF"] = str(settings.conf)
        for program in ("squeue", "scontrol", "sbatch", "scancel", "strigger"):
            if not shutil.which(program, path=self._env.get("PATH")):
                raise InputError(f"Slurm's {program} is not on PATH. Install it, or give its folder as `bin`.")

    def run(self, *command: str) -> str:
        return self._run(command[0], command, env=self._env | {"SLURM_TIME_FORMAT": "%s"}, stdin=subprocess.DEVNULL)

    @cached_property
    def squeue_fields(self) -> frozenset[str]:
        """None in Slurm 22.05, which cannot list them."""
        with suppress(RefusedError):
            return frozenset(self.run("squeue", "--helpFormat").split())
        return frozenset()

    def path_of(self, program: str) -> str:
        return str(Path(shutil.which(program, path=self._env.get("PATH")) or program).absolute())

    def update(self, jobs: Sequence[str], as_user: str = "", **values: object) -> None:
        """Every job is tried, even if one is refused.

        Slurm exempts what an administrator sets from the job's limits. `as_user` has only that user's rights.
        """
        refusals, remaining = [], iter(jobs)
        scontrol = ["scontrol", f"--uid={as_user}"] if as_user else ["scontrol"]
        while some := ",".join(islice(remaining, _JOBS_IN_A_COMMAND)):
            try:
                self.run(*scontrol, "update", f"JobId={some}", *(f"{key}={value}" for key, value in values.items()))
            except RefusedError as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]

    def release(self, jobs: Sequence[str], as_user: str = "") -> None:
        """A user cannot lift an administrator's hold. Only root can release as one: `--uid` is for updates alone."""
        identity = {}
        with suppress(ForbiddenError):
            identity = _identity_of(unix_user(as_user))
        self._run("scontrol", ("scontrol", "release", ",".join(jobs)), env=self._env, cwd="/", **identity)

    def sbatch(self, batch: SbatchCall, *more: str) -> None:
        """Submit as the job's user, so that Slurm's own permissions apply."""
        user = batch.user
        env = self._env | {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name, "SHELL": user.pw_shell}
        # The job's variables go in a file, so that they do not act on sbatch itself.
        variables = "".join(f"{name}={value}\0" for name, value in {**env, **batch.env}.items())
        with _nameless_file(batch.script, user) as script, _nameless_file(variables, user) as exports:
            options = (*batch.options, *more, f"--export-file={exports.fileno()}")
            command = (*_IN_FOLDER, batch.folder, "sbatch", *options, "/dev/stdin", *batch.arguments)
            files = {"stdin": script, "pass_fds": [exports.fileno()]}
            self._run("sbatch", command, env=env, cwd="/", umask=0o022, **files, **_identity_of(user))

    def shell_as(self, user: str, script: str, *arguments: str) -> None:
        """Run a fixed script of ours with only that user's rights."""
        how = {"env": {"PATH": os.defpath}, "cwd": "/", "stdin": subprocess.DEVNULL, **_identity_of(unix_user(user))}
        self._run("sh", ("/bin/sh", "-c", script, "sh", *arguments), **how)

    def _run(self, program: str, command: Sequence[str], **how: Any) -> str:
        try:
            done = subprocess.run(command, capture_output=True, timeout=self._timeout, start_new_session=True, **how)
        except subprocess.TimeoutExpired:
            raise UnreachableError(f"{program} had no answer in {self._timeout:g} s") from None
        except OSError as error:
            raise UnreachableError(f"cannot run {program} ({error.strerror})") from None
        if not done.returncode:
            return str(done.stdout, errors="replace")
        lines = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()
        complaint = "; ".join(line.removeprefix(f"{program}: ").removeprefix("error: ") for line in lines[-3:])
        failure = UnreachableError if done.returncode < 0 or _NO_ANSWER.search(complaint) else RefusedError
        raise failure(f"{program}: {complaint[:500] or f'ended with status {done.returncode}'}")


def _identity_of(user: pwd.struct_passwd) -> dict[str, Any]:
    if user.pw_uid == os.geteuid():
        return {}
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": os.getgrouplist(user.pw_name, user.pw_gid)}


@contextmanager
def _nameless_file(text: str, owner: pwd.struct_passwd) -> Iterator[IO[bytes]]:
    with TemporaryFile() as file:
        file.write(text.encode(errors="surrogateescape"))
        file.seek(0)
        os.fchown(file.fileno(), owner.pw_uid, -1)
        yield file


def unix_user(name: str) -> pwd.struct_passwd:
    """The account that sbatch would run under."""
    try:
        user = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise ForbiddenError(f"Slurm jobs run as their user, and the service's host has no user '{name}'.") from None
    if os.geteuid() not in (0, user.pw_uid):
        raise ForbiddenError(
            f"The service is not root, so it cannot submit as {name}. Use `sbatch --hold --comment=gpufleet`."
        )
    return user

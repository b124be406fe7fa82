"""Files that only their owner may read, and where they are kept."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from gpufleet.formats.files import PathLike
from gpufleet.model.errors import InputError

TOKEN_FILE = "token"
_OWN_NAMES = (
    *(TOKEN_FILE, "token.partial", "service.json", "service.partial", "service.lock", "client.lock", "lock"),
    *("recovery.db", "recovery.db-journal", "folder.id", "commits.count", "space.reserved", "history.archive"),
)


def state_folder(given: PathLike | None) -> Path:
    """The folder that was given, or else `GPUFLEET_STATE`, or else the usual place for a program's state."""
    if chosen := given or os.environ.get("GPUFLEET_STATE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "gpufleet"


def make_private_folder(folder: Path, cluster_folders: Iterable[Path]) -> None:
    """Whoever can write to the state can run commands as the service. Its files are private in any folder."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        check_private_folder(folder, cluster_folders)
        if (status := folder.stat()).st_uid == os.geteuid():
            # One that holds other things stays readable, or --state /var/lib would break the machine.
            folder.chmod(stat.S_IMODE(status.st_mode) & ~0o022 if any(folder.iterdir()) else 0o700)
    except OSError as error:
        raise InputError(f"{folder}: cannot keep the state there ({error.strerror}). Choose another --state.") from None


def check_private_folder(folder: Path, cluster_folders: Iterable[Path]) -> None:
    status = folder.stat()
    if status.st_mode & stat.S_ISVTX:
        raise InputError(f"{folder} is a shared folder. Give --state a folder of its own.")
    _check_names_are_free(folder, cluster_folders)
    if status.st_uid not in (os.geteuid(), 0):  # a volume that Kubernetes mounts belongs to root and to the pod's group
        raise InputError(f"{folder} belongs to another account. Give --state a folder of your own.")


def _check_names_are_free(folder: Path, cluster_folders: Iterable[Path]) -> None:
    """In a folder that no service has used, whatever has a name that the service needs is the user's."""
    taken = [path for path in (*(folder / name for name in _OWN_NAMES), *cluster_folders) if os.path.lexists(path)]
    if (folder / "gpufleet.db").exists() or {folder / "recovery.db", folder / "folder.id"} <= set(taken):
        return
    for path in taken:
        if path.name != "lock" or path.lstat().st_size:  # a first start takes the lock before it makes the database
            raise InputError(
                f"{folder} is not a state folder, and the service needs the name {path.name} in it. "
                "Move that away, or choose another --state."
            )


def read_token(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if os.name == "posix" and os.fstat(file.fileno()).st_mode & (stat.S_IRGRP | stat.S_IROTH):
                raise InputError(f"{path}: other accounts can read this token. Run: chmod 600 {path}")
            return file.read(4096).strip()
    except OSError as error:
        raise InputError(f"{path}: cannot read the token ({error.strerror}). Check the path.") from None

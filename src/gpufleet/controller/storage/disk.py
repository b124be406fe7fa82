"""Free space in the state folder."""

import shutil
from contextlib import suppress
from pathlib import Path

from gpufleet.backends.errors import DiskFullError

_RESERVE_FILE = "space.reserved"
_MOST_KEPT_FREE, _MOST_RESERVED = 2**26, 2**22


def has_room(folder: Path) -> bool:
    """The last of the space is for recording what becomes of the jobs that have been accepted."""
    disk = shutil.disk_usage(folder)
    return disk.free >= min(disk.total // 32, _MOST_KEPT_FREE)


def check_room(folder: Path) -> None:
    if not has_room(folder):
        raise DiskFullError(f"The disk of {folder} is full, so no new job is accepted. Free some space there.")


def reserve_space(folder: Path, even_the_last: bool = False) -> None:
    """Set space aside for the next start, which has to write. A start that is over returns `even_the_last` of it."""
    disk, path = shutil.disk_usage(folder), folder / _RESERVE_FILE
    size = min(disk.total // 32, _MOST_RESERVED)
    if even_the_last or disk.free > 4 * size:
        with suppress(OSError), path.open("ab") as file:  # as much as fits
            file.write(bytes(max(size - file.tell(), 0)))


def release_space(folder: Path) -> None:
    (folder / _RESERVE_FILE).unlink(missing_ok=True)

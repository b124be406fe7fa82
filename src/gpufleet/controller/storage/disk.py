"""Free space in the state folder."""

import shutil
from pathlib import Path

from gpufleet.backends.errors import DiskFullError

_RESERVE_FILE = "space.reserved"
_MOST_KEPT_FREE, _MOST_RESERVED = 2**26, 2**22


def check_room(folder: Path) -> None:
    """The last of the space is for recording what becomes of the jobs that have been accepted."""
    disk = shutil.disk_usage(folder)
    if disk.free < min(disk.total // 32, _MOST_KEPT_FREE):
        raise DiskFullError(f"The disk of {folder} is full, so no new job is accepted. Free some space there.")


def reserve_space(folder: Path) -> None:
    """Set space aside for the next start, which has to write."""
    disk, path = shutil.disk_usage(folder), folder / _RESERVE_FILE
    size = min(disk.total // 32, _MOST_RESERVED)
    if disk.free > 4 * size and not path.exists():
        path.write_bytes(bytes(size))


def release_space(folder: Path) -> None:
    (folder / _RESERVE_FILE).unlink(missing_ok=True)

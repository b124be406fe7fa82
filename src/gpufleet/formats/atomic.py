"""The one atomic writer: a file is whole, and on the disk, by the time that it has its name."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a private scratch folder whose files move into `folder` once the block has succeeded.

    It replaces whatever is there, so it is for gpufleet's own folders. Users' folders go through `Output`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        yield Path(scratch)
        _publish({file: folder / file.relative_to(scratch) for file in files_in(Path(scratch))})


def write_private(path: Path, content: bytes) -> None:
    """A file that only its owner may read. A path must have one writer at a time."""
    with os.fdopen(_open_partial(path), "wb") as file:
        file.write(content)
        file.truncate()  # only now, or reserved space would be given up
    _publish({_partial(path): path})


def reserve(path: Path, size: int) -> None:
    """Set space aside, so that a later `write_private` of that many bytes succeeds on a full disk."""
    with os.fdopen(_open_partial(path), "wb") as file:
        file.write(b" " * size)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _partial(path: Path) -> Path:
    return path.with_suffix(".partial")


def _open_partial(path: Path) -> int:
    descriptor = os.open(_partial(path), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    os.fchmod(descriptor, 0o600)  # it may have been there already
    return descriptor


def _publish(targets: Mapping[Path, Path]) -> None:
    for file, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    for file, target in targets.items():
        file.replace(target)
    # A file's folder may be new too.
    for folder in {folder for target in targets.values() for folder in target.absolute().parents[:2]}:
        _flush_folder(folder)


def _flush_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Windows, network file systems and folders that we may not read do not allow it
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise

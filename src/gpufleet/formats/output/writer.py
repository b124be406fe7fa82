"""Writes a command's results, and decides which files they may replace.

Each folder that gpufleet writes to has a checksum list of what it wrote there. A file is gpufleet's while its
content matches that list, so a file that the user has edited since is the user's.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from gpufleet.formats.atomic import files_in, staged
from gpufleet.formats.files import PathLike
from gpufleet.model.errors import InputError

CHECKSUMS, REPLACED = ".gpufleet-checksums", ".gpufleet-replaced"
_LOG_HEADER = "# Written by gpufleet, which reads it when it next writes to this folder."
_ADVICE = "Move or delete it, or choose another --out."


class Output:
    """The files that one command will write to a folder. Make it before the work, so that a refusal comes early.

    `names` are paths within the folder. Each is written, or else removed if an earlier run left it.
    `obsolete` are not written: each is removed if it is gpufleet's, and left alone if not.
    A command that lets the user name its file gives that file's `kind`, and then shares files with no other command.
    """

    def __init__(
        self,
        folder: PathLike,
        names: Iterable[str],
        inputs: Iterable[PathLike] = (),
        obsolete: Iterable[str] = (),
        kind: str = "",
    ) -> None:
        self.folder, self._kind = Path(folder), kind
        self._inputs = [Path(path).absolute() for path in inputs]
        targets = [self.folder / name for name in names]
        self._stale = [*targets, *(self.folder / name for name in obsolete)]
        with _write_errors(self.folder):
            for parent in dict.fromkeys([self.folder, *(target.parent for target in targets)]):
                _check_folder(parent)
            for target in targets:
                self._check(target)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a scratch folder. Its files replace those of the same names once the block has succeeded."""
        with _write_errors(self.folder):
            with staged(self.folder) as scratch:
                yield scratch
                written = {self.folder / file.relative_to(scratch): _checksum(file) for file in files_in(scratch)}
                for target, checksum in written.items():  # again, since the work may have taken hours
                    self._check(target, checksum)
                stale = [path for path in self._stale if path not in written and self._is_replaceable(path)]
                for path in (*written, *stale):
                    _save_if_unlisted(path, written.get(path))
                # Listed before they move, so that a crash in between leaves every file recognisable.
                for target, checksum in written.items():
                    if _listed_versions(target).get(checksum) != self._kind:
                        line = f"{checksum}  {json.dumps(target.name)}  {self._kind}"
                        append_line(target.with_name(CHECKSUMS), line.rstrip())
            for path in stale:
                path.unlink(missing_ok=True)

    def _is_replaceable(self, path: Path) -> bool:
        return os.path.lexists(path) and self._objection(path) is None

    def _check(self, target: Path, new_checksum: str = "") -> None:
        if os.path.lexists(target) and (objection := self._objection(target, new_checksum)):
            raise InputError(f"{target}: {objection}")

    def _objection(self, path: Path, new_checksum: str = "") -> str | None:
        """Why an existing file may not be replaced or removed."""
        if path.exists() and any(each.exists() and each.samefile(path) for each in self._inputs):
            return "writing the results would replace this input. Choose another --out."
        if path.is_symlink() or not path.is_file():
            return f"this is a {'link' if path.is_symlink() else 'folder or a device'}, so it is kept. {_ADVICE}"
        listed = _listed_versions(path)
        checksum = _checksum(path) if listed or new_checksum else None
        if checksum == new_checksum:
            return None
        if checksum in listed:
            is_same_kind = listed[checksum] == self._kind
            return None if is_same_kind else f"another gpufleet command wrote this file, so it is kept. {_ADVICE}"
        if listed:
            return f"this file has changed since gpufleet wrote it, and may hold your edits. {_ADVICE}"
        from gpufleet.formats.output.unlisted import is_earlier_output  # which loads Polars

        if not self._kind and is_earlier_output(path):
            return None
        return f"gpufleet does not recognise this file as its own unchanged output, so it is kept. {_ADVICE}"


def write_json(content: object, path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def append_line(log: Path, line: str) -> None:
    """Adds to one of gpufleet's hidden logs. Appending needs no lock, so commands can share a folder."""
    with _write_errors(log.parent):
        _check_log(log)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8") as file:
            # The line break comes first, in case an interruption cut the previous line short.
            file.write(("" if file.tell() else _LOG_HEADER) + "\n" + line)


def _check_log(log: Path) -> None:
    if log.is_file() and not log.is_symlink():
        with log.open(encoding="utf-8", errors="replace") as file:
            start = file.read(len(_LOG_HEADER))
        if _LOG_HEADER.startswith(start) or re.match(r'\n\["[0-9a-f]{64}"', start):  # 0.1.0 wrote no header
            return
    if os.path.lexists(log):
        raise InputError(f"{log}: gpufleet needs this name, and did not write this file. {_ADVICE}")


def _check_folder(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        _cannot_write(folder, f"{existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        _cannot_write(folder, "Permission denied")
    _check_log(folder / CHECKSUMS)


def _save_if_unlisted(path: Path, new_checksum: str | None) -> None:
    """A file of 0.1.0 is known only by its form and its time, which an edit can survive, so a copy is kept."""
    if path.is_file() and not _listed_versions(path) and (checksum := _checksum(path)) != new_checksum:
        path.with_name(REPLACED).mkdir(mode=0o700, exist_ok=True)
        shutil.copyfile(path, path.with_name(REPLACED) / f"{checksum[:12]}-{path.name}")


def _listed_versions(path: Path) -> dict[str, str]:
    """The checksum and the kind of every version of this file that gpufleet has written."""
    log = path.with_name(CHECKSUMS)
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.is_file() else []
    parts = (line.partition(f"  {json.dumps(path.name)}") for line in lines)
    return {checksum: kind.strip() for checksum, name, kind in parts if name}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _cannot_write(folder, error.strerror or str(error))


def _cannot_write(folder: Path, why: str) -> NoReturn:
    raise InputError(f"{folder}: cannot write there ({why}). Choose another --out.") from None

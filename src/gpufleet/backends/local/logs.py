"""A job's output, in rotated files: `log` begins at byte 0 of the output, and `log.N` at byte N."""

import os
import re
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_FILES = 4  # that a full log is split into
_SLACK = 2**16  # bytes by which a log may still grow once the disk is nearly full
_MOST_KEPT_FREE = 2**28
_JOB_FOLDER = re.compile(r"gpufleet-\d+-[0-9a-f]{8}")  # as the controller names jobs; other folders are not ours


def is_nearly_full(folder: Path) -> bool:
    """From then on logs stop growing, which leaves the rest of the disk to the database."""
    disk = shutil.disk_usage(folder)
    return disk.free < min(disk.total // 4, _MOST_KEPT_FREE)


class LogWriter:
    """Keeps the newest output: at most `limit` bytes, and at most an eighth of the file system."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = min(limit, shutil.disk_usage(folder).total // 8 or limit)
        self._limit_while_full: int | None = None
        self._starts = _starts_in(folder) or [0]
        self._file = self._open(self._starts[-1])
        self._end = self._starts[-1] + os.fstat(self._file).st_size
        self.lost = 0  # bytes that did not fit, and that the log does not mention yet

    def write(self, data: bytes) -> None:
        """A full disk costs output, and never the job."""
        notice = f"\n[gpufleet: {self.lost:,} bytes were lost to a full disk]\n".encode() if self.lost else b""
        end = self._end + len(notice) + len(data)
        with suppress(OSError):
            self._append(notice)
            self.lost = 0
            self._append(data)
        self.lost += min(end - self._end, len(data))

    def _append(self, data: bytes) -> None:
        limit = self._present_limit()
        file_size = max(limit // _FILES, 1)
        while data and limit:
            if self._end - self._starts[-1] >= file_size:
                full, self._file = self._file, self._open(self._end)
                os.close(full)
                self._starts.append(self._end)
            piece = data[: self._starts[-1] + file_size - self._end]
            while self._starts[1:] and self._end + len(piece) - self._starts[0] > limit:
                _path(self._folder, self._starts.pop(0)).unlink(missing_ok=True)
            written = os.write(self._file, piece)
            self._end, data = self._end + written, data[written:]

    def _present_limit(self) -> int:
        if not is_nearly_full(self._folder):
            self._limit_while_full = None
        elif self._limit_while_full is None:
            self._limit_while_full = min(self._limit, self._end - self._starts[0] + _SLACK)
        return self._limit_while_full or self._limit

    def _open(self, start: int) -> int:
        return os.open(_path(self._folder, start), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def read_log(folder: Path, offset: int, limit: int) -> tuple[bytes, int]:
    """Output from `offset`, and the offset to ask for next. A line takes the place of what has been rotated out."""
    while starts := _starts_in(folder):
        start = max((start for start in starts if start <= offset), default=starts[0])
        first = max(offset, start)
        # The file may have been rotated out since it was listed.
        with suppress(FileNotFoundError), _path(folder, start).open("rb") as file:
            file.seek(min(first - start, file.seek(0, os.SEEK_END)))
            data = file.read(limit)
            notice = f"\n[gpufleet: {first - offset:,} bytes of older output were dropped]\n" if first > offset else ""
            return notice.encode() + data, first + len(data)
    return b"", offset


def log_end(folder: Path) -> int:
    """How many bytes the job has written."""
    while starts := _starts_in(folder):
        with suppress(FileNotFoundError):  # as above
            return starts[-1] + _path(folder, starts[-1]).stat().st_size
    return 0


def prune_logs(folder: Path, unfinished: Collection[str], keep_seconds: float) -> None:
    """Remove the folders of ended jobs that are too old, or that together pass a quarter of the file system."""
    jobs = (job for job in folder.iterdir() if _JOB_FOLDER.fullmatch(job.name) and job.is_dir())
    ended = [(job.stat().st_mtime, job) for job in jobs if job.name not in unfinished]
    room = shutil.disk_usage(folder).total // 4
    for ended_at, job in sorted(ended, reverse=True):
        room -= sum(path.stat().st_blocks * 512 for path in (job, *job.glob("log*")))
        if room < 0 or ended_at < time.time() - keep_seconds:
            shutil.rmtree(job, ignore_errors=True)


def _path(folder: Path, start: int) -> Path:
    return folder / (f"log.{start}" if start else "log")


def _starts_in(folder: Path) -> list[int]:
    suffixes = (path.name.partition(".")[2] or "0" for path in (*folder.glob("log"), *folder.glob("log.*")))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

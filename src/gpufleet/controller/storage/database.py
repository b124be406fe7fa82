"""The one SQLite database of a state folder."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from gpufleet.backends.errors import DiskFullError
from gpufleet.formats.atomic import staged
from gpufleet.model.errors import InputError

log = logging.getLogger("gpufleet.live")

FILE = "gpufleet.db"
BEFORE_UPGRADE = "before-upgrade"  # how the name of a copy begins that was made before a migration
ARCHIVE = "history.archive"  # a folder beside it; no cluster's folder has a dot in its name
_APPLICATION_ID = 0x67707566  # "gpuf"
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)  # also a quota, and no inodes


def tables_of(db: sqlite3.Connection, schema: str = "main") -> set[str]:
    return {name for (name,) in db.execute(f"SELECT name FROM {schema}.sqlite_master WHERE type = 'table'")}


def dated_copy(folder: Path, kind: str) -> Path:
    """Names of one kind sort by their age."""
    return folder / f"{kind}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.db"


def is_new(db: sqlite3.Connection) -> bool:
    """Raises for another program's database."""
    is_ours = db.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION_ID
    if not is_ours and db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise sqlite3.DatabaseError("it is another program's database")
    return not is_ours


def check_version(path: Path, present: int, known: int) -> None:
    if present > known:
        raise InputError(
            f"{path} was written by a later gpufleet. Install that release again, and to go back run its "
            "`gpufleet roll-back` first."
        )


class Database:
    """For any thread, and for other processes beside the service. What a transaction wrote survives a power cut.

    It keeps a rollback journal, since a write-ahead log does not work on a volume that hosts share. Without
    `create` it is only for reading, and never migrates the file, which an earlier release may still be using.
    """

    def __init__(self, folder: Path, create: bool = True) -> None:
        self.path = folder / FILE
        self.after_migration: Callable[[sqlite3.Connection], None] = lambda db: None
        self.count_file: Path | None = None  # if set, it and the table `meta` count the commits
        self.deferred: list[tuple[str, Sequence[object]]] = []  # writes that wait for room on the disk
        self._lock, self._only_reads, self._is_copied = threading.RLock(), not create, False
        if not create and not self.path.is_file():
            raise InputError(f"{folder} holds no {FILE}. Give the folder that `gpufleet serve --state` was given.")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(0o600)
            self._db = sqlite3.connect(self.path, timeout=30, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"{self.path} cannot be opened: {error}. Choose another --state folder.") from None
        try:
            self._claim()
        except sqlite3.DatabaseError as error:
            self._db.close()
            raise InputError(f"{self.path} cannot be used: {error}. Restore a backup in its place.") from None

    def _claim(self) -> None:
        self._db.execute("PRAGMA journal_mode = TRUNCATE")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA temp_store = MEMORY")
        self._db.execute("PRAGMA recursive_triggers = ON")  # so that triggers see the row that REPLACE deletes
        self._db.execute("PRAGMA secure_delete = ON")  # a job's variables may hold secrets
        with self.transaction() as db:
            if is_new(db):
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute("CREATE TABLE schema (part TEXT PRIMARY KEY, version INTEGER NOT NULL)")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All or nothing. One inside another is part of the outer."""
        with self._lock:
            if self._db.in_transaction:
                yield self._db
                return
            try:
                self._db.execute("BEGIN IMMEDIATE")
                changes, count = self._db.total_changes, ""
                with self._db:
                    yield self._db
                    if self.count_file and self._db.total_changes != changes:
                        self._db.execute("UPDATE meta SET value = value + 1 WHERE key = 'commits'")
                        [(count,)] = self.read("SELECT value FROM meta WHERE key = 'commits'")
                if self.count_file and count:  # after the commit, so that a crash never leaves the file ahead
                    _write_count(self.count_file, count)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF not in _NO_ROOM:
                    raise
                raise DiskFullError(f"{self.path} cannot be written: {error}. Free some space on its disk.") from None

    def read(self, query: str, *values: object) -> list[Any]:
        """Unlike a transaction, this needs no room on the disk."""
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def write_or_defer(self, statement: str, values: Sequence[object]) -> bool:
        """Whether it has been written. If not, a later `flush` does that."""
        with self._lock:
            self.deferred.append((statement, values))
            return self.flush()

    def flush(self) -> bool:
        with self._lock, suppress(DiskFullError):
            if self.deferred:
                with self.transaction() as db:
                    for statement, values in self.deferred:
                        db.execute(statement, values)
                self.deferred.clear()
        return not self.deferred

    def attach(self, path: Path, name: str) -> None:
        """A second database, which shares this one's transactions."""
        try:
            if not path.exists():
                path.touch(0o600)
            self._db.execute(f"ATTACH ? AS {name}", (str(path),))
            self._db.execute(f"PRAGMA {name}.journal_mode = TRUNCATE")
            self._db.execute(f"PRAGMA {name}.synchronous = FULL")
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"{path} cannot be used: {error}. If it is damaged, remove it.") from None

    def migrate(self, part: str, versions: Sequence[Sequence[str]]) -> None:
        """Bring one part's tables up to date. `versions` has each version's statements: add to it, and never edit."""
        if self.prepare_migration(part, len(versions)) == len(versions):
            return
        with self.transaction() as db:
            (present,) = db.execute("SELECT version FROM schema WHERE part = ?", (part,)).fetchone() or (0,)
            check_version(self.path, present, len(versions))
            for statements in versions[present:]:
                for statement in statements:
                    db.execute(statement)
            if present < len(versions):
                db.execute("REPLACE INTO schema VALUES (?, ?)", (part, len(versions)))
                self.after_migration(db)

    def prepare_migration(self, part: str, version: int) -> int:
        """Refuse a later release's database, and copy an earlier one's. Returns the part's version, or 0 for none."""
        [(present,)] = self.read("SELECT version FROM schema WHERE part = ?", part) or [(0,)]
        check_version(self.path, present, version)
        if present < version and not self._is_copied and (present or self._only_reads):
            if self._only_reads:
                self._move_to_memory()
            else:
                self._keep_for_roll_back()
            self._is_copied = True
        return int(present)

    def _move_to_memory(self) -> None:
        with self._lock, closing(self._db) as stored:
            self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            stored.backup(self._db)

    def _keep_for_roll_back(self) -> None:
        try:
            self.backup(copy := dated_copy(self.path.parent, BEFORE_UPGRADE))
        except InputError:
            raise InputError(
                f"{self.path} must be migrated, and no copy of it can be made first, so it is left as it is. "
                f"Make room for {self.path.stat().st_size:,} more bytes in its folder, and for the archive."
            ) from None
        log.warning("%s is being migrated. `gpufleet roll-back` returns to its copy, %s.", self.path, copy.name)

    def backup(self, path: Path) -> None:
        """A consistent copy with the archive in it, which appears whole or not at all."""
        if path.resolve() == self.path.resolve():
            raise InputError(f"{path} is the database itself. Choose another file for the backup.")
        try:
            with staged(path.parent) as scratch:
                (scratch / path.name).touch(0o600)
                with closing(sqlite3.connect(scratch / path.name)) as copy:
                    with self._lock:
                        self._db.backup(copy)
                    _embed_archive(self.path.parent, copy)
        except (OSError, sqlite3.Error) as error:
            why = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"{path} cannot be written: {why}. Choose another file.") from None

    def close(self) -> None:
        with self._lock:
            self._db.close()


def _write_count(path: Path, count: str) -> None:
    """In place, which needs no room. If it fails, the file is only behind."""
    with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(count.zfill(20))


def _embed_archive(folder: Path, backup: sqlite3.Connection) -> None:
    for path in (folder / ARCHIVE).glob("*.gz"):
        backup.execute("CREATE TABLE IF NOT EXISTS archive_files (name TEXT PRIMARY KEY, content BLOB NOT NULL)")
        backup.execute("REPLACE INTO archive_files VALUES (?, ?)", (path.name, path.read_bytes()))
    backup.commit()

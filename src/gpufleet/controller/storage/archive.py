"""Retention: old history and audit rows move from the database to gzipped JSON Lines in the state folder."""

import gzip
import hashlib
import json
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import Any

from gpufleet.controller.storage.database import ARCHIVE, Database, tables_of
from gpufleet.formats.atomic import write_private
from gpufleet.model.errors import InputError

_TIME_IN = {"history": "json_extract(view, '$.end_time')", "audit": "time"}
_MOST_ROWS, _MOST_EVENTS = 100_000, 200_000
_BATCH = 5_000


def apply_retention(database: Database, now: float, keep_seconds: float) -> bool:
    """Archive one batch of each table, and return whether more may be left."""
    moved = []
    with database.transaction() as db:
        for table in _TIME_IN.keys() & tables_of(db):
            moved.append(_archive_batch(db, table, database.path.parent / ARCHIVE, now - keep_seconds))
        if any(moved):
            db.execute("DELETE FROM keys WHERE id NOT IN (SELECT id FROM jobs UNION SELECT id FROM history)")
        db.execute("DELETE FROM happenings WHERE rowid <= (SELECT max(rowid) FROM happenings) - ?", (_MOST_EVENTS,))
    return _BATCH in moved


def _archive_batch(db: sqlite3.Connection, table: str, folder: Path, cutoff: float) -> int:
    """The file is written first, so a crash can repeat rows but not lose them. The last row keeps the numbering."""
    (last,) = db.execute(f"SELECT max(rowid) FROM {table}").fetchone()
    query = f"SELECT rowid, {_TIME_IN[table]}, * FROM {table} WHERE rowid < ? ORDER BY rowid LIMIT {_BATCH}"
    with closing(db.execute(query, (last,))) as cursor:
        columns = [column[0] for column in cursor.description[2:]]
        old = list(takewhile(lambda row: row[1] < cutoff or row[0] <= last - _MOST_ROWS, cursor))
    if old:
        text = "".join(json.dumps(dict(zip(columns, row[2:], strict=True))) + "\n" for row in old).encode()
        day = time.strftime("%Y-%m-%d", time.gmtime(old[0][1]))
        _write(folder / f"{table}-{day}-{hashlib.sha256(text).hexdigest()[:12]}.jsonl.gz", gzip.compress(text))
        db.execute(f"DELETE FROM {table} WHERE rowid <= ?", (old[-1][0],))
    return len(old)


def archived_history(database: Database) -> Iterator[dict[str, Any]]:
    """The rows, of which some may be repeats."""
    files = dict(_embedded(database))
    files |= {path.name: path.read_bytes() for path in (database.path.parent / ARCHIVE).glob("history-*.gz")}
    for name, content in sorted(files.items()):
        try:
            lines = gzip.decompress(content).splitlines() if name.startswith("history-") else []
        except (OSError, EOFError, zlib.error):
            raise InputError(f"{database.path.parent / ARCHIVE / name} is damaged. Restore it, or remove it.") from None
        yield from map(json.loads, lines)


def unpack_archive(database: Database) -> None:
    """A backup carries the archive's files in a table. Once it is restored, they become files again."""
    with database.transaction() as db:
        for name, content in _embedded(database):
            _write(database.path.parent / ARCHIVE / Path(name).name, content)
        db.execute("DROP TABLE IF EXISTS archive_files")


def _embedded(database: Database) -> list[tuple[str, bytes]]:
    is_backup = database.read("SELECT 1 FROM sqlite_master WHERE name = 'archive_files'")
    return database.read("SELECT * FROM archive_files") if is_backup else []


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_private(path, content)

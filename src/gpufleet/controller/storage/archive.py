"""Retention: old history, runs and audit rows move from the database to gzipped JSON Lines in the state folder."""

import gzip
import hashlib
import json
import math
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
from gpufleet.model.budget import LONGEST_PERIOD
from gpufleet.model.errors import InputError

_TIME_IN = {"history": "json_extract(view, '$.end_time')", "audit": "time", "runs": "until"}
_MOST_ROWS, _MOST_EVENTS = 100_000, 200_000
_BATCH = 5_000


def apply_retention(database: Database, now: float, keep_seconds: float) -> bool:
    """Archive one batch of each table, and return whether more may be left."""
    moved = []
    with database.transaction() as db:
        for table in _TIME_IN.keys() & tables_of(db):
            # Runs stay for as long as a budget may count them, however many they are.
            kept, most = (
                (max(keep_seconds, LONGEST_PERIOD), math.inf) if table == "runs" else (keep_seconds, _MOST_ROWS)
            )
            moved.append(_archive_batch(db, table, database.path.parent / ARCHIVE, now - kept, most))
        if any(moved):
            db.execute("DELETE FROM keys WHERE id NOT IN (SELECT id FROM jobs UNION SELECT id FROM history)")
        db.execute("DELETE FROM happenings WHERE rowid <= (SELECT max(rowid) FROM happenings) - ?", (_MOST_EVENTS,))
    return _BATCH in moved


def _archive_batch(db: sqlite3.Connection, table: str, folder: Path, cutoff: float, most_rows: float) -> int:
    """The file is written first, so a crash can repeat rows but not lose them. The last row keeps the numbering."""
    (last,) = db.execute(f"SELECT max(rowid) FROM {table}").fetchone()
    query = f"SELECT rowid, {_TIME_IN[table]}, * FROM {table} WHERE rowid < ? ORDER BY rowid LIMIT {_BATCH}"
    with closing(db.execute(query, (last,))) as cursor:
        columns = [column[0] for column in cursor.description[2:]]
        old = list(takewhile(lambda row: row[1] < cutoff or row[0] <= last - most_rows, cursor))
    if old:
        text = "".join(json.dumps(dict(zip(columns, row[2:], strict=True))) + "\n" for row in old).encode()
        name = f"{_prefix(table, old[0][1])}-{hashlib.sha256(text).hexdigest()[:12]}.jsonl.gz"
        _write(folder / name, gzip.compress(text))
        db.execute(f"DELETE FROM {table} WHERE rowid <= ?", (old[-1][0],))
    return len(old)


def _prefix(table: str, first_row: float) -> str:
    return f"{table}-{time.strftime('%Y-%m-%d', time.gmtime(first_row))}"


def archived_rows(database: Database, table: str, before: float = math.inf) -> Iterator[dict[str, Any]]:
    """Some may be repeats. The files that begin on a later day than `before` are left out."""
    last = _prefix(table, before) if before < math.inf else table

    def is_wanted(name: str) -> bool:
        return name.startswith(f"{table}-") and name[: len(last)] <= last

    files = {name: content for name, content in _embedded(database) if is_wanted(name)}
    paths = (database.path.parent / ARCHIVE).glob("*.gz")
    files |= {path.name: path.read_bytes() for path in paths if is_wanted(path.name)}
    for name, content in sorted(files.items()):
        try:
            lines = gzip.decompress(content).splitlines()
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

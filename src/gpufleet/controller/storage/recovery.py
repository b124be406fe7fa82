"""Notices that the database has gone back in time, and keeps that from repeating the past.

`recovery.db` is a second copy of every table, written in the same transactions. If only the database was restored,
it is rolled forward from that copy. If the copy is missing or was restored too, nothing says what has happened since,
so whatever could do harm is held until an administrator releases it.
"""

import json
import logging
import secrets
import sqlite3
from contextlib import closing, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from gpufleet.controller.storage.archive import unpack_archive
from gpufleet.controller.storage.database import Database, tables_of

log = logging.getLogger("gpufleet.live")

RENTING_HELD = "renting_held"
BUDGETS_HELD = "budgets_held"  # the time of the restore
_COPY, _MARKER, _COUNT = "recovery.db", "folder.id", "commits.count"
_MOST_JOBS_A_SECOND = 100  # more than can have been accepted, on average, since a backup
_ID_BLOCK = 1000


def recover(database: Database, now: float) -> None:
    """Call it once, before the first write. From then on this database keeps the copy up to date."""
    folder, is_backup = database.path.parent, _is_untouched_backup(database.path)
    unpack_archive(database)
    database.attach(folder / _COPY, "recovery")
    identity, commits = _identity(folder), _commits_counted_in(folder)
    with database.transaction() as db:
        db.execute("CREATE TABLE IF NOT EXISTS recovery.origin (identity TEXT NOT NULL)")
        db.execute("CREATE TABLE IF NOT EXISTS recovery.definitions (name TEXT NOT NULL, sql TEXT NOT NULL)")
        own, copied = _meta(db, "meta"), _meta(db, "copy_meta")
        related = bool(copied) and _is_related(db, own, copied)
        copy_is_current = related and _age(copied) >= _age(own)
        if copy_is_current and not _is_same(db):
            _roll_forward(db)
            log.warning("%s has gone back in time, and was brought up to date from %s", database.path, _COPY)
        in_place = db.execute("SELECT identity FROM origin").fetchall() == [(identity,)]
        stored_commits = _meta(db, "meta").get("commits", 0)
        # The first release kept no copy, so of its databases only a backup is known to be old.
        is_certain = in_place and related and stored_commits >= commits if copied or "epochs" in own else True
        if not is_certain or (is_backup and not copy_is_current):
            _hold_everything(db, copied, now)
        elif "epochs" not in _meta(db, "meta"):
            _begin_epoch(db)
        db.execute("DELETE FROM origin")
        db.execute("INSERT INTO origin VALUES (?)", (identity,))
        _keep_copy(db)
        _set_meta(db, "commits", max(stored_commits, commits))
        database.count_file = folder / _COUNT
    database.after_migration = _keep_copy


def forget_recovery(folder: Path) -> None:
    """For a database that is meant to go back in time."""
    for name in (_COPY, f"{_COPY}-journal", _MARKER, _COUNT):
        (folder / name).unlink(missing_ok=True)


def _is_untouched_backup(path: Path) -> bool:
    """SQLite's header counts a file's commits, and a backup is written in one."""
    with path.open("rb") as file:
        return int.from_bytes(file.read(28)[24:]) == 1


def _identity(folder: Path) -> str:
    """What no copy of a folder preserves: a file's change time, and another's inode."""
    if not (folder / _MARKER).exists():
        (folder / _MARKER).touch(0o600)
    return f"{(folder / _MARKER).stat().st_ctime_ns} {(folder / _COPY).stat().st_ino}"


def _commits_counted_in(folder: Path) -> int:
    with suppress(FileNotFoundError, ValueError):  # a power cut may have left it blank
        return int((folder / _COUNT).read_bytes())
    return 0


def _age(meta: dict[str, Any]) -> tuple[int, int]:
    return meta.get("term", 0), meta.get("commits", 0)


def _is_related(db: sqlite3.Connection, own: dict[str, Any], copied: dict[str, Any]) -> bool:
    """Whether the database is new, or has the same past as the copy. Tokens are never deleted."""
    if "epochs" in own:
        return own["epochs"][-1] in copied["epochs"]
    shared_token = "SELECT 1 FROM tokens JOIN copy_tokens USING (hash)"
    return not own or (_exist(db, "tokens", "copy_tokens") and db.execute(shared_token).fetchone() is not None)


def _begin_epoch(db: sqlite3.Connection) -> None:
    """An epoch is a stretch of the database's life with no gap in what is known."""
    _set_meta(db, "epochs", [*_meta(db, "meta").get("epochs", []), secrets.token_hex(8)])


def _hold_everything(db: sqlite3.Connection, copied: dict[str, Any], now: float) -> None:
    held = "json_set(record, '$.held', json('true'))"
    jobs = db.execute(f"UPDATE jobs SET record = {held} WHERE json_type(record, '$.submission') = 'object'").rowcount
    if _exist(db, "tokens", "copy_tokens"):
        db.execute("REPLACE INTO tokens SELECT hash, token FROM copy_tokens WHERE json_extract(token, '$.revoked')")
    if _exist(db, "tokens"):
        db.execute("UPDATE tokens SET token = json_set(token, '$.held', json('true'))")
    if _exist(db, "sessions"):
        db.execute("DELETE FROM sessions")  # people sign in again
    (last_event,) = db.execute("SELECT max(time) FROM happenings").fetchone()
    unseen = _MOST_JOBS_A_SECOND * max(now - (last_event or now), 0)
    last_job = max(_meta(db, "meta").get("last_job", 0), copied.get("last_job", 0)) + unseen
    _set_meta(db, "last_job", (int(last_job) // _ID_BLOCK + 2) * _ID_BLOCK)
    _set_meta(db, RENTING_HELD, True)
    _set_meta(db, BUDGETS_HELD, now)
    _begin_epoch(db)
    log.warning(
        "The state was restored or copied, and what has happened since is not known. %d unfinished jobs, all tokens, "
        "renting under a cap and teams' budgets are held. Check them, and then see `gpufleet release --help`.",
        jobs,
    )


# The copy. Its tables are named copy_*, since a trigger cannot name a table by its database.


def _keep_copy(db: sqlite3.Connection) -> None:
    for (trigger,) in db.execute("SELECT name FROM temp.sqlite_master WHERE type = 'trigger'").fetchall():
        db.execute(f"DROP TRIGGER {trigger}")
    if not _is_same(db):
        for table in tables_of(db, "recovery") - {"origin", "definitions"}:
            db.execute(f"DROP TABLE recovery.{table}")
        for table in tables_of(db):
            db.execute(f"CREATE TABLE recovery.copy_{table} (position INTEGER PRIMARY KEY, {_columns(db, table)})")
            db.execute(f"INSERT INTO copy_{table} SELECT rowid, * FROM {table}")
        db.execute("DELETE FROM definitions")
        db.executemany("INSERT INTO definitions VALUES (?, ?)", _definitions(db))
    for table in tables_of(db):
        add = f"INSERT INTO copy_{table} SELECT rowid, * FROM {table} WHERE rowid = new.rowid;"
        remove = f"DELETE FROM copy_{table} WHERE position = old.rowid;"
        for change, steps in {"INSERT": add, "UPDATE": remove + add, "DELETE": remove}.items():
            db.execute(f"CREATE TEMP TRIGGER {table}_{change} AFTER {change} ON main.{table} BEGIN {steps} END")


def _roll_forward(db: sqlite3.Connection) -> None:
    for table in tables_of(db):
        db.execute(f"DROP TABLE main.{table}")
    for (definition,) in db.execute("SELECT sql FROM definitions ORDER BY rowid").fetchall():
        db.execute(definition)
    for table in tables_of(db):
        db.execute(f"INSERT INTO {table} (rowid, {_columns(db, table)}) SELECT * FROM copy_{table}")


def _is_same(db: sqlite3.Connection) -> bool:
    if _definitions(db) != db.execute("SELECT * FROM definitions ORDER BY rowid").fetchall():
        return False
    for table in tables_of(db):
        with (
            closing(db.execute(f"SELECT rowid, * FROM {table} ORDER BY rowid")) as rows,
            closing(db.execute(f"SELECT * FROM copy_{table} ORDER BY position")) as copies,
        ):
            if any(row != copy for row, copy in zip_longest(rows, copies)):
                return False
    return True


def _definitions(db: sqlite3.Connection) -> list[tuple[str, str]]:
    """Tables come before their indexes."""
    return db.execute("SELECT name, sql FROM main.sqlite_master WHERE sql NOT NULL ORDER BY type DESC, name").fetchall()


def _columns(db: sqlite3.Connection, table: str) -> str:
    return ", ".join(f'"{column[1]}"' for column in db.execute(f"PRAGMA main.table_info({table})"))


def _exist(db: sqlite3.Connection, *tables: str) -> bool:
    return set(tables) <= tables_of(db) | tables_of(db, "recovery")


def _meta(db: sqlite3.Connection, table: str) -> dict[str, Any]:
    rows = db.execute(f"SELECT key, value FROM {table}").fetchall() if _exist(db, table) else []
    return {key: json.loads(value) for key, value in rows}


def _set_meta(db: sqlite3.Connection, key: str, value: object) -> None:
    db.execute("REPLACE INTO meta VALUES (?, ?)", (key, json.dumps(value)))

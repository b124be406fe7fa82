"""Returns a state folder to the copy that was made before its database was last migrated."""

import json
import os
import shutil
import sqlite3
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

from gpufleet.backends.election import FolderLock
from gpufleet.controller.storage.database import BEFORE_UPGRADE, FILE, Database, dated_copy, tables_of
from gpufleet.controller.storage.recovery import RENTING_HELD, forget_recovery
from gpufleet.controller.wording import listed
from gpufleet.formats.atomic import staged
from gpufleet.model.errors import InputError

_BEFORE_ROLLBACK = "before-rollback"

# Left as they were in the copy, jobs would run twice, ids be given twice, money be spent twice and tokens work again.
# `unwiring` holds the routes that are yet to be removed, and stale ones may be on GPUs that another job now has.
_CARRIED_OVER = (
    "DELETE FROM jobs WHERE id NOT IN (SELECT id FROM newer.jobs)",
    "DELETE FROM keys WHERE id NOT IN (SELECT id FROM jobs UNION SELECT id FROM history)",
    """UPDATE jobs SET record = json_set(jobs.record, '$.cancelled_by', json_extract(new.record, '$.cancelled_by'))
        FROM newer.jobs AS new WHERE new.id = jobs.id""",
    "REPLACE INTO meta SELECT key, value FROM newer.meta WHERE key IN ('last_job', 'term', 'drained', 'unwiring')",
    "DELETE FROM bills",
    "INSERT INTO bills SELECT job, cloud, start, until, hourly, transfer FROM newer.bills",
)
# A token that is held after a restore may have been revoked, and the earlier release may know no holds.
_REVOCATIONS = """UPDATE tokens SET token = json_set(tokens.token, '$.revoked', coalesce(
        json_extract(new.token, '$.revoked'), iif(json_extract(new.token, '$.held'), strftime('%s') + 0, NULL)))
    FROM newer.tokens AS new WHERE new.hash = tokens.hash"""


@dataclass(frozen=True)
class RollBack:
    """The database is now that of the copy `restored`, and the newer one is `kept`, with the history since then."""

    restored: str
    kept: str


def roll_back_state(folder: Path) -> RollBack:
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(folder, create=False)))
        if database.path.stat().st_uid != os.geteuid():
            raise InputError(f"{database.path} belongs to another account. Run this as the service's account.")
        lock = FolderLock(folder)
        lock.win(Event())
        stack.callback(lock.resign)
        try:
            copy = _copy_for(database)
            with staged(folder) as scratch:
                shutil.copy(copy, scratch / FILE)
                with closing(sqlite3.connect(scratch / FILE)) as db:
                    db.execute("ATTACH ? AS newer", (str(database.path),))
                    _check_jobs(db)
                    _check_renting(db)
                    with db:
                        for statement in (*_CARRIED_OVER, *[_REVOCATIONS] * ("tokens" in tables_of(db))):
                            db.execute(statement)
                database.backup(kept := dated_copy(folder, _BEFORE_ROLLBACK))
                forget_recovery(folder)  # or the next upgrade would bring the newer database back
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"{folder} cannot be rolled back, and its database is as it was: {error}.") from None
    return RollBack(str(copy), str(kept))


def _copy_for(database: Database) -> Path:
    """The newest that an earlier release wrote."""
    versions = dict(database.read("SELECT part, version FROM schema"))
    for path in sorted(database.path.parent.glob(f"{BEFORE_UPGRADE}-*.db"), reverse=True):
        with closing(sqlite3.connect(path)) as db:
            if any(version < versions.get(part, 0) for part, version in db.execute("SELECT part, version FROM schema")):
                return path
    raise InputError(
        f"{database.path.parent} has no {BEFORE_UPGRADE}-*.db that is older than its database. Either nothing was "
        "migrated, and the earlier release can use the folder as it is, or you need to restore a backup."
    )


def _check_jobs(db: sqlite3.Connection) -> None:
    """A job that was found in a cluster is found there again. Others need their records, which only we can read."""
    before, now = (
        {id: json.loads(record) for id, record in db.execute(f"SELECT id, record FROM {schema}.jobs")}
        for schema in ("main", "newer")
    )
    if held := [id for id, job in now.items() if job.get("held")]:
        raise InputError(
            f"The earlier release would run jobs that are held since a restore, and may have run already "
            f"({listed(held)}). Start the service, and release or cancel them. Nothing was changed."
        )
    if changed := [id for id, job in now.items() if _stored_only_here(job) != _stored_only_here(before.get(id))]:
        raise InputError(
            f"The earlier release would lose jobs that were submitted, started or stopped since the upgrade "
            f"({listed(changed)}). Start the service, and let them end or cancel them. Nothing was changed."
        )


def _check_renting(db: sqlite3.Connection) -> None:
    if db.execute("SELECT 1 FROM newer.meta WHERE key = ? AND value = 'true'", (RENTING_HELD,)).fetchone():
        raise InputError(
            "Renting is held since a restore, and the earlier release could spend past the cap. Start the service, "
            "check what was spent, and run: gpufleet release --renting. Nothing was changed."
        )


def _stored_only_here(record: dict[str, Any] | None) -> object:
    """How far a submitted or a rented job has come."""
    if not record or not (record["submission"] or "quote" in (record["run"] or {})):
        return None
    return record["site"], record["runs"], bool(record["run"])

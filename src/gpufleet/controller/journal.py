"""The driver's tables. Changes gather in memory, and `commit` writes them before any order is given."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from gpufleet.backends.errors import UnavailableError
from gpufleet.controller import stored
from gpufleet.controller.archive import archived_history
from gpufleet.controller.record import Record
from gpufleet.controller.store import Store
from gpufleet.controller.views import Happening, JobView
from gpufleet.model.cloud import Bill, Cloud
from gpufleet.model.job import Job

log = logging.getLogger("gpufleet.live")

_VERSIONS = [
    [
        "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
        "CREATE TABLE jobs (id TEXT NOT NULL UNIQUE, record TEXT NOT NULL)",
        "CREATE TABLE keys (user TEXT NOT NULL, key TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (user, key))",
        """CREATE TABLE history (
            id TEXT NOT NULL, user TEXT NOT NULL, job TEXT NOT NULL, view TEXT NOT NULL,
            duration REAL, finished INTEGER NOT NULL)""",
        "CREATE INDEX history_by_id ON history (id)",
        """CREATE TABLE bills (
            job TEXT NOT NULL, cloud TEXT NOT NULL, start REAL NOT NULL, until REAL NOT NULL,
            hourly REAL NOT NULL, transfer REAL NOT NULL)""",
        "CREATE TABLE happenings (time REAL NOT NULL, job TEXT NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL)",
        "CREATE INDEX happenings_by_job ON happenings (job)",
    ]
]


class Journal:
    def __init__(self, store: Store) -> None:
        store.migrate("live", _VERSIONS)
        self.counts: Counter[str] = Counter()
        self._store = store
        self._changed: dict[Record, None] = {}
        self._writes: list[tuple[str, tuple[Any, ...]]] = []
        self._meta = {key: json.loads(value) for key, value in self._read("SELECT key, value FROM meta")}
        self._ended: dict[str, JobView] = {}  # not yet committed
        self._term = 0

    def take_charge(self) -> None:
        """From now on, whoever wrote before cannot."""
        with self._store.transaction() as db:
            (last,) = db.execute("SELECT value FROM meta WHERE key = 'term'").fetchone() or (0,)
            self._term = int(last) + 1
            db.execute("REPLACE INTO meta VALUES ('term', ?)", (self._term,))
            self._meta = {key: json.loads(value) for key, value in db.execute("SELECT key, value FROM meta")}

    # Changes.

    def save(self, record: Record) -> None:
        if record.managed or record.submission:
            self._changed[record] = None

    def archive(self, record: Record, view: JobView, duration: float | None, finished: bool) -> None:
        self._changed.pop(record, None)
        self._ended[record.id] = view
        self._writes.append(("DELETE FROM jobs WHERE id = ?", (record.id,)))
        row = record.id, record.job.user, stored.dump_job(record.job), stored.dump_view(view), duration, finished
        self._writes.append(("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?)", row))

    def add_job(self, record: Record, time: float) -> None:
        """Commit a submitted job, or raise and leave no trace of it."""
        submission = record.submission
        assert submission
        self.commit()
        self.save(record)
        self._writes.append(("REPLACE INTO meta VALUES ('last_job', ?)", (record.id,)))
        if submission.key:
            self._writes.append(("INSERT INTO keys VALUES (?, ?, ?)", (submission.user, submission.key, record.id)))
        text = f"submitted by {submission.user}"
        self._writes.append(("INSERT INTO happenings VALUES (?, ?, 'submitted', ?)", (time, record.id, text)))
        try:
            self.commit()
        finally:
            self._writes.clear()
            self._changed.clear()
        self._meta["last_job"] = int(record.id)
        self._log(record, "submitted", text)

    def add_bill(self, job: str, bill: Bill) -> None:
        self._writes.append(("INSERT INTO bills VALUES (?, ?, ?, ?, ?, ?)", (job, *bill)))

    def note(self, time: float, record: Record, kind: str, text: str) -> None:
        self._writes.append(("INSERT INTO happenings VALUES (?, ?, ?, ?)", (time, record.id, kind, text)))
        self._log(record, kind, text)

    def _log(self, record: Record, kind: str, text: str) -> None:
        self.counts[kind] += 1
        log.info("job %s: %s", record.id, text, extra={"job": record.id, "kind": kind, "cluster": record.site})

    def warn(self, time: float, job: str, kind: str, text: str) -> None:
        self.counts[kind] += 1
        self._writes.append(("INSERT INTO happenings VALUES (?, ?, ?, ?)", (time, job, kind, text)))
        log.warning("job %s: %s", job, text, extra={"job": job, "kind": kind})

    def set(self, key: str, value: Any) -> None:
        self._meta[key] = value
        self._writes.append(("REPLACE INTO meta VALUES (?, ?)", (key, json.dumps(value))))

    def commit(self) -> None:
        """After `DiskFullError` the changes are kept for the next call."""
        if not self._writes and not self._changed:
            return
        with self._store.transaction() as db:
            if int(db.execute("SELECT value FROM meta WHERE key = 'term'").fetchone()[0]) != self._term:
                raise UnavailableError("another service has taken this state folder over")
            for statement, row in self._writes:
                db.execute(statement, row)
            db.executemany(
                "INSERT INTO jobs VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                ((record.id, stored.dump_record(record)) for record in self._changed),
            )
        self._writes.clear()
        self._changed.clear()
        self._ended.clear()

    # Questions. Only `get`, `ended_job` and `ended` see what has not been committed.

    def get(self, key: str, default: Any) -> Any:
        return self._meta.get(key, default)

    def records(self, clouds: Mapping[str, Cloud]) -> list[Record]:
        """In order of arrival."""
        return [stored.load_record(text, clouds) for (text,) in self._read("SELECT record FROM jobs ORDER BY rowid")]

    def job_with_key(self, user: str, key: str) -> str | None:
        return next((job for (job,) in self._read("SELECT id FROM keys WHERE user = ? AND key = ?", user, key)), None)

    def ended_job(self, job: str) -> JobView | None:
        if job in self._ended:
            return self._ended[job]
        rows = self._read("SELECT view FROM history WHERE id = ? ORDER BY rowid DESC LIMIT 1", job)
        return stored.load_view(rows[0][0]) if rows else None

    def ended(self, limit: int, user: str | None) -> list[JobView]:
        query = "SELECT view FROM history WHERE user = coalesce(?, user) ORDER BY rowid DESC LIMIT ?"
        newest = [view for view in reversed(self._ended.values()) if user in (None, view.user)]
        return [*newest, *(stored.load_view(view) for (view,) in self._read(query, user, limit))][:limit]

    def finished(self, limit: int) -> list[tuple[Job, float]]:
        """The last jobs that ran to their ends, the oldest first, with their durations."""
        rows = self._read("SELECT job, duration FROM history WHERE finished ORDER BY rowid DESC LIMIT ?", limit)
        return [(stored.load_job(job), duration) for job, duration in reversed(rows)]

    def history(self) -> Iterable[tuple[Job, JobView, float | None]]:
        """With the archive, which is read last so that no row is missed on its way there."""
        recent = self._read("SELECT job, view, duration FROM history ORDER BY rowid")
        archived = ((row["job"], row["view"], row["duration"]) for row in archived_history(self._store))
        rows = dict.fromkeys([*archived, *recent])
        return ((stored.load_job(job), stored.load_view(view), duration) for job, view, duration in rows)

    def bills(self) -> list[Bill]:
        return [Bill(*row) for _, *row in self._read("SELECT * FROM bills")]

    def happenings(self, limit: int, job: str | None = None) -> list[Happening]:
        """The newest first."""
        where, values = ("WHERE job = ?", (job,)) if job else ("", ())
        rows = self._read(f"SELECT * FROM happenings {where} ORDER BY rowid DESC LIMIT ?", *values, limit)
        return [Happening(*row) for row in rows]

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._store.transaction() as db:
            return db.execute(query, values).fetchall()

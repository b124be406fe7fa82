"""The controller's tables. Changes gather in memory, and `commit` writes them before any cluster is called."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from gpufleet.backends.errors import UnavailableError
from gpufleet.controller.records import JobRecord
from gpufleet.controller.storage import encoding
from gpufleet.controller.storage.archive import archived_rows
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.runs import ADD_RUN, RUNS_VERSION, PastRun, recent_runs
from gpufleet.controller.views import JobEvent, JobView
from gpufleet.estimate.history import JobLife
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
    ],
    [
        """CREATE TABLE team_samples (
            step INTEGER NOT NULL, team TEXT NOT NULL, period INTEGER NOT NULL, samples INTEGER NOT NULL,
            held REAL NOT NULL, waiting REAL NOT NULL, quota REAL NOT NULL, PRIMARY KEY (step, team, period))""",
        # A search of ended jobs reads this alone, and so parses no JSON.
        """CREATE INDEX history_search ON history (
            json_extract(view, '$.end_time'), id, user, json_extract(view, '$.team'), json_extract(view, '$.cluster'),
            json_extract(view, '$.phase'), json_extract(view, '$.name'), json_extract(view, '$.seats'))""",
    ],
    [
        """CREATE TABLE webhook_messages (
            webhook TEXT NOT NULL, id TEXT NOT NULL UNIQUE, job TEXT NOT NULL, time REAL NOT NULL,
            body TEXT NOT NULL)""",
    ],
    RUNS_VERSION,
]
PART, VERSION = "live", len(_VERSIONS)


class JobStore:
    def __init__(self, database: Database) -> None:
        database.migrate(PART, _VERSIONS)
        self.counts: Counter[str] = Counter()
        self._database, self._read = database, database.read
        self._changed: dict[JobRecord, None] = {}
        self._writes: list[tuple[str, tuple[Any, ...]]] = []
        self._meta = {key: json.loads(value) for key, value in self._read("SELECT key, value FROM meta")}
        self._ended: dict[str, JobView] = {}  # not yet committed
        self._term = 0
        self.spent: defaultdict[str, float] = defaultdict(float)  # by cloud, on the rentals that have ended
        for bill in self.bills():
            self.spent[bill.cloud] += bill.cost

    @staticmethod
    def prepare(database: Database) -> None:
        """Before `recover`, which needs the tables, and knows a backup by its never having been written to."""
        if not database.prepare_migration(PART, VERSION):
            database.migrate(PART, _VERSIONS)

    def become_only_writer(self) -> None:
        """From now on, a commit of any earlier service fails."""
        with self._database.transaction() as db:
            (last,) = db.execute("SELECT value FROM meta WHERE key = 'term'").fetchone() or (0,)
            self._term = int(last) + 1
            db.execute("REPLACE INTO meta VALUES ('term', ?)", (self._term,))
            self._meta = {key: json.loads(value) for key, value in db.execute("SELECT key, value FROM meta")}

    # Changes.

    def save(self, record: JobRecord) -> None:
        if record.managed or record.submission:
            self._changed[record] = None

    def move_to_history(self, record: JobRecord, view: JobView, duration: float | None, finished: bool) -> None:
        self._changed.pop(record, None)
        self._ended[record.id] = view
        self._writes.append(("DELETE FROM jobs WHERE id = ?", (record.id,)))
        row = record.id, record.job.user, encoding.dump_job(record.job), encoding.dump_view(view), duration, finished
        self._writes.append(("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?)", row))

    def add_job(self, record: JobRecord, time: float) -> None:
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
        self.spent[bill.cloud] += bill.cost
        self._writes.append(("INSERT INTO bills VALUES (?, ?, ?, ?, ?, ?)", (job, *bill)))

    def add_run(self, run: PastRun) -> None:
        self._writes.append((ADD_RUN, run))

    def add_event(self, time: float, record: JobRecord, kind: str, text: str) -> None:
        self._writes.append(("INSERT INTO happenings VALUES (?, ?, ?, ?)", (time, record.id, kind, text)))
        self._log(record, kind, text)

    def _log(self, record: JobRecord, kind: str, text: str) -> None:
        self.counts[kind] += 1
        log.info("job %s: %s", record.id, text, extra={"job": record.id, "kind": kind, "cluster": record.cluster})

    def add_warning(self, time: float, job: str, kind: str, text: str) -> None:
        self.counts[kind] += 1
        self._writes.append(("INSERT INTO happenings VALUES (?, ?, ?, ?)", (time, job, kind, text)))
        log.warning("job %s: %s", job, text, extra={"job": job, "kind": kind})

    def add_cluster_event(self, time: float, cluster: str, kind: str, text: str) -> None:
        """It belongs to no job."""
        self.counts[kind] += 1
        self._writes.append(("INSERT INTO happenings VALUES (?, '', ?, ?)", (time, kind, f"{cluster}: {text}")))
        log.warning("%s: %s", cluster, text, extra={"cluster": cluster, "kind": kind})

    def add_webhook_message(self, webhook: str, id: str, job: str, time: float, body: str) -> None:
        self._writes.append(("INSERT INTO webhook_messages VALUES (?, ?, ?, ?, ?)", (webhook, id, job, time, body)))

    def remove_webhook_message(self, id: str) -> None:
        self._writes.append(("DELETE FROM webhook_messages WHERE id = ?", (id,)))

    def remove_webhook(self, webhook: str) -> None:
        self._writes.append(("DELETE FROM webhook_messages WHERE webhook = ?", (webhook,)))

    def set(self, key: str, value: Any) -> None:
        self._meta[key] = value
        self._writes.append(("REPLACE INTO meta VALUES (?, ?)", (key, json.dumps(value))))

    def commit(self) -> None:
        """After `DiskFullError` the changes are kept for the next call."""
        if not self._writes and not self._changed:
            return
        with self._database.transaction() as db:
            if int(db.execute("SELECT value FROM meta WHERE key = 'term'").fetchone()[0]) != self._term:
                raise UnavailableError("another service has taken this state folder over")
            for statement, row in self._writes:
                db.execute(statement, row)
            db.executemany(
                "INSERT INTO jobs VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                ((record.id, encoding.dump_record(record)) for record in self._changed),
            )
        self._writes.clear()
        self._changed.clear()
        self._ended.clear()

    # Questions. Only `get`, `ended_job`, `ended` and those about runs see what has not been committed.

    def get(self, key: str, default: Any) -> Any:
        return self._meta.get(key, default)

    def records(self, clouds: Mapping[str, Cloud]) -> list[JobRecord]:
        """In order of arrival."""
        return [encoding.load_record(text, clouds) for (text,) in self._read("SELECT record FROM jobs ORDER BY rowid")]

    def job_with_key(self, user: str, key: str) -> str | None:
        return next((job for (job,) in self._read("SELECT id FROM keys WHERE user = ? AND key = ?", user, key)), None)

    def ended_job(self, job: str) -> JobView | None:
        if job in self._ended:
            return self._ended[job]
        rows = self._read("SELECT view FROM history WHERE id = ? ORDER BY rowid DESC LIMIT 1", job)
        return encoding.load_view(rows[0][0]) if rows else None

    def ended(self, limit: int, user: str | None) -> list[JobView]:
        query = "SELECT view FROM history WHERE user = coalesce(?, user) ORDER BY rowid DESC LIMIT ?"
        newest = [view for view in reversed(self._ended.values()) if user in (None, view.user)]
        return [*newest, *(encoding.load_view(view) for (view,) in self._read(query, user, limit))][:limit]

    def past_jobs(self, limit: int) -> list[JobLife]:
        """The last jobs that have ended, the oldest first."""
        columns = "job, coalesce(duration, 0.0), json_extract(view, '$.end_time'), finished AND duration IS NOT NULL"
        rows = self._read(f"SELECT {columns} FROM history ORDER BY rowid DESC LIMIT ?", limit)
        return [JobLife(encoding.load_job(job), work, end, bool(done)) for job, work, end, done in reversed(rows)]

    def history(self) -> Iterable[tuple[Job, JobView, float | None]]:
        """With the archive, which is read last so that no row is missed on its way there."""
        recent = self._read("SELECT job, view, duration FROM history ORDER BY rowid")
        archived = ((row["job"], row["view"], row["duration"]) for row in archived_rows(self._database, "history"))
        rows = dict.fromkeys([*archived, *recent])
        return ((encoding.load_job(job), encoding.load_view(view), duration) for job, view, duration in rows)

    def webhook_messages(self) -> list[Any]:
        """Each is its webhook, id, job, time and body. The oldest is first."""
        return self._read("SELECT * FROM webhook_messages ORDER BY rowid")

    def uncommitted_runs(self) -> list[PastRun]:
        return [PastRun._make(row) for statement, row in self._writes if statement == ADD_RUN]

    def runs_since(self, time: float) -> list[PastRun]:
        return [*recent_runs(self._database, time), *self.uncommitted_runs()]

    def bills(self) -> list[Bill]:
        return [Bill(*row) for _, *row in self._read("SELECT * FROM bills")]


def job_events(database: Database, limit: int, job: str | None = None) -> list[JobEvent]:
    """The newest first. For any thread."""
    where, values = ("WHERE job = ?", (job, limit)) if job else ("", (limit,))
    rows = database.read(f"SELECT * FROM happenings {where} ORDER BY rowid DESC LIMIT ?", *values)
    return [JobEvent(*row) for row in rows]

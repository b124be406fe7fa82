"""A copy of Slurm's queue that is cheap to keep up to date.

Slurm has no way to ask what has changed, and it locks its queue while it lists it. A short queue is listed at every
poll. A long one is listed seldom, and in between only these jobs are read, one by one: new ones, those on nodes whose
usage has changed, those that depend on a job that has changed, and those that the caller has touched.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from threading import Lock

from gpufleet.backends.slurm.client.cluster import read_settings
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.squeue import SqueueRow, family_of, read_family, read_queue
from gpufleet.formats.hosts import expand_hosts

_ON_NODES = ("CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING")
SHORT_QUEUE = 1000  # records
_LISTED_PER_SECOND = 400  # records of a long queue, on average
_RECORDS_PER_READ = 100  # listing this many takes about as long as reading one job


class QueueCache:
    """A row that has not changed stays the same object."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._families: dict[str, list[SqueueRow]] = {}
        self._records = 0  # when it was last listed
        self._list_at = 0.0
        self._last_id = 0
        self._usage: Mapping[str, str] = {}
        self._on_node: defaultdict[str, set[str]] = defaultdict(set)  # families, some of which may have left
        self._dependents: defaultdict[str, set[str]] = defaultdict(set)
        self._fresh: set[str] | None = set()  # the families that this poll has read, or None for all
        self._touched: set[str] = set()
        self._lock = Lock()

    @property
    def is_long(self) -> bool:
        return self._records > SHORT_QUEUE

    def touch(self, *ids: str) -> None:
        """Have these jobs read again. For any thread."""
        with self._lock:
            self._touched.update(map(family_of, ids))

    def is_fresh(self, row: SqueueRow) -> bool:
        """Whether this poll has read the job."""
        return self._fresh is None or row.family in self._fresh

    def poll(self, usage: Mapping[str, str]) -> list[SqueueRow]:
        """`usage` is from `read_nodes`, which has just been called."""
        self._fresh = set()
        last_id = int(read_settings(self._commands)["NEXT_JOB_ID"]) - 1 if self.is_long else 0
        if self.is_long and time.monotonic() < self._list_at:
            changed = [node for node, text in usage.items() if self._usage.get(node) != text]
            new = range(self._last_id + 1, last_id + 1)
            self._read({*map(str, new[: self._records]), *self._touched, *self._on_nodes(changed)})
        else:
            self._list()
        self._usage, self._last_id = usage, last_id
        return self._rows()

    def read_touched(self) -> list[SqueueRow]:
        if self.is_long:
            self._read(set(self._touched))
        else:
            self._list()
        return self._rows()

    def _rows(self) -> list[SqueueRow]:
        self._touched.clear()
        return [row for rows in self._families.values() for row in rows]

    def _list(self) -> None:
        rows = read_queue(self._commands)
        families = defaultdict(list)
        for row in rows:
            families[row.family].append(row)
        self._families = {job: self._families[job] for job in families if job in self._families}
        self._on_node.clear()
        self._dependents.clear()
        for job, family in families.items():
            self._store(job, family)
        self._fresh, self._records = None, len({row.number for row in rows})
        self._list_at = time.monotonic() + self._records / _LISTED_PER_SECOND

    def _read(self, jobs: set[str]) -> None:
        done: set[str] = set()
        while jobs := jobs - done:
            if len(done) + len(jobs) > self._records // _RECORDS_PER_READ:
                self._list()
                return
            done |= jobs
            jobs = {other for job in sorted(jobs, key=int) for other in self._read_one(job)}
        if self._fresh is not None:
            self._fresh |= done

    def _read_one(self, job: str) -> set[str]:
        """Returns the other jobs that may have changed with it."""
        rows, before = read_family(self._commands, job), self._families.get(job, [])
        if rows and rows[0].family != job:  # a task of an array has been given an id of its own
            return {rows[0].family}
        self._store(job, rows)
        if _states(rows) == _states(before):
            return set()
        # A job that has come to a node may have taken the place of one like it, which leaves the usage as it was.
        known = {row.id for row in before if row.state == "RUNNING"}
        nodes = (node for row in rows if row.state == "RUNNING" and row.id not in known for node in _nodes_of(row))
        return self._on_nodes(nodes) | self._dependents.get(job, set())

    def _store(self, job: str, rows: list[SqueueRow]) -> None:
        if not rows:
            self._families.pop(job, None)
            return
        known = {row.id: row for row in self._families.get(job, ())}
        self._families[job] = [old if (old := known.get(row.id)) == row and old else row for row in rows]
        for row in rows:
            if row.state in _ON_NODES:
                for node in _nodes_of(row):
                    self._on_node[node].add(job)
            if row.dependency:
                for parent in re.findall(r"(?<=:)\d+", row.dependency):
                    self._dependents[parent].add(job)

    def _on_nodes(self, nodes: Iterable[str]) -> set[str]:
        jobs = {job for node in nodes for job in self._on_node.get(node, ())}
        return {job for job in jobs if any(row.state in _ON_NODES for row in self._families.get(job, ()))}


def _states(rows: list[SqueueRow]) -> list[tuple[str, str]]:
    return [(row.id, row.state) for row in rows]


def _nodes_of(row: SqueueRow) -> list[str]:
    return expand_hosts(row.nodes)

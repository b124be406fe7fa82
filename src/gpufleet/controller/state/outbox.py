"""Calls to backends that wait until the decisions behind them are on disk."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from gpufleet.backends.base import Backend
from gpufleet.backends.errors import UnreachableError
from gpufleet.controller.clusters.worker import BackendWorker, Call, Failure, Operation
from gpufleet.controller.records import JobRecord
from gpufleet.controller.state.work_queue import WorkQueue

DISK_FULL = "the service's disk is full"


class Outbox:
    def __init__(self, queue: WorkQueue) -> None:
        self._queue = queue
        self._operations: defaultdict[str, list[Operation]] = defaultdict(list)
        self._notices: defaultdict[str, dict[str, Call | None]] = defaultdict(dict)

    def add(self, cluster: str, operation: Operation) -> None:
        self._operations[cluster].append(operation)

    def add_for(
        self,
        record: JobRecord,
        call: Call,
        on_done: Callable[[Failure | None], None] = lambda failure: None,
        needs_commit: bool = False,
    ) -> None:
        """The job's reports are ignored until this is done, since earlier ones do not show its effect."""

        def done(failure: Failure | None) -> None:
            record.pending_operations -= 1
            self._queue.add(record)
            on_done(failure)

        record.pending_operations += 1
        self.add(record.cluster, Operation(call, done, needs_commit=needs_commit))
        self._notices[record.cluster][record.name], record.published_reason = None, ""

    def set_pending_reason(self, record: JobRecord, reason: str, by_limit: bool = False) -> None:
        def show(backend: Backend) -> None:
            (backend.set_held_by_limit if by_limit else backend.set_pending_reason)(record.name, reason)

        self._notices[record.cluster][record.name] = show

    def forget(self, cluster: str, name: str) -> None:
        self._notices[cluster][name] = lambda backend: backend.forget(name)

    def flush(self, workers: Mapping[str, BackendWorker], disk_full: bool) -> None:
        """On a full disk jobs can still be stopped. Clusters are not told to forget endings that are not recorded."""
        for name, worker in workers.items():
            notices = {} if disk_full else self._notices.pop(name, {})
            operations = []
            for operation in self._operations.pop(name, ()):
                if disk_full and operation.needs_commit:
                    operation.on_done(UnreachableError(DISK_FULL))
                else:
                    operations.append(operation)
            if operations or notices:
                worker.send(operations, notices)

"""The thread that talks to one backend: it carries out operations, and then polls, so a report shows their effect."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from gpufleet.backends.base import Backend, NodeReport, Report
from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.controller.clusters.shadow import ShadowBackend
from gpufleet.model.errors import InputError
from gpufleet.model.rules import Hosts
from gpufleet.model.slurm import SlurmSite

log = logging.getLogger("gpufleet.live")

_OPERATIONS_PER_POLL = 32  # times the number that the backend can run at once
_NOTICES_AT_ONCE = 4  # likewise

Failure = RefusedError | UnreachableError
Call = Callable[[Backend], None]


@dataclass(slots=True)
class Operation:
    """`call` runs on the worker's thread, and `on_done` in the control loop."""

    call: Call
    on_done: Callable[[Failure | None], None] = lambda failure: None
    first: bool = False  # it runs alone, before the rest of its batch
    needs_commit: bool = False  # it must not run unless the decision is on disk


@dataclass(slots=True)
class PollResult:
    outcomes: list[tuple[Operation, Failure | None]]
    report: Report | None
    error: str
    backend_replaced: bool


class BackendWorker:
    def __init__(self, backend: Backend, wake: threading.Event, on_result: Callable[[], None]) -> None:
        self.backend, self.name, self.wake = backend, backend.setup.name, wake
        self.simulated = isinstance(backend, ShadowBackend)
        self.results: deque[PollResult] = deque()
        # The control loop sets these three, from the results.
        self.report: Report | None = None  # the last that came
        self.error = "it has not answered yet"
        self.polled = False
        self._on_result, self._replacements = on_result, deque[Backend]()
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"gpufleet-{self.name}", daemon=True)
        self._unreachable: UnreachableError | None = None
        self._operations: deque[Operation] = deque()
        self._notices: dict[str, Call] = {}

    @property
    def nodes(self) -> tuple[NodeReport, ...]:
        return self.report.nodes if self.report else ()

    @property
    def slurm(self) -> SlurmSite | None:
        return self.report.slurm if self.report else None

    @property
    def hosts(self) -> Hosts:
        return self.report.hosts if self.report else {}

    def send(self, operations: Iterable[Operation], notices: Mapping[str, Call | None]) -> None:
        """Notices are calls that may be lost, by job. Each replaces the job's earlier one, and None withdraws that."""
        with self._lock:
            self._operations += operations
            for job, notice in notices.items():
                self._notices.pop(job, None)
                if notice:
                    self._notices[job] = notice
        self.wake.set()

    def replace_backend(self, backend: Backend) -> None:
        """It takes over before the next operation."""
        self._replacements.append(backend)
        self.wake.set()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self.wake.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping.is_set():
            self.cycle()
            if not (self._operations or self._notices or self._stopping.is_set()):
                self.wake.wait(self.backend.interval)
        for backend in (self.backend, *self._replacements):
            backend.close()

    def cycle(self) -> None:
        self.wake.clear()
        if self._replacements:
            # It is polled before other threads can see it, since they read jobs against its nodes.
            backend = self._replacements.popleft()
            result = PollResult([], *self._poll(backend), backend_replaced=True)
            old, self.backend = self.backend, backend
            old.close()
            self.wake.set()
        else:
            result = PollResult(self._run_operations(), *self._poll(self.backend), backend_replaced=False)
        self.results.append(result)
        self._on_result()

    def _run_operations(self) -> list[tuple[Operation, Failure | None]]:
        with self._lock:
            count = min(len(self._operations), _OPERATIONS_PER_POLL * self.backend.parallel)
            batch = [self._operations.popleft() for _ in range(count)]
        outcomes = [(each, self._try_all([each.call])[0]) for each in batch if each.first]
        rest = [each for each in batch if not each.first]
        outcomes += zip(rest, self._try_all([each.call for each in rest]), strict=True)
        if not batch:
            self._send_notices()
        return outcomes

    def _send_notices(self) -> None:
        """Until there is something more urgent, or a poll is due."""
        poll_at = time.monotonic() + self.backend.interval
        while self._notices:
            with self._lock:
                jobs = list(islice(self._notices, _NOTICES_AT_ONCE * self.backend.parallel))
                notices = [self._notices.pop(job) for job in jobs]
            self._try_all(notices)
            if self._unreachable or self.wake.is_set() or time.monotonic() >= poll_at:
                return

    def _try_all(self, calls: list[Call]) -> list[Failure | None]:
        self._unreachable = None
        if min(self.backend.parallel, len(calls)) <= 1:
            return [self._try(call) for call in calls]
        with ThreadPoolExecutor(self.backend.parallel, self._thread.name) as pool:
            return list(pool.map(self._try, calls))

    def _try(self, call: Call) -> Failure | None:
        if not self.backend.setup.leading():
            return UnreachableError("this replica no longer leads")
        if self._unreachable:  # or each call of the batch would wait out its own timeout
            return self._unreachable
        try:
            call(self.backend)
        except UnreachableError as error:
            self._unreachable = error
            return error
        except RefusedError as error:
            return error
        except InputError as error:
            return RefusedError(str(error))
        except Exception as error:  # one odd job must not end the scheduling of all
            log.exception("an operation on %s failed", self.name, extra={"cluster": self.name})
            return RefusedError(f"gpufleet failed: {error!r}")
        return None

    def _poll(self, backend: Backend) -> tuple[Report | None, str]:
        try:
            return backend.poll(), ""
        except (UnreachableError, RefusedError, InputError) as error:
            return None, str(error) or "no answer"
        except Exception as error:
            log.exception("polling %s failed", self.name, extra={"cluster": self.name})
            return None, f"gpufleet failed: {error!r}"

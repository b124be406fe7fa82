"""One backend as the driver sees it: orders go in, and answers come back with a report that is newer than they are."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from gpufleet.backends.base import Backend, NodeReport, Report
from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.model.errors import InputError

log = logging.getLogger("gpufleet.live")

_BATCH = 32  # orders for each that can run at once, between two looks
_NOTICES = 4  # and likewise notices, which wait for a batch with no orders

Fault = RefusedError | UnreachableError


@dataclass(slots=True)
class Order:
    """`act` runs on the site's thread, and `then` on the driver's. Orders that go `first` run alone, in turn."""

    act: Callable[[], None]
    then: Callable[[Fault | None], None]
    first: bool = False
    needs_commit: bool = False  # it must not be given unless the decision is on disk


@dataclass(slots=True)
class Answer:
    outcomes: list[tuple[Order, Fault | None]]
    report: Report | None
    trouble: str


class Site:
    def __init__(self, backend: Backend, wake: threading.Event, answered: Callable[[], None]) -> None:
        self.backend, self.name = backend, backend.setup.name
        # These three are the driver's.
        self.report: Report | None = None  # the last that came
        self.trouble = "it has not answered yet"
        self.heard = False
        self.answers: deque[Answer] = deque()
        self._wake, self._answered = wake, answered
        self._lock = threading.Lock()
        self._silence: UnreachableError | None = None
        self._orders: deque[Order] = deque()
        self._notices: dict[str, Callable[[], None]] = {}
        self._pool = ThreadPoolExecutor(backend.parallel, f"gpufleet-{self.name}") if backend.parallel > 1 else None

    @property
    def nodes(self) -> tuple[NodeReport, ...]:
        return self.report.nodes if self.report else ()

    def give(self, orders: list[Order]) -> None:
        with self._lock:
            self._orders += orders
        self._wake.set()

    def post(self, notices: dict[str, Callable[[], None] | None]) -> None:
        """Small things that may be lost. A job's replaces or withdraws its earlier one."""
        with self._lock:
            for job, notice in notices.items():
                self._notices.pop(job, None)
                if notice:
                    self._notices[job] = notice
        self._wake.set()

    def serve(self, closing: threading.Event) -> None:
        while not closing.is_set():
            self._wake.clear()
            self.cycle()
            if not self._orders and not self._notices:
                self._wake.wait(self.backend.interval)
        if self._pool:
            self._pool.shutdown()
        self.backend.close()

    def wake(self) -> None:
        self._wake.set()

    def cycle(self) -> None:
        parallel = self.backend.parallel
        with self._lock:
            orders = [self._orders.popleft() for _ in range(min(len(self._orders), _BATCH * parallel))]
            jobs = [] if orders else list(islice(self._notices, _NOTICES * parallel))
            notices = [self._notices.pop(job) for job in jobs]
        outcomes = [(order, self._try(order.act, alone=True)) for order in orders if order.first]
        rest = [order for order in orders if not order.first]
        self._silence = None
        faults = (self._pool.map if self._pool else map)(self._try, [*(order.act for order in rest), *notices])
        outcomes += zip(rest, list(faults), strict=False)
        self.answers.append(Answer(outcomes, *self._look()))
        self._answered()

    def _try(self, act: Callable[[], None], alone: bool = False) -> Fault | None:
        """After one silence the rest of the batch is not tried, or each would wait out its own timeout."""
        if not self.backend.setup.leading():
            return UnreachableError("this replica no longer leads")
        if not alone and self._silence:
            return self._silence
        try:
            act()
        except UnreachableError as error:
            self._silence = error
            return error
        except RefusedError as error:
            return error
        except InputError as error:
            return RefusedError(str(error))
        except Exception as error:  # one odd job must not end the scheduling of all
            log.exception("an order to %s failed", self.name, extra={"cluster": self.name})
            return RefusedError(f"gpufleet failed: {error!r}")
        return None

    def _look(self) -> tuple[Report | None, str]:
        try:
            return self.backend.poll(), ""
        except (UnreachableError, RefusedError, InputError) as error:
            return None, str(error) or "no answer"
        except Exception as error:
            log.exception("looking at %s failed", self.name, extra={"cluster": self.name})
            return None, f"gpufleet failed: {error!r}"

"""Keeps those who watch a large fleet from taking the scheduler's time."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

_REST = 40  # results are kept for this many times the CPU time that they took together
_OLDEST = 15.0  # and for no longer than this many seconds

Result = TypeVar("Result")


class SharedResults:
    """Results that read every job or node. They are dropped together, so in a small fleet they are always new."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._results: dict[Hashable, Any] = {}
        self._since, self._cost, self._computing = -math.inf, 0.0, False

    def get(self, key: Hashable, compute: Callable[[], Result], newer_than: float = -math.inf) -> Result:
        """`compute` may get other results. `newer_than` is on the monotonic clock."""
        since, results = self._since, self._results
        if self._is_fresh(since, newer_than) and key in results:  # so it does not wait while another is computed
            return cast(Result, results[key])
        with self._lock:
            if self._computing:
                return self._result(key, compute)
            if not self._is_fresh(self._since, newer_than):
                self._results, self._since, self._cost = {}, time.monotonic(), 0.0
            began = time.thread_time()
            self._computing = True
            try:
                return self._result(key, compute)
            finally:
                self._computing = False
                self._cost += time.thread_time() - began

    def _is_fresh(self, since: float, newer_than: float) -> bool:
        return since > newer_than and time.monotonic() < since + min(_REST * self._cost, _OLDEST)

    def _result(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._results:
            self._results[key] = compute()
        return cast(Result, self._results[key])

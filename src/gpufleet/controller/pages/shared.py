"""Keeps those who watch a large fleet from taking the scheduler's time."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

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
        with self._lock:
            if self._computing:
                return self._result(key, compute)
            now, began = time.monotonic(), time.thread_time()
            if self._since <= newer_than or now >= self._since + min(_REST * self._cost, _OLDEST):
                self._results, self._since, self._cost = {}, now, 0.0
            self._computing = True
            try:
                return self._result(key, compute)
            finally:
                self._computing = False
                self._cost += time.thread_time() - began

    def _result(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._results:
            self._results[key] = compute()
        result: Result = self._results[key]
        return result

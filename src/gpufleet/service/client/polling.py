"""Polls the service, less often as time passes, and through its restarts."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpufleet.service.errors import ServiceError

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_LONGEST_OUTAGE = 300.0
_TEMPORARY = (0, 429, 502, 503, 504)  # no answer, or one from a busy service or the proxy of an absent one


class Poller:
    def __init__(self) -> None:
        self._began = self._last_answer = time.monotonic()

    def pause(self, at_most: float = math.inf) -> None:
        """Longer as time passes, so that a sweep's hundred pollers stay within their user's rate."""
        time.sleep(min(_SHORTEST_PAUSE + (time.monotonic() - self._began) / 10, _LONGEST_PAUSE, at_most))

    @contextmanager
    def ignoring_outages(self) -> Iterator[None]:
        """Jobs outlive their service, so a call that finds none is dropped, to be made again."""
        try:
            yield
        except ServiceError as error:
            if error.status not in _TEMPORARY or time.monotonic() > self._last_answer + _LONGEST_OUTAGE:
                raise
        else:
            self._last_answer = time.monotonic()

"""The runner on this machine's cores."""

import signal
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from gpufleet.model.errors import InputError
from gpufleet.study.runner.calls import Function, ItemT, Key, ResultT, Runner, SharedT, Work

_SECONDS_BETWEEN_REPORTS = 0.25
_IDLE_SECONDS = 300  # after which a worker ends, as it must if its parent was killed
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

# A row for each worker, in a file that all processes map: how far its call is, and whether it should stop.
_SLOT = np.dtype([("share", np.float64), ("stop", np.bool_)])


class _StoppedError(Exception):
    """Raised inside a call, at its next report of progress."""


@contextmanager
def on_processes(workers: int, head_start: float) -> Iterator[Runner]:
    """The first `head_start` CPU-seconds are spent in this process, so that a small task waits for no worker."""
    ignore_interrupts = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    executor = ProcessPoolExecutor(workers, timeout=_IDLE_SECONDS, env=_ONE_THREAD, **ignore_interrupts)
    with TemporaryDirectory(prefix="gpufleet-", ignore_cleanup_errors=True) as folder:
        try:
            yield _ProcessRunner(executor, workers, Path(folder, "slots"), time.process_time() + head_start)
        except BaseException as error:
            executor.shutdown(kill_workers=True)
            if isinstance(error, BrokenExecutor):
                message = "A worker process was killed, perhaps for want of memory. Try fewer --workers."
                raise InputError(message) from None
            raise
        executor.shutdown()


class _ProcessRunner(Runner):
    def __init__(self, executor: Any, workers: int, path: Path, alone_until: float) -> None:
        self._executor, self._path, self._alone_until = executor, path, alone_until
        self._slots = np.memmap(path, _SLOT, "w+", shape=workers)
        self._running: dict[Future[Any], tuple[Key, int]] = {}

    def results(
        self, function: Function[SharedT, ItemT, ResultT], shared: SharedT, work: Work[ItemT]
    ) -> Iterator[tuple[Key, ResultT]]:
        yield from self._alone(function, shared, work)
        failed: set[Key] = set()
        while work.needed:
            self._keep_busy(function, shared, self._wanted(work, failed))
            for future in self._finished(work):
                key, _ = self._running.pop(future)
                if (error := future.exception()) is None:
                    work.finish(key)
                    yield key, future.result()
                elif not isinstance(error, _StoppedError):
                    if key in work.needed:
                        raise error
                    failed.add(key)  # a guess must not change the outcome, so it fails only once it is needed
        self._slots["stop"] = True
        wait(self._running)
        self._running.clear()

    def _alone(
        self, function: Function[SharedT, ItemT, ResultT], shared: SharedT, work: Work[ItemT]
    ) -> Iterator[tuple[Key, ResultT]]:
        """Makes calls here during the head start, and while there is only one to make."""

        def advance(key: Key, share: float) -> None:
            if is_shareable and time.process_time() >= self._alone_until:
                raise _StoppedError
            work.advance(key, share)

        with suppress(_StoppedError):
            while work.needed:
                key, item = next(iter(work.needed.items()))
                is_shareable = len(work.needed) > 1 or any(work.guesses())
                advance(key, 0.0)
                result = function(shared, item, partial(advance, key))
                work.finish(key)
                yield key, result

    def _wanted(self, work: Work[ItemT], failed: set[Key]) -> dict[Key, ItemT]:
        """One for each worker. A guess gives way as soon as a needed call lacks one."""
        wanted: dict[Key, ItemT] = {}
        for key, item in chain(work.needed.items(), (each for each in work.guesses() if each[0] not in failed)):
            wanted[key] = item
            if len(wanted) == len(self._slots):
                break
        return wanted

    def _keep_busy(
        self, function: Function[SharedT, ItemT, ResultT], shared: SharedT, wanted: dict[Key, ItemT]
    ) -> None:
        slots = dict(self._running.values())
        for key, slot in slots.items():
            self._slots["stop"][slot] = key not in wanted
        free = set(range(len(self._slots))) - set(slots.values())
        for slot, key in zip(free, (key for key in wanted if key not in slots), strict=False):
            self._slots[slot] = 0.0, False
            self._running[self._executor.submit(_call, function, shared, wanted[key], self._path, slot)] = key, slot

    def _finished(self, work: Work[ItemT]) -> set[Future[Any]]:
        """Waits for at least one, and passes on the workers' progress meanwhile."""
        while not (done := wait(self._running, _SECONDS_BETWEEN_REPORTS, FIRST_COMPLETED).done):
            for key, slot in self._running.values():
                work.advance(key, float(self._slots["share"][slot]))
        return done


def _call(function: Function[SharedT, ItemT, ResultT], shared: SharedT, item: ItemT, path: Path, slot: int) -> ResultT:
    slots = np.memmap(path, _SLOT, "r+")

    def advance(share: float) -> None:
        if slots["stop"][slot]:
            raise _StoppedError
        slots["share"][slot] = share

    advance(0.0)
    return function(shared, item, advance)

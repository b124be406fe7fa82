"""Makes many independent calls: in this process, on local cores, or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from gpufleet.model.errors import InputError

SharedT = TypeVar("SharedT")
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_MOST_WORKERS = 1024


class Runner:
    """Makes each call in this process, in turn."""

    here = True

    def as_completed(
        self, function: Callable[[SharedT, ItemT], ResultT], shared: SharedT, items: Sequence[ItemT]
    ) -> Iterator[tuple[int, ResultT]]:
        """Each item's position with `function(shared, item)`. What is large and common to all goes in `shared`."""
        for position, item in enumerate(items):
            yield position, function(shared, item)

    def map(
        self, function: Callable[[SharedT, ItemT], ResultT], shared: SharedT, items: Sequence[ItemT]
    ) -> list[ResultT]:
        results = dict(self.as_completed(function, shared, items))
        return [results[position] for position in range(len(items))]


class _ProcessRunner(Runner):
    here = False

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def as_completed(
        self, function: Callable[[SharedT, ItemT], ResultT], shared: SharedT, items: Sequence[ItemT]
    ) -> Iterator[tuple[int, ResultT]]:
        from joblib import Parallel, delayed

        parallel = Parallel(self._workers, return_as="generator_unordered", batch_size=1)
        try:
            yield from parallel(delayed(_numbered)(function, shared, *each) for each in enumerate(items))
        except BrokenExecutor:
            raise InputError("A worker process was killed, perhaps for want of memory. Try fewer --workers.") from None


def _numbered(
    function: Callable[[Any, Any], ResultT], shared: object, position: int, item: object
) -> tuple[int, ResultT]:
    return position, function(shared, item)


@contextmanager
def open_runner(workers: int | None = None, dask: str | None = None) -> Iterator[Runner]:
    """On the Dask scheduler at the address `dask`, or else on `workers` processes, by default one for each core."""
    if workers is not None and not 1 <= workers <= _MOST_WORKERS:
        raise InputError(f"--workers cannot be {workers}. Give 1 to {_MOST_WORKERS:,}.")
    if dask is None:
        from joblib import cpu_count

        count = workers or cpu_count()
        yield _ProcessRunner(count) if count > 1 else Runner()
    elif workers is not None:
        raise InputError("--workers counts local processes, and --dask uses none. Leave one out.")
    else:
        from gpufleet.study.runner.dask import connect

        with connect(dask) as runner:
            yield runner

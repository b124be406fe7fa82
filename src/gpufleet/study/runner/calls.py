"""Makes many independent calls: in this process or on local cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, TypeVar

from gpufleet.model.errors import InputError

SharedT = TypeVar("SharedT")
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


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


class ProcessRunner(Runner):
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

"""Tunes Python's garbage collector for code that keeps many small objects and makes next to no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections(objects_between: int = 2_000_000) -> Iterator[None]:
    """Collect only after this many new objects, in the whole process. The default suits a replay."""
    thresholds = gc.get_threshold()
    gc.set_threshold(objects_between, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

"""Chooses where calls are made."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpufleet.model.errors import InputError
from gpufleet.study.runner.calls import ProcessRunner, Runner

_MOST_WORKERS = 1024


@contextmanager
def open_runner(workers: int | None = None, dask: str | None = None) -> Iterator[Runner]:
    """On the Dask scheduler at the address `dask`, or else on `workers` processes, by default one for each core."""
    if workers is not None and not 1 <= workers <= _MOST_WORKERS:
        raise InputError(f"--workers cannot be {workers}. Give 1 to {_MOST_WORKERS:,}.")
    if dask is None:
        from joblib import cpu_count

        count = workers or cpu_count()
        yield ProcessRunner(count) if count > 1 else Runner()
    elif workers is not None:
        raise InputError("--workers counts local processes, and --dask uses none. Leave one out.")
    else:
        from gpufleet.study.runner.dask import connect

        with connect(dask) as runner:
            yield runner

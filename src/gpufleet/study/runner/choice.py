"""Chooses where calls are made."""

from contextlib import AbstractContextManager, nullcontext

from gpufleet.formats.trace import Trace
from gpufleet.model.errors import InputError
from gpufleet.study.runner.calls import Runner

_MOST_WORKERS = 1024
_HEAD_START = 1.5  # CPU-seconds, which is about what a worker takes to start
_JOBS_WORTH_PROCESSES = 20_000  # one replay of so many takes longer than that


def open_runner(trace: Trace, workers: int | None = None, dask: str | None = None) -> AbstractContextManager[Runner]:
    """On the Dask scheduler at the address `dask`, or else on `workers` processes.

    By default there is one for each core that this process may use, which in a container is its CPU limit.
    """
    if workers is not None and not 1 <= workers <= _MOST_WORKERS:
        raise InputError(f"--workers cannot be {workers}. Give 1 to {_MOST_WORKERS:,}.")
    if dask is not None:
        from gpufleet.study.runner.dask import connect

        if workers is not None:
            raise InputError("--workers counts local processes, and --dask uses none. Leave one out.")
        return connect(dask)

    from joblib import cpu_count

    from gpufleet.study.runner.processes import on_processes

    count, may_be_quick = workers or cpu_count(), workers is None and len(trace.jobs) < _JOBS_WORTH_PROCESSES
    return on_processes(count, _HEAD_START * may_be_quick) if count > 1 else nullcontext(Runner())

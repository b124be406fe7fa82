"""The runner on a Dask cluster."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from gpufleet.model.errors import InputError
from gpufleet.study.runner.calls import Function, ItemT, Key, ResultT, Runner, SharedT, Work

_SECONDS_FOR_A_WORKER = 300  # an adaptive cluster starts its first only when there is work


class _DaskRunner(Runner):
    def __init__(self, client: Any, as_completed: Any) -> None:
        self._client, self._as_completed = client, as_completed
        self._sent: tuple[object, Any] | None = None

    def results(
        self, function: Function[SharedT, ItemT, ResultT], shared: SharedT, work: Work[ItemT]
    ) -> Iterator[tuple[Key, ResultT]]:
        """It makes no guesses, since a cluster's idle cores are not ours to use up."""
        if self._sent is None or self._sent[0] is not shared:
            # A task, since the scheduler can run that again. Scattered data would be lost with its worker.
            self._sent = shared, self._client.submit(pickle.loads, pickle.dumps(shared), pure=False)
        sent, keys = self._sent[1], dict[str, Key]()
        finished = self._as_completed(loop=self._client.loop)
        while work.needed:
            if len(keys) < len(work.needed):
                running = set(keys.values())
                new = [key for key in work.needed if key not in running]
                # Pickled, or Dask would take items apart in search of tasks.
                calls = [pickle.dumps((function, work.needed[key])) for key in new]
                futures = self._client.map(_call, calls, shared=sent, pure=False)
                keys |= zip((future.key for future in futures), new, strict=True)
                finished.update(futures)
            future = next(finished)
            key, result = keys.pop(future.key), future.result()
            future.release()
            work.finish(key)
            yield key, result


def _call(call: bytes, shared: object) -> Any:
    function, item = pickle.loads(call)
    return function(shared, item, None)


@contextmanager
def connect(address: str) -> Iterator[Runner]:
    try:
        import dask
        import distributed
    except ImportError:
        raise InputError("--dask needs Dask. In gpufleet's folder, run: pip install '.[dask]'") from None
    api: Any = distributed
    try:
        client = api.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address} ({error}). Check --dask.") from None
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GiB"}):
        _check_version(client, address)
        try:
            yield _DaskRunner(client, api.as_completed)
        except api.KilledWorker:
            raise InputError("One replay killed several Dask workers. Give each more memory.") from None
        except api.client.FutureCancelledError:
            raise InputError(f"The Dask scheduler at {address} was lost. Run the command again to resume.") from None


def _check_version(client: Any, address: str) -> None:
    try:
        theirs = client.submit(version, "gpufleet", pure=False).result(_SECONDS_FOR_A_WORKER)
    except TimeoutError:
        raise InputError(f"No worker of the Dask scheduler at {address} is free. Start one.") from None
    except PackageNotFoundError:
        theirs = "none"
    if theirs != version("gpufleet"):
        raise InputError(f"The Dask workers need gpufleet {version('gpufleet')}, and have {theirs}. Install it there.")

"""Takes up edits of the fleet file while the service runs."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from watchfiles import watch

from gpufleet.backends.errors import UnavailableError
from gpufleet.formats.backends.live_fleet import LiveFleet
from gpufleet.formats.files import recording_reads
from gpufleet.formats.fleet import read_live_fleet
from gpufleet.model.errors import InputError

log = logging.getLogger("gpufleet.service")

_QUIET = 0.5  # seconds for which the files must stay the same, so that one that is half written is not taken up
_LOOK_EVERY_MS = 5000  # also without an event, since a network file system sends none


class FleetFileWatcher:
    """It follows the files that the fleet file names too. `error` is why their present content is not in force."""

    def __init__(self, path: Path) -> None:
        self.error = ""
        self._path, self._lock, self._stop = path.absolute(), threading.Lock(), threading.Event()
        self._versions: dict[Path, object] = {self._path: None}

    def read(self) -> LiveFleet:
        before = _versions_of(self._versions)
        with recording_reads() as paths:
            try:
                return read_live_fleet(self._path)
            finally:
                now = _versions_of([self._path, *map(Path, paths)])
                self._versions = {path: before.get(path, version) for path, version in now.items()}

    def reload(self, apply: Callable[[LiveFleet], None]) -> None:
        with self._lock:
            try:
                apply(self.read())
            except UnavailableError:
                pass  # the service is stopping, and has said why
            except Exception as error:  # no edit may end the service
                foreseen = isinstance(error, InputError)
                self.error = str(error) if foreseen else repr(error)
                log.error("the fleet file is refused, and the old settings stay: %s", self.error, exc_info=not foreseen)
            else:
                self.error = ""
                log.info("the fleet file is reloaded")

    @contextmanager
    def watching(self, apply: Callable[[LiveFleet], None]) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, args=(apply,), name="gpufleet-reload", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()

    def _watch(self, apply: Callable[[LiveFleet], None]) -> None:
        try:
            while self._wait_for_edit():
                self.reload(apply)
        except Exception as error:
            self.error = f"Edits are no longer noticed ({error}). Send the service SIGHUP after each."
            log.exception(self.error)

    def _wait_for_edit(self) -> bool:
        """Folders are watched, since editors replace a file, and Kubernetes swaps a link on the way to it."""
        folders = {each.parent for path in self._versions for each in (path, path.resolve())}
        for _ in watch(
            *filter(Path.is_dir, folders),
            watch_filter=None,
            recursive=False,
            stop_event=self._stop,
            rust_timeout=_LOOK_EVERY_MS,
            yield_on_timeout=True,
        ):
            found = _versions_of(self._versions)
            while found != self._versions and not self._stop.wait(_QUIET):
                earlier, found = found, _versions_of(self._versions)
                if found == earlier != self._versions:
                    return True
        return False


def _versions_of(paths: Iterable[Path]) -> dict[Path, object]:
    versions: dict[Path, object] = dict.fromkeys(paths)
    for path in versions:
        with suppress(OSError):
            status = path.stat()
            versions[path] = status.st_ino, status.st_ctime_ns, status.st_size
    return versions

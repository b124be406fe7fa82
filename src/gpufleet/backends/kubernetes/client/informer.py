"""A local copy of all objects of one kind, kept current by a thread that lists them and then watches."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.kubernetes.client.api import Api, StatusError, Stream
from gpufleet.translate.kubernetes.objects import Object

_PAGE = 500
_LAG = 10.0  # seconds for which the watch may lag behind a write, before it is restarted
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0

Predicate = Callable[[Object | None], bool]
"""Whether an object, or its absence, shows the effect of a write."""


class Change(NamedTuple):
    """An object that is `gone` is given as it was last seen."""

    raw: Object
    gone: bool


class Informer:
    """It lists again every `resync` seconds, which finds what a watch has missed.

    An `optional` kind is empty while the cluster does not define it.
    """

    def __init__(self, api: Api, path: str, wake: Callable[[], None], resync: float, optional: bool = False) -> None:
        self._api, self._path, self._wake, self._resync = api, path, wake, resync
        self._optional = optional
        self._condition, self._closing = threading.Condition(), threading.Event()
        self._objects: dict[str, Object] = {}  # by uid, as are the next two
        self._changes: dict[str, Change] = {}
        self._expected: dict[str, Predicate] = {}
        self._synced, self._error = False, ""
        self._stream: Stream | None = None
        self._thread = threading.Thread(target=self._run, name=f"gpufleet{path}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self.restart()

    def restart(self) -> None:
        with self._condition:
            if self._stream:
                self._synced = False
                self._stream.interrupt()

    def move_to(self, path: str) -> None:
        """Follow the same objects under another version of their API."""
        self._path = path
        self.restart()

    def expect(self, uid: str, test: Predicate) -> None:
        """Make `wait_for_sync` wait until the object shows a write that has just been made."""
        with self._condition:
            if not test(self._objects.get(uid)):
                self._expected[uid] = test

    def wait_for_sync(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._synced or self._error)
            if not self._condition.wait_for(lambda: not self._expected or self._error, _LAG):
                self.restart()
                raise UnreachableError("the API server's watch has fallen behind")
            if self._error:
                raise UnreachableError(self._error)

    def changes(self) -> Iterable[Change]:
        """The changes since the last call."""
        with self._condition:
            changes, self._changes = self._changes, {}
        return changes.values()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while not self._closing.is_set():
            try:
                if version := self._list():
                    pause = _FIRST_PAUSE
                    self._watch(version)
            except (UnreachableError, RefusedError) as error:
                self._set(synced=False, error=str(error))
            self._closing.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._set(synced=False, error="it has been closed")

    def _list(self) -> str:
        """Returns the version to watch from, or nothing if the kind is not defined."""
        with self._condition:
            shown = dict(self._expected)  # a list shows every write that was made before it was requested
        objects: dict[str, Object] = {}
        place: Object = {}
        try:
            while not place or place.get("continue"):
                page = self._api.get(self._path, 60, limit=_PAGE, **{"continue": place.get("continue")})
                objects |= {raw["metadata"]["uid"]: raw for raw in page["items"]}
                place = page["metadata"]
        except StatusError as error:
            if not (self._optional and error.status == 404):
                raise
        with self._condition:
            for uid in self._objects.keys() - objects.keys():
                self._store(self._objects[uid], gone=True)
            for uid, raw in objects.items():
                if uid not in self._objects or _version(self._objects[uid]) != _version(raw):
                    self._store(raw, gone=False)
            self._expected = {uid: test for uid, test in self._expected.items() if shown.get(uid) is not test}
            self._set(synced=True, error="")
        return str(place.get("resourceVersion", ""))

    def _watch(self, version: str) -> None:
        with self._api.watch(self._path, self._resync, resourceVersion=version) as stream:
            self._stream = stream
            try:
                for event in () if self._closing.is_set() else stream:
                    if event["type"] == "ERROR":
                        raise UnreachableError("the watch has ended")
                    with self._condition:
                        self._store(event["object"], gone=event["type"] == "DELETED")
                    self._wake()
            except UnreachableError:  # the next list finds out whether the server is down
                self._set(synced=False, error="")
            finally:
                with self._condition:
                    self._stream = None

    def _store(self, raw: Object, gone: bool) -> None:
        uid = raw["metadata"]["uid"]
        raw["metadata"].pop("managedFields", None)  # half of an object's size
        self._changes[uid] = Change(raw, gone)
        if gone:
            self._objects.pop(uid, None)
        else:
            self._objects[uid] = raw
        if uid in self._expected and (gone or self._expected[uid](raw)):
            del self._expected[uid]
            if not self._expected:
                self._condition.notify_all()

    def _set(self, synced: bool, error: str) -> None:
        with self._condition:
            changed = self._changes or error != self._error
            self._synced, self._error = synced, error
            self._condition.notify_all()
        if changed:
            self._wake()


def _version(raw: Object) -> str:
    return str(raw["metadata"]["resourceVersion"])

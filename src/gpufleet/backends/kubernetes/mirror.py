"""A copy of all objects of one kind, kept fresh by a thread that lists them and then watches."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.kubernetes.api import Api, StatusError, Stream
from gpufleet.formats.kubernetes import Object

_PAGE = 500
_LAG = 10.0  # seconds for which the watch may be behind an order, before it is begun anew
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0

Test = Callable[[Object | None], bool]
"""Whether an object, or its absence, shows the effect of an order."""


class Change(NamedTuple):
    """What is `gone` is as it was last seen."""

    thing: Object
    gone: bool


class Mirror:
    """It lists again every `resync` seconds, which finds what a watch has missed.

    An `optional` kind is empty while the cluster does not define it.
    """

    def __init__(self, api: Api, path: str, wake: Callable[[], None], resync: float, optional: bool = False) -> None:
        self._api, self._path, self._wake, self._resync = api, path, wake, resync
        self._optional = optional
        self._news, self._closing = threading.Condition(), threading.Event()
        self._things: dict[str, Object] = {}  # by uid, as are the next two
        self._changes: dict[str, Change] = {}
        self._expected: dict[str, Test] = {}
        self._fresh, self._trouble = False, ""
        self._stream: Stream | None = None
        self._thread = threading.Thread(target=self._follow, name=f"gpufleet{path}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self.restart()

    def restart(self) -> None:
        with self._news:
            if self._stream:
                self._fresh = False
                self._stream.interrupt()

    def expect(self, uid: str, test: Test) -> None:
        """An order has been carried out, and `catch_up` is to wait until that shows."""
        with self._news:
            if not test(self._things.get(uid)):
                self._expected[uid] = test

    def catch_up(self) -> None:
        with self._news:
            self._news.wait_for(lambda: self._fresh or self._trouble)
            if not self._news.wait_for(lambda: not self._expected or self._trouble, _LAG):
                self.restart()
                raise UnreachableError("the API server's watch has fallen behind")
            if self._trouble:
                raise UnreachableError(self._trouble)

    def changes(self) -> Iterable[Change]:
        """Since the last call."""
        with self._news:
            changes, self._changes = self._changes, {}
        return changes.values()

    def _follow(self) -> None:
        pause = _FIRST_PAUSE
        while not self._closing.is_set():
            try:
                if version := self._list():
                    pause = _FIRST_PAUSE
                    self._watch(version)
            except (UnreachableError, RefusedError) as error:
                self._set(fresh=False, trouble=str(error))
            self._closing.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._set(fresh=False, trouble="it has been closed")

    def _list(self) -> str:
        """Returns the version to watch from, or nothing if the kind is not defined."""
        with self._news:
            shown = dict(self._expected)  # a list is never older than its request
        things: dict[str, Object] = {}
        place: Object = {}
        try:
            while not place or place.get("continue"):
                page = self._api.get(self._path, 60, limit=_PAGE, **{"continue": place.get("continue")})
                things |= {thing["metadata"]["uid"]: thing for thing in page["items"]}
                place = page["metadata"]
        except StatusError as error:
            if not (self._optional and error.status == 404):
                raise
        with self._news:
            for uid in self._things.keys() - things.keys():
                self._take(self._things[uid], gone=True)
            for uid, thing in things.items():
                if uid not in self._things or _version(self._things[uid]) != _version(thing):
                    self._take(thing, gone=False)
            self._expected = {uid: test for uid, test in self._expected.items() if shown.get(uid) is not test}
            self._set(fresh=True, trouble="")
        return str(place.get("resourceVersion", ""))

    def _watch(self, version: str) -> None:
        with self._api.watch(self._path, self._resync, resourceVersion=version) as stream:
            self._stream = stream
            try:
                for event in () if self._closing.is_set() else stream:
                    if event["type"] == "ERROR":
                        raise UnreachableError("the watch has ended")
                    with self._news:
                        self._take(event["object"], gone=event["type"] == "DELETED")
                    self._wake()
            except UnreachableError:  # whether the server is gone is for the next list to say
                self._set(fresh=False, trouble="")
            finally:
                with self._news:
                    self._stream = None

    def _take(self, thing: Object, gone: bool) -> None:
        uid = thing["metadata"]["uid"]
        thing["metadata"].pop("managedFields", None)  # half of an object's size
        self._changes[uid] = Change(thing, gone)
        if gone:
            self._things.pop(uid, None)
        else:
            self._things[uid] = thing
        if uid in self._expected and (gone or self._expected[uid](thing)):
            del self._expected[uid]
            if not self._expected:
                self._news.notify_all()

    def _set(self, fresh: bool, trouble: str) -> None:
        with self._news:
            news = self._changes or trouble != self._trouble
            self._fresh, self._trouble = fresh, trouble
            self._news.notify_all()
        if news:
            self._wake()


def _version(thing: Object) -> str:
    return str(thing["metadata"]["resourceVersion"])

"""How a service tells clients on its machine where it listens.

It holds a lock for as long as it has the port. Another account may take the port of a service that has died, and
without the lock a client would hand that account the administrator's token.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from filelock import BaseFileLock, FileLock, Timeout

from gpufleet.formats.atomic import write_private
from gpufleet.formats.hosts import is_loopback

_FILE, _SERVICE_LOCK, _CLIENT_LOCK = "service.json", "service.lock", "client.lock"
_VERSION = 1


class ServerAddress(NamedTuple):
    """`certificate` is the service's own, by which it is known whatever its name."""

    url: str
    certificate: str = ""


def is_private_url(address: str) -> bool:
    """Whether what is sent there is encrypted, or stays on this machine. It has no query and no password."""
    with suppress(ValueError):
        url = urlsplit(address)
        private = url.scheme == "https" or (url.scheme == "http" and is_loopback(url.hostname or ""))
        plain = re.fullmatch(r"[\w.:/%~\[\]-]+", address, re.ASCII)
        return bool(private and url.hostname and url.port != 0 and plain)
    return False


@contextmanager
def published(folder: Path, address: ServerAddress) -> Iterator[None]:
    content = {"version": _VERSION, "address": address.url, "certificate": address.certificate}
    (folder / _CLIENT_LOCK).touch(0o600)  # so that it is the service's, even if root is the first to ask
    write_private(folder / _SERVICE_LOCK, b"")  # a new file, since a deposed leader that hangs still holds the old one
    write_private(folder / _FILE, json.dumps(content).encode() + b"\n")
    with _lock(folder / _SERVICE_LOCK, timeout=-1):
        yield


def published_in(folder: Path) -> ServerAddress | None:
    """Clients take turns, or one would mistake another's test of the lock for a running service."""
    if (folder / _SERVICE_LOCK).is_file():  # or root would make the locks, and the service could not use them
        with suppress(OSError, ValueError, KeyError), _lock(folder / _CLIENT_LOCK, timeout=30):
            try:
                with _lock(folder / _SERVICE_LOCK, timeout=0):
                    return None
            except Timeout:
                content = json.loads((folder / _FILE).read_bytes())
                return ServerAddress(content["address"], content["certificate"])
    return None


def published_by_first_release(folder: Path) -> ServerAddress | None:
    """Release 0.1.0 locks the address's own file. `doctor` runs beside it before an upgrade."""
    import fcntl

    with suppress(OSError, ValueError, KeyError), (folder / _FILE).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return ServerAddress(json.load(file)["address"])
    return None


def _lock(path: Path, timeout: float) -> BaseFileLock:
    """Only a lock that the kernel keeps ends with its process."""
    return FileLock(path, timeout, mode=0o600, fallback_to_soft=False)

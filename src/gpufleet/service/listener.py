"""The port, and the web server's thread."""

import re
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from gpufleet.formats.hosts import is_loopback
from gpufleet.model.errors import InputError
from gpufleet.service.address import ServerAddress

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_MOST_CONNECTIONS = 256
_ACCEPTED_AT_ONCE = 64


class _Port(socket.socket):
    """One connection too many ends the oldest.

    Otherwise anyone, with no token, could hold all the process's descriptors, and the scheduler could not write.
    """

    _accepted: tuple[socket.socket, ...] = ()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        still_open = [each for each in self._accepted if each.fileno() >= 0]
        if len(still_open) >= _MOST_CONNECTIONS:
            with suppress(OSError):
                still_open.pop(0).shutdown(socket.SHUT_RDWR)
        self._accepted = (*still_open, connection)
        return connection, address


class Listener:
    """It takes the port at once, so that a wrong setting is refused before anything else has begun."""

    def __init__(self, host: str, port: int, certificate: Path | None, key: Path | None) -> None:
        if bool(certificate) != bool(key):
            raise InputError("TLS needs both --tls-cert and --tls-key.")
        if not certificate and not is_loopback(host):
            raise InputError(
                f"--host {host} would send tokens over the network unencrypted. Add --tls-cert and --tls-key, "
                "or keep to 127.0.0.1 and reach it through SSH."
            )
        self._certificate, self._key = certificate, key
        own_certificate = _checked_certificate(certificate, key) if certificate and key else ""
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self.socket = _Port(fileno=socket.create_server((host, port), family=family).detach())
        except (OSError, OverflowError, UnicodeError) as error:
            why = re.sub(r" \(while .*", "", getattr(error, "strerror", None) or str(error))
            raise InputError(
                f"Cannot listen on {host}, port {port} ({why}). Choose another --host or --port."
            ) from None
        # Accepted sockets inherit it. Without it each small answer waits 40 ms for an acknowledgement.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        near = _LOOPBACK_OF.get(bound := self.socket.getsockname()[0], bound)
        place = f"{f'[{near}]' if ':' in near else near}:{self.socket.getsockname()[1]}"
        self.address = ServerAddress(f"{'https' if certificate else 'http'}://{place}", own_certificate)

    @contextmanager
    def serving(self, app: ASGIApp) -> Iterator[None]:
        config = uvicorn.Config(
            app,
            ssl_certfile=self._certificate,
            ssl_keyfile=self._key,
            loop="asyncio",  # which accepts through `_Port`
            backlog=_ACCEPTED_AT_ONCE,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # or any caller could choose the address that the audit log shows
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self.socket],), name="gpufleet-http", daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def _checked_certificate(certificate: Path, key: Path) -> str:
    """The first of the chain."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        found = re.search(
            "(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", certificate.read_text("latin-1")
        )
    except OSError as error:
        raise InputError(
            f"{certificate} and {key} cannot be used ({error.strerror}). "
            "Give a certificate and its key as PEM files, with no passphrase."
        ) from None
    return found[0] if found else ""

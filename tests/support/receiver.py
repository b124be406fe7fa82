"""A webhook's receiver on loopback."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from support.serving import until

TOKEN = "T0KEN-in-the-path"


class Call(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes
    status: int


class Receiver:
    """Use it in a `with`. `answer` is given a request's body, and returns the status and headers to answer with."""

    def __init__(self, certificate=None):
        self.calls, self.answer = [], lambda body: (200, {})
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                status, headers = receiver.answer(body)
                receiver.calls.append(Call(self.command, self.path, dict(self.headers), body, status))
                self.send_response(status)
                for name, value in {**headers, "content-length": "0"}.items():
                    self.send_header(name, value)
                self.end_headers()

            do_GET = do_HEAD = do_POST = handle_any  # noqa: N815

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if certificate:
            certificate.configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(certificate)}://127.0.0.1:{self._server.server_port}/hook/{TOKEN}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def accepted(self, count):
        """The messages that it has accepted, once there are that many."""
        until(lambda: sum(call.status == 200 for call in self.calls) >= count)
        return [json.loads(call.body) for call in self.calls if call.status == 200]

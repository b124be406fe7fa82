"""One request and its answer on a connection that is open already.

Every pod needs a bind and an Event, which are the largest part of what it costs. The general client takes nearly
twice as much CPU for each as this does, chiefly to parse headers.
"""

import re
from collections.abc import Mapping
from io import BufferedReader
from socket import socket
from typing import NamedTuple

_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
_LONGEST_LINE = 2**16


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by their names in lower case
    data: bytes

    @property
    def is_last(self) -> bool:
        """Whether the server closes the connection after it."""
        has_an_end = "content-length" in self.headers or "transfer-encoding" in self.headers
        return self.headers.get("connection", "").casefold() == "close" or not has_an_end


def post(connection: socket, target: str, headers: Mapping[str, str], body: bytes) -> Answer:
    """`OSError` or `ValueError` says that there was no whole answer."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    connection.sendall(f"POST {target} HTTP/1.1\r\n{lines}Content-Length: {len(body)}\r\n\r\n".encode("ascii") + body)
    with connection.makefile("rb") as stream:
        if not (status := _STATUS.match(_line(stream))):
            raise ValueError("the answer is not HTTP")
        fields = _fields(stream)
        return Answer(int(status[1]), fields, _body(stream, fields))


def _fields(stream: BufferedReader) -> dict[str, str]:
    fields = {}
    while line := _line(stream):
        name, _, value = line.decode("latin-1").partition(":")
        fields[name.lower()] = value.strip()
    return fields


def _body(stream: BufferedReader, fields: Mapping[str, str]) -> bytes:
    if "transfer-encoding" not in fields:
        return _exactly(stream, int(fields.get("content-length", 0)))
    chunks = []
    while size := int(_line(stream).partition(b";")[0], 16):
        chunks.append(_exactly(stream, size + 2)[:-2])
    _fields(stream)
    return b"".join(chunks)


def _line(stream: BufferedReader) -> bytes:
    if not (line := stream.readline(_LONGEST_LINE)).endswith(b"\n"):
        raise ConnectionError("the answer broke off")
    return line.rstrip()


def _exactly(stream: BufferedReader, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ConnectionError("the answer broke off")
    return data

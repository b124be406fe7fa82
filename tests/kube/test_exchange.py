"""The quick path for binds and Events, on answers that the API server gives seldom and a proxy may."""

import socket

import pytest

from gpufleet.backends.kubernetes.client.exchange import post


def answered_with(text):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(text)
        theirs.shutdown(socket.SHUT_WR)
        answer = post(ours, "/pods", {"Host": "api"}, b"{}")
        assert theirs.recv(1000) == b"POST /pods HTTP/1.1\r\nHost: api\r\nContent-Length: 2\r\n\r\n{}"
        return answer


def test_an_answer_in_chunks_is_joined():
    answer = answered_with(b"HTTP/1.1 201 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1;x\r\nc\r\n0\r\n\r\n")
    assert (answer.status, answer.data, answer.is_last) == (201, b"abc", False)


def test_a_refusal_keeps_its_headers_and_may_end_the_connection():
    answer = answered_with(b"HTTP/1.1 429 Slow\r\nRetry-After: 3\r\nConnection: close\r\nContent-Length: 2\r\n\r\nno")
    assert (answer.status, answer.headers["retry-after"], answer.data, answer.is_last) == (429, "3", b"no", True)


@pytest.mark.parametrize("text", [b"", b"HTTP/1.1 201 OK\r\n", b"HTTP/1.1 201 OK\r\nContent-Length: 9\r\n\r\n{"])
def test_an_answer_that_breaks_off_is_an_error(text):
    with pytest.raises(ConnectionError):
        answered_with(text)

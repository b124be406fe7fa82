"""Requests to the API server, as plain JSON. The official client supplies credentials and TLS.

Its models are not used: they cost more than the request, and it takes the answer to a bind for an error.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.kubernetes.client import exchange
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.model.errors import InputError
from gpufleet.translate.kubernetes.objects import Object

if not find_spec("kubernetes"):
    raise InputError(
        'A Kubernetes backend needs its client. In the project\'s folder, run: pip install ".[kubernetes]"'
    )

import urllib3
from kubernetes import client, config

_TIMEOUT = 15.0  # longer than a webhook may take by default
_CREDENTIALS_KEPT = 5.0  # seconds; the client renews them minutes before they expire
_CONNECTIONS = 48
_LONGEST_PAUSE = 60  # seconds, whatever Retry-After says
_PATCH, _MERGE_PATCH = "application/strategic-merge-patch+json", "application/merge-patch+json"
_ACCOUNT_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"

_Response = TypeVar("_Response", bound=exchange.Answer | urllib3.BaseHTTPResponse)


class StatusError(RefusedError):
    """The API server's own refusal. A webhook's is a plain `RefusedError`, whatever code it chose."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class MergePatch(dict[str, Any]):
    """The body of a PATCH to a custom resource, which takes no strategic one."""


class Api:
    """Thread-safe. It refuses every write unless `leading` is true at that moment."""

    def __init__(self, settings: KubernetesSection, leading: Callable[[], bool] = lambda: True) -> None:
        self._configuration, self._leading = _configuration_of(settings), leading
        self._pools = client.rest.RESTClientObject(self._configuration).pool_manager
        self._pool = self._pools.connection_from_url(host := self._configuration.host)
        self._host, self._prefix = urlsplit(host).netloc, urlsplit(host).path.rstrip("/")
        self._credentials_lock, self._auth_headers, self._auth_valid_until = threading.Lock(), dict[str, str](), 0.0
        self._paused_until = 0.0

    def get(self, path: str, timeout: float = _TIMEOUT, **query: object) -> Object:
        return self._call("GET", path, None, timeout, query)

    def change(self, method: str, path: str, body: Object, timeout: float = _TIMEOUT, **query: object) -> Object:
        return self._call(method, path, body, timeout, query)

    @contextmanager
    def watch(self, path: str, seconds: float, **query: object) -> Iterator["Stream"]:
        """The server ends the watch after `seconds`."""
        query |= {"watch": "true", "timeoutSeconds": max(round(seconds), 1)}
        response = self._open("GET", path, None, seconds + _TIMEOUT, query, preload=False)
        try:
            yield Stream(response)
        finally:
            response.close()
            response.release_conn()

    def close(self) -> None:
        self._pools.clear()
        self._pool.close()

    def _credentials(self) -> dict[str, str]:
        """Cached, since getting them from the client costs more than a request, and may run a program."""
        with self._credentials_lock:
            if time.monotonic() >= self._auth_valid_until:
                self._auth_headers = {
                    auth["key"]: auth["value"] for auth in self._configuration.auth_settings().values()
                }
                self._auth_valid_until = time.monotonic() + _CREDENTIALS_KEPT
            return self._auth_headers

    def _call(self, method: str, path: str, body: Object | None, timeout: float, query: Object) -> Object:
        if method == "POST" and not any(query.values()):  # as binds and Events are
            data = self._until_answered(method, timeout, lambda: self._post(path, body, timeout)).data
        else:
            data = self._open(method, path, body, timeout, query).data
        with _as_unreachable():
            answer: Object = json.loads(data)
        return answer

    def _open(
        self, method: str, path: str, body: Object | None, timeout: float, query: Object, preload: bool = True
    ) -> urllib3.BaseHTTPResponse:
        return self._until_answered(method, timeout, lambda: self._send(method, path, body, timeout, query, preload))

    def _until_answered(self, method: str, timeout: float, send: Callable[[], _Response]) -> _Response:
        """An overloaded server answers with Retry-After. No request is sent until then, and this one is repeated."""
        give_up_at = time.monotonic() + timeout
        while self._paused_until < give_up_at:
            if (pause := self._paused_until - time.monotonic()) > 0:
                time.sleep(pause)
            if method != "GET" and not self._leading():
                raise UnreachableError("this replica does not lead")
            with _as_unreachable():
                response = send()
                if response.status < 300:
                    return response
                error, seconds = _error_of(response.status, response.data), response.headers.get("retry-after", "")
            if not (isinstance(error, UnreachableError) and seconds.isdecimal()):
                raise error
            self._paused_until = time.monotonic() + min(max(int(seconds), 1), _LONGEST_PAUSE)
        raise UnreachableError("the API server is overloaded, and has asked for a pause")

    def _post(self, path: str, body: Object | None, timeout: float) -> exchange.Answer | urllib3.BaseHTTPResponse:
        """The pool opens connections, with their TLS and proxies. It has no public way to lend one."""
        connection: Any = self._pool._get_conn()
        if connection.sock is None:
            self._pool._put_conn(connection)
            return self._send("POST", path, body, timeout, {}, preload=True)
        is_reusable = False
        try:
            headers = {"Host": self._host, "User-Agent": "gpufleet", "Content-Type": "application/json"}
            connection.sock.settimeout(timeout)
            data = json.dumps(body).encode()
            answer = exchange.post(connection.sock, self._prefix + path, headers | self._credentials(), data)
            is_reusable = not answer.is_last
            return answer
        finally:
            if not is_reusable:
                connection.close()
            self._pool._put_conn(connection)

    def _send(
        self, method: str, path: str, body: Object | None, timeout: float, query: Object, preload: bool
    ) -> urllib3.BaseHTTPResponse:
        patch = _MERGE_PATCH if isinstance(body, MergePatch) else _PATCH
        headers = {"User-Agent": "gpufleet", "Content-Type": patch if method == "PATCH" else "application/json"}
        given = urlencode({key: value for key, value in query.items() if value})
        response: urllib3.BaseHTTPResponse = self._pool.urlopen(
            method,
            f"{self._prefix}{path}{given and '?'}{given}",
            body=None if body is None else json.dumps(body),
            headers=headers | self._credentials(),
            timeout=urllib3.Timeout(connect=min(timeout, 5), read=timeout),
            retries=False,
            redirect=False,
            preload_content=preload,
        )
        return response


class Stream:
    """The events of one watch."""

    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self._response = response

    def __iter__(self) -> Iterator[Object]:
        rest = b""
        with _as_unreachable():
            while piece := self._response.read1(2**16):
                *lines, rest = (rest + piece).split(b"\n")
                yield from map(json.loads, filter(None, lines))

    def interrupt(self) -> None:
        """End the watch. Any thread may call this."""
        try:
            self._response.shutdown()
        except (OSError, RuntimeError, ValueError):
            return  # it has ended by itself


def micro_time() -> str:
    """Now, with the six fractional digits that Leases and Events insist on."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


@contextmanager
def _as_unreachable() -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, OSError, ValueError, config.ConfigException) as error:
        raise UnreachableError(f"the API server gave no answer ({str(error).rpartition('): ')[2]})") from None


def _error_of(status: int, text: bytes) -> RefusedError | UnreachableError:
    try:
        message = str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        message = f"{status} {text[:200].decode(errors='replace')}".strip()
    if "webhook" in message or "DisruptionBudget" in message or "disruption budget" in message:
        return RefusedError(message)
    if status in (401, 408, 429) or status >= 500:
        return UnreachableError(f"the API server answered: {message}")
    return StatusError(message, status)


def _configuration_of(settings: KubernetesSection) -> Any:
    configuration = client.Configuration()
    in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ and os.access(_ACCOUNT_TOKEN, os.R_OK)
    try:
        if in_a_pod and not settings.kubeconfig and not settings.context:
            config.load_incluster_config(configuration)
        else:
            path = str(settings.kubeconfig or os.environ.get("KUBECONFIG", "~/.kube/config"))
            config.load_kube_config(path, settings.context, configuration, persist_config=False)
    except Exception as error:  # it lets YAML's and Python's own errors through
        problem = str(error).partition("\n")[0].rstrip(".")
        if settings.kubeconfig and not settings.kubeconfig.exists():
            problem = "there is no such file"
        name = settings.kubeconfig or "The default kubeconfig"
        raise InputError(f"{name} cannot be used: {problem}. Check the backend's kubeconfig and context.") from None
    configuration.connection_pool_maxsize = _CONNECTIONS
    return configuration

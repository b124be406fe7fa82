"""Sends each webhook's messages from a thread of its own, signed as the Standard Webhooks specification says."""

import base64
import hmac
import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from http.client import responses
from typing import TYPE_CHECKING

from gpufleet.controller.webhooks.backlog import Backlog, Message
from gpufleet.formats.backends.webhooks import Webhook

if TYPE_CHECKING:
    import httpx

_TIMEOUT = 15.0
_LOOK_EVERY = 0.25  # seconds, for messages that have become due
_LAST_WAIT = 1.0  # for an answer when the service stops; without one, the next service sends the message again
_SHORT_ANSWER = 2**16

# httpx logs the address of each request.
_is_secret = ContextVar("is_secret", default=False)
logging.getLogger("httpx").addFilter(lambda _: not _is_secret.get())


class DeliveryError(Exception):
    """Its text has nothing of the address, and nothing that the receiver wrote."""

    def __init__(self, text: str, retry_after: float = 0.0) -> None:
        super().__init__(text)
        self.retry_after = retry_after


class Receiver:
    """The connection to one webhook. It follows no redirect. Only HTTPS goes through the environment's proxy."""

    def __init__(self, webhook: Webhook, timeout: float = _TIMEOUT) -> None:
        self.webhook, self._timeout = webhook, timeout
        self._client: httpx.Client | None = None

    def send(self, message: Message) -> None:
        timestamp = str(int(time.time()))
        headers = {"content-type": "application/json", "webhook-id": message.id, "webhook-timestamp": timestamp}
        signed = f"{message.id}.{timestamp}.{message.body}".encode()
        if digests := [hmac.digest(secret, signed, "sha256") for secret in self.webhook.secrets]:
            headers["webhook-signature"] = " ".join(f"v1,{base64.b64encode(each).decode()}" for each in digests)
        with self._calling() as client:
            answer = _answer_to(
                client, client.build_request("POST", self.webhook.url, content=message.body, headers=headers)
            )
        if not answer.is_success:
            text = f"it answered {answer.status_code} {responses.get(answer.status_code, '')}".strip()
            seconds = answer.headers.get("retry-after", "")
            advice = ", and redirects are not followed" if answer.is_redirect else ""
            raise DeliveryError(text + advice, float(seconds) if seconds.isdecimal() else 0.0)

    def probe(self) -> None:
        """Any answer from its host will do. The path is left out, so that no receiver takes this for a message."""
        import httpx

        with self._calling() as client:
            host = httpx.URL(self.webhook.url).copy_with(raw_path=b"/", userinfo=b"")
            _answer_to(client, client.build_request("HEAD", host))

    def close(self) -> None:
        if self._client:
            self._client.close()

    @contextmanager
    def _calling(self) -> Iterator["httpx.Client"]:
        import httpx

        webhook, token = self.webhook, _is_secret.set(True)
        try:
            self._client = self._client or httpx.Client(
                verify=ssl.create_default_context(cadata=webhook.authority) if webhook.authority else True,
                trust_env=webhook.url.lower().startswith("https:"),
                timeout=self._timeout,
                headers={"user-agent": "gpufleet"},
            )
            yield self._client
        except httpx.TimeoutException:
            raise DeliveryError(f"it gave no answer in {self._timeout:g} s") from None
        except httpx.ConnectError as error:
            raise DeliveryError(f"it cannot be reached ({error})") from None
        except Exception as error:  # whatever it is, the message must be tried again
            raise DeliveryError(f"the request failed ({type(error).__name__})") from None
        finally:
            _is_secret.reset(token)


def _answer_to(client: "httpx.Client", request: "httpx.Request") -> "httpx.Response":
    """Only the status counts. A short body is read, which keeps the connection for the next message."""
    import httpx

    answer, size, deadline = client.send(request, stream=True), 0, time.monotonic() + _LAST_WAIT
    with suppress(httpx.HTTPError):
        for piece in answer.iter_raw():
            if (size := size + len(piece)) > _SHORT_ANSWER or time.monotonic() > deadline:
                break
    answer.close()
    return answer


class Senders:
    """Only the leader sends."""

    def __init__(self, leading: Callable[[], bool]) -> None:
        self._leading = leading
        self._threads: dict[Backlog, threading.Thread] = {}

    def follow(self, backlogs: Iterable[Backlog]) -> None:
        """Each of these gets a thread, and the threads of all others end."""
        before = self._threads
        self._threads = {
            each: before.get(each)
            or threading.Thread(target=self._run, args=(each,), name="gpufleet-webhook", daemon=True)
            for each in backlogs
        }
        for backlog in self._threads.keys() - before.keys():
            self._threads[backlog].start()

    def stop(self) -> None:
        threads, self._threads, deadline = self._threads, {}, time.monotonic() + _LAST_WAIT
        for backlog, thread in threads.items():
            backlog.changed.set()
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, backlog: Backlog) -> None:
        receiver = Receiver(backlog.webhook)
        while backlog in self._threads:
            backlog.changed.clear()
            if receiver.webhook != backlog.webhook:
                receiver.close()
                receiver = Receiver(backlog.webhook)
            if not self._leading() or not (message := backlog.next(time.time())):
                backlog.changed.wait(_LOOK_EVERY)
                continue
            try:
                receiver.send(message)
            except DeliveryError as error:
                backlog.fail(message, str(error), time.time(), error.retry_after)
            else:
                backlog.succeed(message)
        receiver.close()

"""The messages that one webhook has yet to be given, and which is next. It has no clock, and is for any thread."""

import logging
import math
import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpufleet.controller.views import WebhookView
from gpufleet.formats.backends.webhooks import Webhook
from gpufleet.model.units import DAY

log = logging.getLogger("gpufleet.live")

MOST_MESSAGES = 50_000
LONGEST_WAIT = 3 * DAY
_PAUSE = 1.0  # seconds after any failure, so that a receiver that is down is not flooded
_LONGEST_BACK_OFF = 300.0
_LOG_EVERY = 300.0


class Message(NamedTuple):
    id: str
    job: str
    time: float
    body: str


@dataclass(slots=True)
class _JobMessages:
    messages: list[Message] = field(default_factory=list)
    failures: int = 0  # of the first, in a row
    due: float = 0.0


class Backlog:
    """A job's messages go in order. One that fails holds up only its own job's, which then go behind the others'."""

    def __init__(self, webhook: Webhook) -> None:
        self.webhook = webhook
        self.changed = threading.Event()
        self._lock = threading.Lock()
        self._messages: OrderedDict[str, Message] = OrderedDict()  # by id, the oldest first
        self._jobs: OrderedDict[str, _JobMessages] = OrderedDict()  # in the order of their turns
        self._done: list[str] = []
        self._delivered = self._failed = self._dropped = 0
        self._error, self._paused_until = "", 0.0
        self._logged_at: dict[str, float] = {}

    def add(self, messages: Iterable[Message], now: float) -> None:
        with self._lock:
            for message in messages:
                self._messages[message.id] = message
                self._jobs.setdefault(message.job, _JobMessages()).messages.append(message)
            self._drop_oldest(now)
        self.changed.set()

    def replace_webhook(self, webhook: Webhook) -> None:
        """The new settings may be what the failed messages needed."""
        with self._lock:
            self.webhook, self._paused_until = webhook, 0.0
            for job in self._jobs.values():
                job.failures, job.due = 0, 0.0
        self.changed.set()

    def next(self, now: float) -> Message | None:
        with self._lock:
            self._drop_oldest(now)
            if now < self._paused_until:
                return None
            return next((job.messages[0] for job in self._jobs.values() if job.due <= now), None)

    def succeed(self, message: Message) -> None:
        with self._lock:
            if self._error:
                log.info("the webhook %s takes messages again", self.webhook.name, extra={"webhook": self.webhook.name})
            self._delivered, self._error = self._delivered + 1, ""
            if message.id in self._messages:  # or it was dropped on its way
                self._remove(message)

    def fail(self, message: Message, error: str, now: float, retry_after: float = 0.0) -> None:
        with self._lock:
            self._failed, self._error = self._failed + 1, error
            self._paused_until = now + min(max(retry_after, _PAUSE), _LONGEST_BACK_OFF)
            self._warn("failing", f"fails, with {len(self._messages):,} waiting: {error}", now)
            if job := self._jobs.get(message.job):
                job.due = now + min(2.0 ** min(job.failures, 20), _LONGEST_BACK_OFF)
                job.failures += 1
                self._jobs.move_to_end(message.job)

    def take_done(self) -> list[str]:
        """The ids of the messages that were delivered or dropped since the last call."""
        with self._lock:
            done, self._done = self._done, []
            return done

    def view(self) -> WebhookView:
        with self._lock:
            oldest = next((message.time for message in self._messages.values()), None)
            counts = self._delivered, self._failed, self._dropped
            return WebhookView(self.webhook.name, len(self._messages), oldest, *counts, self._error)

    def _drop_oldest(self, now: float) -> None:
        while oldest := next(iter(self._messages.values()), None):
            if len(self._messages) <= MOST_MESSAGES and now <= oldest.time + LONGEST_WAIT:
                return
            self._remove(oldest)
            self._dropped += 1
            self._warn("dropping", f"loses its oldest messages, {self._dropped:,} so far", now)

    def _remove(self, message: Message) -> None:
        job = self._jobs[message.job]
        del self._messages[message.id], job.messages[0]
        job.failures, job.due = 0, 0.0
        if not job.messages:
            del self._jobs[message.job]
        self._done.append(message.id)

    def _warn(self, kind: str, text: str, now: float) -> None:
        if now >= self._logged_at.get(kind, -math.inf) + _LOG_EVERY:
            self._logged_at[kind], name = now, self.webhook.name
            log.warning("the webhook %s %s", name, text, extra={"webhook": name, "kind": f"webhook-{kind}"})

"""The control loop's side of webhooks. A message is sent only once it is on disk, and stays there until it is done."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Sequence

from gpufleet.controller.storage.job_store import JobStore
from gpufleet.controller.views import WebhookView
from gpufleet.controller.webhooks.backlog import Backlog, Message
from gpufleet.formats.backends.webhooks import EventName, Webhook

log = logging.getLogger("gpufleet.live")


class Notifier:
    """A shadow starts and stops nothing, so it sends nothing, and leaves the stored messages as they are."""

    def __init__(self, store: JobStore, webhooks: Sequence[Webhook], shadow: bool) -> None:
        self.backlogs: dict[str, Backlog] = {}  # replaced and never changed, so any thread may read it
        self._store, self._shadow = store, shadow
        self._to_publish: defaultdict[str, list[Message]] = defaultdict(list)  # by webhook
        for name, *message in () if shadow else store.webhook_messages():
            self._to_publish[name].append(Message(*message))
        self.configure(webhooks)

    def configure(self, webhooks: Sequence[Webhook]) -> None:
        before, wanted = self.backlogs, () if self._shadow else webhooks
        self.backlogs = {each.name: before.get(each.name) or Backlog(each) for each in wanted}
        for webhook in wanted:
            if self.backlogs[webhook.name].webhook != webhook:
                self.backlogs[webhook.name].replace_webhook(webhook)
        for name in (before.keys() | self._to_publish.keys()) - self.backlogs.keys():
            self._store.remove_webhook(name)
            if lost := len(self._to_publish.pop(name, ())) + (before[name].view().waiting if name in before else 0):
                log.warning("the webhook %s was removed, and %d messages with it", name, lost, extra={"webhook": name})

    def wants(self, event: EventName) -> bool:
        return any(event in backlog.webhook.events for backlog in self.backlogs.values())

    def add(self, event: EventName, job: str, body: str, now: float) -> None:
        for name, backlog in self.backlogs.items():
            if event in backlog.webhook.events:
                self._to_publish[name].append(message := Message(f"msg_{secrets.token_hex(16)}", job, now, body))
                self._store.add_webhook_message(name, *message)

    def before_commit(self) -> None:
        for backlog in self.backlogs.values():
            for id in backlog.take_done():
                self._store.remove_webhook_message(id)

    def after_commit(self, now: float) -> None:
        while self._to_publish:
            name, messages = self._to_publish.popitem()
            self.backlogs[name].add(messages, now)

    def views(self) -> tuple[WebhookView, ...]:
        return tuple(backlog.view() for backlog in self.backlogs.values())

"""What a check finds."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Literal

Check = Literal["rights", "versions", "reachability", "labels", "accounting", "disk", "gpus", "settings"]
Status = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    """With a failure the service would not start, or not do its work. `commands` carry out the `remedy`."""

    check: Check
    status: Status
    text: str
    remedy: str = ""
    commands: tuple[str, ...] = ()
    subject: str = ""  # a cluster, a webhook, or a part of the service


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing failed. There may be warnings."""
        return not self.having("failed")

    def having(self, status: Status) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == status]

    def as_json(self) -> dict[str, Any]:
        counts = {"failed": len(self.having("failed")), "warnings": len(self.having("warning"))}
        return {"ok": self.ok, **counts, "findings": list(map(asdict, self.findings))}


def passed(check: Check, text: str) -> Finding:
    return Finding(check, "ok", text)


def warning(check: Check, text: str, remedy: str, *commands: str) -> Finding:
    return Finding(check, "warning", text, remedy, commands)


def failure(check: Check, text: str, remedy: str, *commands: str) -> Finding:
    return Finding(check, "failed", text, remedy, commands)


def refusal(check: Check, error: Exception) -> Finding:
    """From the error that `serve` would end with, which says first what is wrong and then how to mend it."""
    text, _, remedy = str(error).partition(". ")
    return failure(check, f"{text.rstrip('.')}.", remedy or "Correct that, and check again.")


@contextmanager
def logged_warnings() -> Iterator[list[str]]:
    """What this thread warns of in the block, as sentences. The service would only log these, and go on."""
    messages, thread = list[str](), threading.get_ident()

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                text = record.getMessage().rstrip(".")
                messages.append(f"{text[0].upper()}{text[1:]}.")

    logger, collector = logging.getLogger("gpufleet"), Collector(logging.WARNING)
    logger.addHandler(collector)
    try:
        yield messages
    finally:
        logger.removeHandler(collector)

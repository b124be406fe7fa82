"""The audit log: each action and each refusal. It is in the database, so a backup has it, and in the service's log."""

import asyncio
import json
import logging
import time
from dataclasses import dataclass
from typing import Any

from limits import RateLimitItemPerHour
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from gpufleet.controller.storage.database import Database
from gpufleet.service.access.tokens import Token

log = logging.getLogger(__name__)

_MOST_DEFERRED = 100_000  # entries that wait in memory while the disk is full
# For all addresses together, or callers with no token could fill the disk with the record of their refusals.
_REFUSALS = RateLimitItemPerHour(60)
_SCHEMA = [
    [
        """CREATE TABLE audit (number INTEGER PRIMARY KEY, time REAL NOT NULL, action TEXT NOT NULL,
        user TEXT NOT NULL, token TEXT NOT NULL, address TEXT NOT NULL, details TEXT NOT NULL)"""
    ]
]


@dataclass(frozen=True)
class AuditEntry:
    """`user` and `token`, which is an id, are blank for the service itself and for a caller with no valid token."""

    number: int
    time: float
    action: str
    user: str
    token: str
    address: str
    details: dict[str, Any]


class Audit:
    def __init__(self, database: Database) -> None:
        self._database, self._limiter = database, MovingWindowRateLimiter(MemoryStorage())
        database.migrate("audit", _SCHEMA)

    def record(self, action: str, token: Token | None, address: str, **details: object) -> None:
        user, token_id = (token.user, token.id) if token else ("", "")
        row = (time.time(), action, user, token_id, address, json.dumps(details))
        if len(self._database.deferred) < _MOST_DEFERRED:
            self._database.write_or_defer("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
        log.info(action, extra={"user": user, "token": token_id, "address": address, "details": details})

    async def record_refusal(self, action: str, address: str, **details: object) -> None:
        """Of a caller with no token. Each person whom the provider has named as a `subject` is counted apart."""
        if self._limiter.hit(_REFUSALS, action, str(details.get("subject", ""))):
            await asyncio.to_thread(self.record, action, None, address, **details)

    def latest(self, limit: int, before: int | None = None) -> list[AuditEntry]:
        """The oldest first."""
        query = "SELECT * FROM audit WHERE ?1 IS NULL OR number < ?1 ORDER BY number DESC LIMIT ?2"
        rows = self._database.read(query, before, limit)
        return [AuditEntry(*(*row[:-1], json.loads(row[-1]))) for row in reversed(rows)]

"""Who may call the API. Only a token's hash is stored, so neither the database nor a backup gives one away."""

import hashlib
import json
import secrets
import threading
import time
from collections.abc import Collection, Container
from dataclasses import asdict, dataclass, field, replace

from gpufleet.backends.errors import DiskFullError, NoSuchError
from gpufleet.controller.storage.database import Database

USER_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}$"
MOST_PRIORITY = 2**31 - 1


@dataclass(frozen=True)
class Token:
    """Its holder may name only its `teams`. An administrator is bound by neither them nor `max_priority`."""

    user: str
    admin: bool = False
    read_only: bool = False
    teams: tuple[str, ...] = ()
    max_priority: int = 0
    expires: float | None = None
    revoked: float | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    created: float = field(default_factory=time.time)
    held: bool = False  # after a restore, since it may have been revoked after the backup was made
    job: str = ""  # if given, all that the token can do is report this job's saves

    def works_at(self, now: float) -> bool:
        return self.revoked is None and not self.held and (self.expires is None or now < self.expires)


class Tokens:
    """Kept in memory too, so that checking a request never waits for the disk."""

    table, kind = "tokens", Token
    prefix = "gpufleet_"  # lets secret scanners recognise one

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.RLock()
        database.migrate(self.table, [[f"CREATE TABLE {self.table} (hash TEXT PRIMARY KEY, token TEXT NOT NULL)"]])
        self._write = f"REPLACE INTO {self.table} VALUES (?, ?)"
        rows = [(digest, json.loads(text)) for digest, text in database.read(f"SELECT hash, token FROM {self.table}")]
        self._by_hash = {digest: self.kind(**fields | {"teams": tuple(fields["teams"])}) for digest, fields in rows}

    def issue(self, token: Token) -> str:
        """The token's secret, which cannot be had again."""
        secret = self.prefix + secrets.token_urlsafe(32)
        self._save(_hash(secret), token)
        return secret

    def issue_for_job(self, token: Token, unfinished: Container[str]) -> str:
        """It replaces the job's earlier token. Those of jobs that have ended go too, so that they do not pile up."""
        with self._lock:
            self._delete([old for old in self.all() if old.job and (old.job == token.job or old.job not in unfinished)])
            return self.issue(token)

    def check(self, secret: str) -> Token | None:
        token = self._by_hash.get(_hash(secret))
        return token if token and token.works_at(time.time()) else None

    def revoke(self, token_id: str) -> Token:
        """It takes effect even on a full disk."""
        digest, token = self._find(token_id)
        revoked = replace(token, revoked=token.revoked or time.time())
        with self._lock:
            self._by_hash = self._by_hash | {digest: revoked}
            if not self._database.write_or_defer(self._write, (digest, json.dumps(asdict(revoked)))):
                raise DiskFullError(
                    "The service's disk is full, so the token is revoked but that is not yet recorded. "
                    "Revoke it again if the service restarts before space is freed."
                )
        return revoked

    def release(self, token_id: str) -> Token:
        with self._lock:
            digest, token = self._find(token_id)
            self._save(digest, released := replace(token, held=False))
        return released

    def _find(self, token_id: str) -> tuple[str, Token]:
        for digest, token in self._by_hash.items():
            if token.id == token_id:
                return digest, token
        raise NoSuchError(f"There is no token with the id '{token_id}'. `gpufleet token list` shows them.")

    def all(self) -> list[Token]:
        return sorted(self._by_hash.values(), key=lambda token: token.created)

    def _delete(self, tokens: Collection[Token]) -> None:
        ids = {token.id for token in tokens}
        if stale := {digest for digest, token in self._by_hash.items() if token.id in ids}:
            with self._database.transaction() as db:
                db.executemany(f"DELETE FROM {self.table} WHERE hash = ?", [(digest,) for digest in stale])
            self._by_hash = {digest: token for digest, token in self._by_hash.items() if digest not in stale}

    def _save(self, digest: str, token: Token) -> None:
        with self._lock:
            with self._database.transaction() as db:
                db.execute(self._write, (digest, json.dumps(asdict(token))))
            self._by_hash = self._by_hash | {digest: token}  # a new one, since readers take no lock


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
